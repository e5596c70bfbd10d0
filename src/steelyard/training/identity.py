"""What makes a run the same run, so that it is never resumed as another."""

import zlib
from collections.abc import Mapping
from typing import Any

from torch import nn

from steelyard.data.store import fingerprint_of
from steelyard.errors import SteelyardError
from steelyard.settings.groups import TrainSettings
from steelyard.training.material import Material

# These change time, memory or files, and not the result; or they are paths, whose content the fingerprints cover.
_FREE_SETTINGS = {
    *("out", "run_name", "overwrite", "resume", "save_model", "save_every", "keep_checkpoints", "progress", "cache"),
    *("micro_batch_tokens", "activation_checkpointing", "parallel", "trust_remote_code", "time_budget"),
    *("chat_template", "shots_data"),
}


def identity_of(model: nn.Module, material: Material, settings: TrainSettings) -> dict[str, dict[str, Any]]:
    """`settings` are resolved. Take it before the model is sharded."""
    data = {f"the training set {name}": fingerprint_of(examples) for name, examples in material.sets.items()}
    for own in material.eval_sets:
        data[f"the evaluation set {own.name}"] = own.evaluator and fingerprint_of(own.evaluator.examples)
    checksum = 0
    for name, weight in model.named_parameters():  # the start of each frozen one tells models apart
        start = [] if weight.requires_grad else weight.detach().flatten()[:16].float().tolist()
        checksum = zlib.crc32(repr((name, tuple(weight.shape), start)).encode(), checksum)
    described = settings.model_dump(mode="json", exclude=_FREE_SETTINGS)
    return {"settings": described, "fingerprints": {**data, "the model": checksum}}


def check_same(then: Mapping[str, Mapping[str, Any]], now: Mapping[str, Mapping[str, Any]]) -> None:
    """A setting that an earlier version did not have counts as its default."""
    before = TrainSettings().model_dump(mode="json") | dict(then["settings"])
    changes = [
        f"{name} was {before[name]!r} and is {value!r}"
        for name, value in now["settings"].items()
        if before[name] != value
    ]
    for name in dict.fromkeys([*then["fingerprints"], *now["fingerprints"]]):
        if name not in now["fingerprints"] or name not in then["fingerprints"]:
            changes.append(f"{name} is {'new' if name in now['fingerprints'] else 'gone'}")
        elif then["fingerprints"][name] != now["fingerprints"][name]:
            changes.append(f"{name} has changed")
    if changes:
        raise SteelyardError(f"resume: {'; '.join(changes)}. Undo that, or start a new run in another folder.")

"""Records which base model an adapter was trained on, and checks whether a given model is that base."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, JsonValue
from torch import Tensor, nn

from steelyard.errors import SteelyardError
from steelyard.model import introspect
from steelyard.model.loading.bare_copy import bare_copy
from steelyard.model.loading.pretrained_files import PretrainedFiles, short_name
from steelyard.model.loading.quantisation import quantisation_options

RECORD_FILE = "steelyard_base.json"
_NOTE = "steelyard_base"  # an attribute of the transformers model
# The casts that a frozen weight may have been through since it was read, with no change to the model.
_CASTS = ((), (torch.bfloat16,), (torch.float16,), (torch.bfloat16, torch.float16))


class BaseRecord(BaseModel):
    """What a saved adapter knows of its base.

    Attributes:
        is_changed: The base was changed in memory, and not saved. The fingerprint then belongs to the files that it
            was loaded from, which are known to be the wrong base.
        quantisation: The arguments of the `BitsAndBytesConfig` with which the base was loaded.
    """

    fingerprint: dict[str, int] = {}
    is_changed: bool = False
    quantisation: dict[str, JsonValue] = {}

    def fits(self, files: PretrainedFiles) -> bool | None:
        """Whether `files` hold the adapter's base. None if that is unknown."""
        theirs = files.fingerprint() if self.fingerprint else {}
        if not theirs:
            return None
        # A copy may lack tied or unused tensors, and a quantised checkpoint has few plain ones.
        common = theirs.keys() & self.fingerprint.keys()
        is_same = bool(common) and all(theirs[name] == self.fingerprint[name] for name in common)
        if self.is_changed:
            return False if is_same else None
        return is_same


@dataclass(frozen=True)
class _Note:
    """What a model in memory knows of the base under its adapter."""

    fingerprint: dict[str, int]  # of the files that the base was loaded from
    is_changed: bool  # whether the base differs from those files, or has none
    copy_fingerprint: dict[str, int] | None = None  # of the copy that a run has saved of a changed base


def read_record(adapter: str | Path) -> BaseRecord | None:
    """Returns None for an adapter that another tool or an earlier release saved."""
    path = Path(adapter, RECORD_FILE)
    if not path.is_file():
        return None
    try:
        return BaseRecord.model_validate_json(path.read_bytes())
    except ValueError:
        raise SteelyardError(
            f"{path} is damaged. Restore it, or delete it to load the adapter without a check of its base."
        ) from None


def record_of(model: Any) -> BaseRecord:
    """Returns what is known of the base under the model's adapter."""
    note = _note_of(model)
    return BaseRecord(
        fingerprint=note.copy_fingerprint or note.fingerprint,
        is_changed=note.is_changed and not note.copy_fingerprint,
        quantisation=quantisation_options(model),
    )


def write_record(model: Any, folder: Path) -> BaseRecord:
    """Writes `record_of` into the folder of the model's adapter."""
    record = record_of(model)
    (folder / RECORD_FILE).write_text(json.dumps(record.model_dump(), indent=1) + "\n", encoding="utf-8")
    return record


def note_base(model: Any, *, is_new_adapter: bool = False, is_trained: bool = False) -> None:
    """Compares the base under the model's adapter with its files. Call it before the model is sharded.

    `is_trained` says that the base is known to differ from them.
    """
    transformer = introspect.transformer_of(model)
    if all(parameter.is_meta for parameter in transformer.parameters()):
        return
    files = PretrainedFiles.of(transformer)
    note = None if is_new_adapter else vars(transformer).get(_NOTE)
    if note is None:
        note = _Note(files.fingerprint(), is_changed=is_trained or not files.name)
    if not note.is_changed and (files.is_gone or _differs_from(files, model)):
        note = replace(note, is_changed=True)
    vars(transformer)[_NOTE] = note
    for config in model.peft_config.values():
        base = config.base_model_name_or_path
        if base and os.path.isdir(base):  # noqa: PTH112
            # A relative path would work only from the current folder.
            config.base_model_name_or_path = str(Path(base).absolute())


def lacks_saved_base(model: Any) -> bool:
    """Whether the base under the model's adapter is not the one in the files that it was loaded from."""
    return _note_of(model).is_changed


def name_copy_as_base(model: Any, folder: Path, fingerprint: dict[str, int]) -> None:
    """Makes the model's adapter name a saved copy of its base, wherever it is saved from now on."""
    vars(introspect.transformer_of(model))[_NOTE] = replace(_note_of(model), copy_fingerprint=fingerprint)
    for config in model.peft_config.values():
        config.base_model_name_or_path = str(folder.absolute())


def _note_of(model: Any) -> _Note:
    attributes = vars(introspect.transformer_of(model))
    if _NOTE not in attributes:  # the user made the PEFT model, and gave it to a Trainer
        note_base(model)
    return attributes[_NOTE]


@torch.no_grad()
def _differs_from(files: PretrainedFiles, model: Any) -> bool:
    """Compares a sample of each frozen weight with the stored tensor of its name and shape, where there is one."""
    inits = [getattr(config, "init_lora_weights", True) for config in model.peft_config.values()]
    if any(init not in (True, False, "gaussian") for init in inits):
        return False  # methods such as PiSSA change the base, and make the same change when they are loaded
    weights = {
        short_name(name): weight for name, weight in bare_copy(model).named_parameters() if _is_comparable(weight)
    }
    vocab_size = introspect.text_config(model).vocab_size
    for name, stored in files.plain_tensors():
        if name in weights and weights[name].shape == stored.shape:
            held = _sample(weights[name], vocab_size).cpu()
            if not _is_cast_of(_sample(stored, vocab_size), held):
                return True
    return False


def _is_comparable(weight: Tensor) -> bool:
    """Whether a weight is a frozen, unquantised vector or matrix whose values are in memory."""
    if type(weight) is not nn.Parameter or weight.requires_grad or weight.is_meta:
        return False
    return weight.ndim in (1, 2) and 0 not in weight.stride()  # a shard's placeholder repeats one value


def _sample(weight: Tensor, vocab_size: int) -> Tensor:
    """Takes a matrix's first row. An embedding is often edited row by row, so it gives its first column too."""
    if weight.ndim == 1:
        return weight
    if len(weight) == vocab_size:
        return torch.cat([weight[0], weight[:, 0]])
    return weight[0]


def _is_cast_of(stored: Tensor, held: Tensor) -> bool:
    for dtypes in _CASTS:
        cast = stored
        for dtype in dtypes:
            cast = cast.to(dtype)
        if torch.equal(cast.float(), held.float()):
            return True
    return False

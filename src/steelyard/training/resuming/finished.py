"""Handles `resume` for a run that has finished: completes its records, and returns its result again."""

from typing import Any

import torch

from steelyard.devices import CPU
from steelyard.distributed.process_group import Ranks
from steelyard.model.introspect import text_only_prefixes
from steelyard.model.loading.lora import mark_as_trained
from steelyard.model.loading.preparation import as_token_list, stop_on
from steelyard.model.loading.weights import load_weights
from steelyard.progress import note
from steelyard.runs.folder import RunFolder
from steelyard.runs.origin import Origin, set_origin
from steelyard.runs.run_dir import RunDir
from steelyard.settings.hints import current_syntax
from steelyard.settings.training import TrainSettings
from steelyard.training.output.loggers import complete_records
from steelyard.training.output.result import TrainResult


def complete_finished_run(run_dir: RunDir, settings: TrainSettings, ranks: Ranks) -> None:
    note(f"The run in {run_dir.out} is finished, so nothing is trained.")
    if ranks.is_main:
        complete_records(run_dir, settings)
    ranks.barrier()


def recorded_result(run: RunFolder, model: Any, settings: TrainSettings, origin: Origin) -> TrainResult:
    """Returns the result of a run that has no checkpoint. The saved weights are copied into `model`, if it is given."""
    folder = run.saved_model("model")
    if folder is None or model is None:
        model = None
        if current_syntax() == "python":
            note("result.model is None, since the run has no checkpoint to restore the trained weights from.")
    else:
        saved = load_weights(str(folder), settings, device=CPU)
        _copy_trained_weights(saved, model)
        stop_on(model, as_token_list(saved.generation_config.eos_token_id))
        mark_as_trained(model)
        set_origin(model, origin)
    history = run.metrics
    overview = run.overview
    last = history[-1] if history else {}
    return TrainResult(model, history, last, overview.get("best_step"), run.path, overview.get("peak_memory_gb", 0.0))


@torch.no_grad()
def _copy_trained_weights(saved: Any, model: Any) -> None:
    weights = dict(saved.named_parameters())
    # A text-only model is saved in its family's multimodal class, where the weights have another prefix.
    old, new = text_only_prefixes(saved) or ("", "")
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            saved_name = name if name in weights else name.replace(old, new, 1)
            weight.copy_(weights[saved_name])

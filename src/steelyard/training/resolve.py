"""Chooses a value for each setting that the user has left to Steelyard."""

from typing import Any

import torch

from steelyard.data.store.table import stats_of
from steelyard.device_memory import GB
from steelyard.devices import resolve_precision
from steelyard.distributed import fsdp
from steelyard.distributed.process_group import Ranks
from steelyard.errors import SteelyardError, first_line
from steelyard.logging import warn
from steelyard.model import introspect, memory
from steelyard.model.loading.lora import has_adapter
from steelyard.model.loading.quantisation import quantisation_of
from steelyard.model.loading.skeleton import skeleton_of
from steelyard.settings.training import TrainSettings
from steelyard.training.data.train_data import TrainData
from steelyard.training.memory_estimate import Hardware, MemoryEstimate

_UNESTIMATED_TOKENS = 2048  # the micro-batch size if the memory cannot be estimated
_ADAPTER_LR = 2e-4
_FULL_LR = 2e-5


def with_defaults(settings: TrainSettings, model: Any, device: torch.device, data: TrainData) -> TrainSettings:
    """Resolves all settings except those that `fit_to_memory` chooses."""
    default_lr = _ADAPTER_LR if has_adapter(model) else _FULL_LR
    chosen = {
        "precision": resolve_precision(settings.precision, device, introspect.text_config(model)),
        "compile": bool(settings.compile),
        "quantize": quantisation_of(model),
        "lr": default_lr if settings.lr is None else settings.lr,
        "labels": data.labels,
    }
    if data.rounds:
        chosen["rounds"] = data.rounds.count
    elif list(data.sets) == ["train"]:
        stats = stats_of(data.sets["train"])
        if introspect.has_encoder(model):
            chosen["max_source_length"] = stats.max_source_length
            chosen["max_target_length"] = stats.max_length
        else:
            chosen["max_length"] = stats.max_length
    return settings.model_copy(update=chosen)


def hardware_of(model: Any, device: torch.device, ranks: Ranks, shards: int) -> Hardware:
    """Describes the devices of the rank with the least memory, so that all ranks choose the same settings."""
    devices = [device, *(p.device for p in model.parameters() if p.device.type == device.type)]
    return min(ranks.all_gather(Hardware.of(devices, ranks.size, shards)), key=lambda each: each.memory)


def fit_to_memory(
    settings: TrainSettings, model: Any, hardware: Hardware, data: TrainData, total_steps: int
) -> TrainSettings:
    """Resolves `micro_batch_tokens` and `activation_checkpointing`, and warns if the run is not likely to fit."""
    if introspect.is_checkpointed(model):  # the user has turned it on in the model itself
        settings = settings.model_copy(update={"activation_checkpointing": True})
    token_bytes = memory.activation_bytes(model, training=True, checkpointing=settings.activation_checkpointing)
    tokens = settings.micro_batch_tokens
    if not hardware.is_gpu:
        tokens = tokens or memory.cpu_micro_batch_tokens(model, token_bytes, data.shared_prefix)
        return settings.model_copy(update={"micro_batch_tokens": tokens})
    try:
        skeleton = skeleton_of(model, settings.precision)
    except Exception as error:  # a model's own code, or another library's patches of it, may raise anything
        warn(f"The run's memory is not estimated, since the model cannot be built again ({first_line(error)}).")
        return settings.model_copy(update={"micro_batch_tokens": tokens or _UNESTIMATED_TOKENS})
    plan = MemoryEstimate(skeleton, data.steps.largest(total_steps), settings, hardware).choose()
    if not plan.fits:
        warn(
            f"This run needs about {plan.peak / GB:,.1f} GB of memory, and {hardware.name} has "
            f"{plan.usable / GB:,.1f} GB available. To find settings that fit, run `steelyard plan`."
        )
    chosen = {"micro_batch_tokens": plan.micro_batch_tokens, "activation_checkpointing": plan.activation_checkpointing}
    return settings.model_copy(update=chosen)


def check_shardable(config: Any, data: TrainData, settings: TrainSettings) -> None:
    """Refuses a run that FSDP cannot shard."""
    generates = data.rounds is not None or any(eval_set.generates for eval_set in data.eval_sets)
    obstacles = {
        "quantised weights": settings.quantize or getattr(config, "quantization_config", None),
        "layerdrop": fsdp.has_layerdrop(config),
        "adamw_8bit": settings.optimizer == "adamw_8bit",
        "generation with an encoder-decoder": generates and config.is_encoder_decoder,
    }
    for name, present in obstacles.items():
        if present:
            raise SteelyardError(f"parallel: fsdp does not work with {name}. Use ddp.")

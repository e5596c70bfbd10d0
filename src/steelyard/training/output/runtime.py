"""Describes how a run computes: its device, precision, batch layout and fast paths."""

from typing import Any

from torch import nn

from steelyard.devices import device_name, input_device
from steelyard.distributed import fsdp
from steelyard.model import introspect
from steelyard.model.forward.fast_paths import active_fast_paths, fast_paths_for
from steelyard.model.kernels import hub_kernels
from steelyard.settings.training import TrainSettings
from steelyard.training.model_checks import describe_trained
from steelyard.training.step import has_fused_optimizer

LAYOUTS = {
    "tree": "a prefix tree",
    "padded": "padded rows",
    "seq2seq": "padded rows",
    "packed_seq2seq": "packed rows",
    "single": "one row at a time",
}


def runtime_of(model: nn.Module, settings: TrainSettings, num_ranks: int, *, compiled: bool) -> dict[str, Any]:
    """Returns the `runtime` entry of overview.json, for a model that is ready to train with resolved settings."""
    device = input_device(model)
    fast_paths = active_fast_paths(model, settings.precision)
    layout = fast_paths_for(model, settings.precision).packing.layout
    others = {
        "fused_adamw": has_fused_optimizer(device, settings),
        "compile": compiled,
        "hub_kernels": bool(hub_kernels.in_use(model)),
    }
    return {
        "trained": describe_trained(model),
        "device": device_name(device),
        "ranks": num_ranks,
        "parallel": _parallelism(model, settings, num_ranks),
        "precision": settings.precision,
        "layout": LAYOUTS.get(layout, layout),
        "micro_batch_tokens": settings.micro_batch_tokens,
        "activation_checkpointing": introspect.is_checkpointed(model),
        "fast_paths": fast_paths + [name for name, is_used in others.items() if is_used],
    }


def _parallelism(model: nn.Module, settings: TrainSettings, num_ranks: int) -> str | None:
    if num_ranks == 1:
        return None
    if not fsdp.is_sharded(model):
        return "ddp"
    return "hsdp" if settings.parallel == "hsdp" else "fsdp"


def describe_runtime(runtime: dict[str, Any]) -> str:
    """Says where the run computes. The report has the rest."""
    ranks = f", {runtime['ranks']} ranks with {runtime['parallel'].upper()}," if runtime["parallel"] else ""
    checkpointing = ", with activation checkpointing" if runtime["activation_checkpointing"] else ""
    return f"on {runtime['device']}{ranks} in {runtime['precision']}{checkpointing}"

"""`steelyard plan`: shows a run's size and memory, and whether it fits."""

import sys
from typing import Any

from steelyard.api.arguments import prompting_of
from steelyard.cli.options import PlanCommand
from steelyard.device_memory import GB
from steelyard.devices import default_device, resolve_precision
from steelyard.errors import SteelyardError
from steelyard.fileio import json_line
from steelyard.model.loading.lora import add_tokens, config_with_tokens
from steelyard.planning.plan import Planner, RunPlan
from steelyard.report.terminal import make_console, table
from steelyard.runs.saved_models import SavedModel
from steelyard.settings.base import part_of
from steelyard.settings.fast_paths import is_on, switched
from steelyard.settings.hints import spelled
from steelyard.settings.training import TrainSettings
from steelyard.training.data.reference import check_other_models
from steelyard.training.data.train_data import TrainData
from steelyard.training.memory_estimate import Hardware
from steelyard.training.output.runtime import LAYOUTS


def plan(command: PlanCommand) -> None:
    saved = SavedModel(command.model, best=command.best, step=command.step)
    command = command.model_copy(update=prompting_of(saved.origin, command.data, command.given_settings()))
    config, tokenizer = saved.config_and_tokenizer(command)
    new_tokens = add_tokens(tokenizer, command.add_tokens)
    config = config_with_tokens(config, new_tokens)
    with switched(command.fast_paths):
        hardware, precision = _hardware(command, config)
        settings = part_of(command, TrainSettings).model_copy(update={"precision": precision})
        data = TrainData(command.data, command.evals, tokenizer, config, settings)
        check_other_models(data.sets, data.eval_sets, config, tokenizer, settings)
        run = Planner(saved.files, config, new_tokens, data, settings, hardware).plan()
    if command.as_json:
        sys.stdout.write(json_line(_as_json(run, hardware, precision)))
        return
    make_console().print(table((), _facts(run, hardware, precision).items()))
    print("\n" + _verdict(run, hardware))


def _hardware(command: PlanCommand, config: Any) -> tuple[Hardware, str]:
    """Returns the hardware to plan for, and the precision to use. A GPU given by its memory is assumed to have bf16."""
    shards = 1
    if command.parallel == "fsdp":
        shards = command.gpus
    elif command.parallel == "hsdp":
        shards = min(command.gpus, command.gpus_per_machine)
    if command.gpu_memory is None:
        device = default_device()
        if device.type == "cpu" and command.gpus > 1:
            raise SteelyardError("gpus: this machine has no GPU. Give the memory of one, as in --gpu-memory 24.")
        return Hardware.of([device], command.gpus, shards), resolve_precision(command.precision, device, config)
    precision = "bf16" if command.precision == "auto" else command.precision
    has_flash = precision == "bf16" and is_on("flash_attention")
    name = f"a GPU of {command.gpu_memory:g} GB"
    return Hardware(name, command.gpu_memory * GB, True, has_flash, command.gpus, shards), precision


def _facts(run: RunPlan, hardware: Hardware, precision: str) -> dict[str, str]:
    memory = run.memory
    ranks = ""
    if hardware.ranks > 1:
        strategy = "FSDP" if hardware.sharded else "DDP"
        ranks = f", {hardware.ranks} ranks with {strategy}"
    estimated = "" if memory.is_traced else ", by a rule of thumb"
    checkpointing = ", with activation checkpointing" if memory.activation_checkpointing else ""
    return {
        "device": f"{hardware.name}{ranks}, in {precision}",
        "steps": f"{run.steps:,}",
        "tokens": f"{run.tokens:,}; {run.computed_tokens:,} computed as {LAYOUTS[run.layout]}",
        "trainable parameters": f"{run.trainable_parameters:,} of {run.parameters:,}",
        "micro-batches": f"up to {memory.largest_micro_batch:,} tokens{checkpointing}",
        **{name: f"{size / GB:,.2f} GB" for name, size in memory.parts.items()},
        "peak memory": f"{memory.peak / GB:,.2f} GB{estimated}",
    }


def _verdict(run: RunPlan, hardware: Hardware) -> str:
    purpose = "tensors" if hardware.is_gpu else "the whole process"
    room = f"{hardware.name}, which has {hardware.usable / GB:,.1f} GB for {purpose}"
    lines = [f"It fits on {room}." if run.memory.fits else f"It does not fit on {room}."]
    if run.remedies:
        lines.append("It would with any one of:")
        for remedy in run.remedies:
            lines.append(f"  {_as_flags(remedy.settings)}  (from {remedy.memory.peak / GB:,.1f} GB)")
    elif not run.memory.fits:
        lines.append("No setting is enough. Take a smaller model or a device with more memory.")
    if not hardware.is_gpu:
        lines.append("This machine has no GPU. To plan for one, add its memory, as in --gpu-memory 24.")
    return "\n".join(lines)


def _as_flags(settings: dict[str, Any]) -> str:
    flags = spelled(**{name: value for name, value in settings.items() if name != "gpus"})
    if "gpus" in settings:
        flags += f", on {settings['gpus']} such GPUs"
    return flags


def _as_json(run: RunPlan, hardware: Hardware, precision: str) -> dict[str, Any]:
    memory = run.memory
    return {
        "fits": memory.fits,
        "peak_gb": memory.peak / GB,
        "usable_gb": hardware.usable / GB,
        "memory_gb": {name: size / GB for name, size in memory.parts.items()},
        "activations_traced": memory.is_traced,
        "steps": run.steps,
        "tokens": run.tokens,
        "computed_tokens": run.computed_tokens,
        "trainable_parameters": run.trainable_parameters,
        "parameters": run.parameters,
        "device": hardware.name,
        "precision": precision,
        "layout": LAYOUTS[run.layout],
        "micro_batch_tokens": memory.micro_batch_tokens,
        "activation_checkpointing": memory.activation_checkpointing,
        "remedies": [{"settings": remedy.settings, "peak_gb": remedy.memory.peak / GB} for remedy in run.remedies],
    }

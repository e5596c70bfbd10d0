"""`steelyard export`."""

from pathlib import Path

import torch

from steelyard.cli.options import ExportCommand
from steelyard.devices import HALF_DTYPES
from steelyard.errors import SteelyardError
from steelyard.fileio import atomic_folder
from steelyard.model.loading import adapter_base, load_description, load_weights, resolve_model_path, save
from steelyard.model.lora import merged
from steelyard.settings.model import ModelSettings


def export(command: ExportCommand) -> None:
    out, name = Path(command.out).expanduser().resolve(), resolve_model_path(command.model)
    if out == Path.cwd().resolve() or (out.exists() and (not out.is_dir() or any(out.iterdir()))):
        raise SteelyardError(f"out: {command.out} exists. Name a new folder.")
    if adapter_base(inside := str(Path(name) / "model")):
        name = inside
    if not adapter_base(name):
        raise SteelyardError(f"model: {command.model!r} holds no adapter, so there is nothing to merge.")
    settings = ModelSettings(precision="fp32", trust_remote_code=command.trust_remote_code)
    _, tokenizer = load_description(name, settings)
    model = merged(load_weights(name, settings, device=torch.device("cpu")))
    with atomic_folder(out) as destination:
        save(model.to(HALF_DTYPES.get(command.dtype, torch.float32)), tokenizer, destination)

"""`steelyard export`."""

from pathlib import Path

import torch

from steelyard.cli.options import ExportCommand
from steelyard.disk import whole_folder
from steelyard.errors import SteelyardError
from steelyard.model.adapters import adapter_base
from steelyard.model.devices import HALF_DTYPES
from steelyard.model.loading import load_description, load_weights
from steelyard.model.saving import merged, save
from steelyard.settings.model import ModelSettings


def export(command: ExportCommand) -> None:
    out, inside = Path(command.out).expanduser(), str(Path(command.model) / "model")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise SteelyardError(f"out: {command.out} exists. Name a new folder.")
    name = inside if adapter_base(inside) else command.model
    if not adapter_base(name):
        raise SteelyardError(f"model: {command.model!r} holds no adapter, so there is nothing to merge.")
    settings = ModelSettings(precision="fp32", trust_remote_code=command.trust_remote_code)
    _, tokenizer = load_description(name, settings)
    model = merged(load_weights(name, settings, device=torch.device("cpu")))
    with whole_folder(out) as destination:
        save(model.to(HALF_DTYPES.get(command.dtype, torch.float32)), tokenizer, destination)

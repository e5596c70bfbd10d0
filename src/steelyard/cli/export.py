"""`steelyard export`."""

from functools import partial
from pathlib import Path
from typing import Any

from steelyard.cli.options import ExportCommand
from steelyard.model.loading.export import Exported, export
from steelyard.model.loading.weights import resolve_model_path
from steelyard.report.card.usage_files import write_export_usage, write_usage
from steelyard.report.runs import read_run
from steelyard.runs.saved_models import SavedModel
from steelyard.settings.model import WeightsSettings


def export_model(command: ExportCommand, name: str, out: Path) -> None:
    """Exports a saved model, an adapter or a checkpoint."""
    saved = SavedModel(name)
    options: dict[str, Any] = {}
    if saved.run and saved.is_checkpoint:
        step = int(Path(name).name.removeprefix("step-"))
        options = {
            "load": lambda settings, device: saved.weights(settings, device=device),
            "tokenizer": saved.config_and_tokenizer(WeightsSettings(trust_remote_code=command.trust_remote_code))[1],
            "quantize": saved.origin.config.get("quantize"),
            "finish": partial(write_usage, run=read_run(saved.run.path), step=step),
        }
    else:
        options["finish"] = partial(write_export_usage, original=Path(resolve_model_path(name)), name=out.name)
    exported = export(name, out, command.dtype, trust_remote_code=command.trust_remote_code, **options)
    _print_outcome(command, name, exported)


def _print_outcome(command: ExportCommand, name: str, exported: Exported) -> None:
    print(f"Exported {name} to {command.out}, and checked it with plain transformers.")
    if exported.quantize:
        message = f"The adapter was trained on {exported.quantize} weights, and is merged into unquantised ones."
        if exported.change_of_base is not None:
            message += f" That moved its log-probabilities by {exported.change_of_base:.2g} on average."
        print(message)
    if command.dtype != "fp32":
        print(f"Rounding to {command.dtype} moved its log-probabilities by {exported.rounding:.2g} on average.")

"""`steelyard export`."""

from functools import partial
from pathlib import Path
from typing import Any

from steelyard.cli.options import ExportCommand
from steelyard.model.loading.export import Exported, Loader, export
from steelyard.model.loading.weights import resolve_model_path
from steelyard.report.runs import read_run
from steelyard.report.usage_files import write_export_usage, write_usage


def export_model(command: ExportCommand, name: str, out: Path) -> None:
    """Exports a saved model or adapter."""
    finish = partial(write_export_usage, source=Path(resolve_model_path(name)), name=out.name)
    exported = export(name, out, command.dtype, trust_remote_code=command.trust_remote_code, finish=finish)
    _print_outcome(command, name, exported)


def export_checkpoint(command: ExportCommand, folder: Path, step: int, out: Path, load: Loader, tokenizer: Any) -> None:
    """Exports the model that `load` returns, which is that of the run in `folder` after `step`."""
    run = read_run(folder)
    name = f"step {step:,} of {folder}"
    exported = export(
        name,
        out,
        command.dtype,
        trust_remote_code=command.trust_remote_code,
        load=load,
        tokenizer=tokenizer,
        quantize=run.config.get("quantize"),
        finish=partial(write_usage, run=run, step=step),
    )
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

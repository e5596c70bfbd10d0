"""`steelyard export`."""

from pathlib import Path

from steelyard.cli.options import ExportCommand
from steelyard.model.loading.export import export


def export_model(command: ExportCommand, name: str, out: Path) -> None:
    rounding = export(name, out, command.dtype, trust_remote_code=command.trust_remote_code)
    print(f"Exported {name} to {command.out}, and checked it with plain transformers.")
    if command.dtype != "fp32":
        print(f"Rounding to {command.dtype} moved its log-probabilities by {rounding:.2g} on average.")

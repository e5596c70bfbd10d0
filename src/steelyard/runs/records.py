"""Reads what a run has recorded. The run may be still running, damaged, or from an earlier release."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from steelyard.errors import SteelyardError
from steelyard.fileio import read_lines
from steelyard.yaml_file import read_yaml

_NUMBERS = ("loss", "positive_loss", "negative_loss", "elapsed")


class _Overview(BaseModel):
    id: str = ""
    total_steps: int = 0
    data: dict[str, dict[str, str]] = {}
    samples: dict[str, dict[str, list[dict[str, Any]]]] = {}
    fingerprints: dict[str, str] = {}
    notices: list[str] = []
    chat_systems: list[str] = []
    ended: str = ""
    best_step: int | None = None
    identity: dict[str, Any] = {}
    runtime: dict[str, str | int | list[str] | bool | None] = {}
    peak_memory_gb: float = 0.0


def read_run_config(folder: Path) -> dict[str, Any]:
    with suppress(SteelyardError):
        return read_yaml(folder / "config.yaml")[0]
    return {}


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    path = folder / "metrics.jsonl"
    lines = [line for line in read_lines(path) if isinstance(line.get("step"), int)]
    for line in lines:
        for name in _NUMBERS:
            if not isinstance(line.get(name, 0.0), int | float) and (line[name] is not None or name == "elapsed"):
                raise SteelyardError(
                    f"{path}: {name} of step {line['step']:,} is no number. Fix that line, or remove it."
                )
    return lines


def read_overview(folder: Path) -> dict[str, Any]:
    """Reads overview.json. Returns {} if it is missing or damaged, since a run can do without."""
    with suppress(OSError, ValueError, RecursionError):
        overview = json.loads((folder / "overview.json").read_bytes())
        _Overview.model_validate(overview, strict=True)
        return overview
    return {}

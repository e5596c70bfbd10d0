"""Reads what a run has recorded. The run may be still running, damaged, or from an earlier release."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from steelyard.errors import SteelyardError
from steelyard.fileio import read_lines
from steelyard.yaml_file import read_yaml

_NUMBERS = ("loss", "positive_loss", "negative_loss", "elapsed")


class TokenChange(BaseModel):
    """A token's probability before the first step and after the last."""

    text: str
    before: float
    after: float


class PositionChange(BaseModel):
    context: str  # only the end of it
    penalised: list[TokenChange]
    gained: list[TokenChange]


class Gains(BaseModel):
    """The changes in probability at some penalised positions. The other fields are means over `positions`."""

    positions: list[PositionChange]
    penalised_before: float
    penalised_after: float
    gained: list[TokenChange]


class GeneratedText(BaseModel):
    prompt: str  # only the end of it
    before: str
    after: str


class NegativesEffect(BaseModel):
    """What a run's negative weights had done by `step`."""

    step: int
    warning: str | None = None  # says that the positive rows lost probability
    gains: Gains | None = None
    generated: list[GeneratedText] = []


class _Overview(BaseModel):
    id: str = ""
    total_steps: int = 0
    data: dict[str, dict[str, str]] = {}
    samples: dict[str, dict[str, list[dict[str, Any]]]] = {}
    fingerprints: dict[str, str] = {}
    notices: list[str] = []
    chat_systems: list[str] = []
    has_only_chats: bool = False
    ended: str = ""
    best_step: int | None = None
    identity: dict[str, Any] = {}
    runtime: dict[str, str | int | list[str] | bool | None] = {}
    peak_memory_gb: float = 0.0
    negatives: NegativesEffect | None = None


def read_run_config(folder: Path) -> dict[str, Any]:
    with suppress(SteelyardError):
        return read_yaml(folder / "config.yaml")[0]
    return {}


def own_config(folder: Path) -> dict[str, Any]:
    """Returns the config of the run in a folder, which is empty if Steelyard wrote none."""
    config = read_run_config(folder)
    versions = config.get("versions")
    is_ours = "format_version" in config and isinstance(versions, dict) and "steelyard" in versions
    return config if is_ours else {}


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    path = folder / "metrics.jsonl"
    lines = [line for line in read_lines(path) if isinstance(line.get("step"), int)]
    for line in lines:
        for name in _NUMBERS:
            value = line.get(name, 0.0)
            is_allowed_null = value is None and name != "elapsed"
            if not isinstance(value, int | float) and not is_allowed_null:
                raise SteelyardError(
                    f"{path}: {name} of step {line['step']:,} is not a number. Fix that line, or remove it."
                )
    return lines


def negatives_effect(overview: Mapping[str, Any]) -> NegativesEffect | None:
    """Returns the overview's `negatives`. Only a run that has negative weights and has reached its end has them."""
    effect = overview.get("negatives")
    return NegativesEffect.model_validate(effect) if effect else None


def read_overview(folder: Path) -> dict[str, Any]:
    """Reads overview.json. Returns {} if it is missing or damaged, since a run can do without."""
    with suppress(OSError, ValueError, RecursionError):
        overview = json.loads((folder / "overview.json").read_bytes())
        _Overview.model_validate(overview, strict=True)
        return overview
    return {}

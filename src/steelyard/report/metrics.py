"""Metrics as text."""

import math
from collections.abc import Mapping
from typing import Any

from steelyard.colours import printable


def error_name(metric: str) -> str:
    name, _, rest = metric.partition("/")
    own, slash, group = rest.partition("/")
    return f"{name}/{own}_stderr{slash}{group}"


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def number(value: float) -> str:
    if isinstance(value, int):
        return str(value).lower()
    return f"{value:.4f}" if abs(value) < 1e5 else f"{value:.4g}"


def metrics_line(name: str, metrics: Mapping[str, Any]) -> str:
    """One set's main metrics, with its cost."""
    own = {key.removeprefix(f"{name}/"): value for key, value in metrics.items() if isinstance(value, float)}
    seconds = own.pop("seconds")
    if "negative_loss" not in own:
        own.pop("positive_loss", None)  # the same as the loss
    parts = [
        f"{metric} {number(value)}" + (f" ± {own[f'{metric}_stderr']:.4f}" if f"{metric}_stderr" in own else "")
        for metric, value in own.items()
        if "/" not in metric and not metric.endswith("_stderr")
    ]
    if metrics.get(f"{name}/partial"):
        parts.append(f"PARTIAL: {metrics[f'{name}/rows']:,} rows")
    return printable(f"{name}: {', '.join(parts) or 'scored'} ({seconds:.1f} s)")

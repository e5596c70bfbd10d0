"""Metrics as text."""

import math
from collections.abc import Container, Mapping
from typing import Any

from steelyard.colours import printable


def error_name(metric: str) -> str:
    name, _, rest = metric.partition("/")
    own, slash, group = rest.partition("/")
    return f"{name}/{own}_stderr{slash}{group}"


def says_nothing_new(metric: str, others: Container[str]) -> bool:
    """An error bar, a cost, or the positive loss of a set that has no negative one."""
    same_as_loss = metric.endswith("/positive_loss") and metric.replace("/positive", "/negative") not in others
    return "_stderr" in metric or metric.endswith("/seconds") or same_as_loss


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def number(value: float) -> str:
    if isinstance(value, int):
        return str(value).lower()
    return f"{value:.4f}" if abs(value) < 1e5 else f"{value:.4g}"


def with_error(metrics: Mapping[str, Any], name: str) -> str:
    """A metric with its standard error; empty where it is missing. A file holds what is not finite as null."""
    if name not in metrics:
        return ""
    if not isinstance(metrics[name], int | float):
        return "not finite"
    error = metrics.get(error_name(name))
    return number(metrics[name]) + (f" ± {error:.4f}" if is_number(error) else "")


def metrics_line(name: str, metrics: Mapping[str, Any]) -> str:
    """One set's main metrics, with its cost."""
    parts = [
        f"{key.partition('/')[2]} {with_error(metrics, key)}"
        for key, value in metrics.items()
        if isinstance(value, float) and key.count("/") == 1 and not says_nothing_new(key, metrics)
    ]
    if metrics.get(f"{name}/partial"):
        parts.append(f"PARTIAL: {metrics[f'{name}/rows']:,} rows")
    return printable(f"{name}: {', '.join(parts) or 'scored'} ({metrics[f'{name}/seconds']:.1f} s)")

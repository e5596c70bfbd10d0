"""Formats metrics as text, and ranks the mistakes of a confusion matrix."""

import math
from collections.abc import Container, Mapping
from typing import Any

from steelyard.colours import printable


def stderr_name(metric: str) -> str:
    name, _, rest = metric.partition("/")
    base, slash, group = rest.partition("/")
    return f"{name}/{base}_stderr{slash}{group}"


def is_redundant(metric: str, others: Container[str]) -> bool:
    """Tells whether a metric is a standard error, a duration, or a positive loss that equals the loss."""
    same_as_loss = metric.endswith("/positive_loss") and metric.replace("/positive", "/negative") not in others
    return "_stderr" in metric or metric.endswith("/seconds") or same_as_loss


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _format_number(value: float) -> str:
    if isinstance(value, int):
        return str(value).lower()
    return f"{value:.4f}" if abs(value) < 1e5 else f"{value:.4g}"


def with_stderr(metrics: Mapping[str, Any], name: str) -> str:
    """Formats a metric with its standard error. JSON files hold a value that is not finite as null."""
    if name not in metrics:
        return ""
    if not isinstance(metrics[name], int | float):
        return "not finite"
    error = metrics.get(stderr_name(name))
    return _format_number(metrics[name]) + (f" ± {error:.4f}" if is_number(error) else "")


def commonest_confusions(counts: Mapping[str, Mapping[str, float]]) -> list[tuple[str, str, float]]:
    """Lists the mistakes in `counts[true][predicted]` as (true, predicted, rows), the commonest first."""
    mistakes = [(true, other, n) for true, row in counts.items() for other, n in row.items() if n and other != true]
    return sorted(mistakes, key=lambda mistake: -mistake[2])


def metrics_line(name: str, metrics: Mapping[str, Any]) -> str:
    """Formats one set's main metrics and its duration."""
    parts = [
        f"{key.partition('/')[2]} {with_stderr(metrics, key)}"
        for key, value in metrics.items()
        if isinstance(value, float) and key.count("/") == 1 and not is_redundant(key, metrics)
    ]
    if metrics.get(f"{name}/partial"):
        parts.append(f"PARTIAL: {metrics[f'{name}/rows']:,} rows")
    return printable(f"{name}: {', '.join(parts) or 'scored'} ({metrics[f'{name}/seconds']:.1f} s)")

"""Formats metrics as text, and ranks the mistakes of a confusion matrix."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

from steelyard.colours import printable

# A summary leaves these out, because they move together with a set's main metric or do not measure quality.
_DETAILS = {
    *("perplexity", "bits_per_byte", "token_accuracy", "preference_margin", "reward_margin"),
    *("acc_norm", "macro_f1", "ece", "brier", "nll"),
    *("rouge1", "rouge2", "rougeLsum", "tool_name_acc", "output_tokens", "hit_cap", "partial", "rows", "train_loss"),
}


def stderr_name(metric: str) -> str:
    name, _, rest = metric.partition("/")
    base, slash, group = rest.partition("/")
    return f"{name}/{base}_stderr{slash}{group}"


def is_redundant(metric: str, others: Container[str]) -> bool:
    """Tells whether a metric is a standard error, a duration, or a positive loss that equals the loss."""
    same_as_loss = metric.endswith("/positive_loss") and metric.replace("/positive", "/negative") not in others
    return "_stderr" in metric or metric.endswith("/seconds") or same_as_loss


def set_metrics(lines: Sequence[Mapping[str, Any]]) -> list[str]:
    """Lists the metrics of whole sets that occur in these lines, without the redundant ones."""
    names: dict[str, None] = {}  # used as an ordered set
    for line in lines:
        for name, value in line.items():
            if name.count("/") == 1 and not isinstance(value, bool | dict):
                names[name] = None
    return [name for name in names if not is_redundant(name, names)]


def main_metrics(lines: Sequence[Mapping[str, Any]]) -> list[str]:
    """Lists the few metrics of each set that a summary shows. They include the user's own metrics."""
    return [name for name in set_metrics(lines) if not _is_detail(name.partition("/")[2])]


def with_parts(names: Sequence[str], metrics: Mapping[str, Any]) -> list[str]:
    """Follows each set's loss with the losses of its named parts, such as `val/loss/part=answer`."""
    extended = []
    for name in names:
        extended.append(name)
        extended += [other for other in metrics if other.startswith(f"{name}/part=")]
    return extended


def _is_detail(metric: str) -> bool:
    return metric in _DETAILS or (metric.startswith("pass@") and metric != "pass@1")


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _format_number(value: float) -> str:
    if isinstance(value, int):
        return str(value).lower()  # a bool is an int too, and is shown as true or false
    return f"{value:.4f}" if abs(value) < 1e5 else f"{value:.4g}"


def with_stderr(metrics: Mapping[str, Any], name: str) -> str:
    """Formats a metric with its standard error. JSON files hold a value that is not finite as null."""
    if name not in metrics:
        return ""
    if not isinstance(metrics[name], int | float):
        return "not finite"
    text = _format_number(metrics[name])
    error = metrics.get(stderr_name(name))
    if is_number(error):
        text += f" ± {error:.4f}"
    return text


def commonest_confusions(counts: Mapping[str, Mapping[str, float]]) -> list[tuple[str, str, float]]:
    """Lists the mistakes in `counts[true][predicted]` as (true, predicted, rows), the commonest first."""
    mistakes = []
    for true, row in counts.items():
        for predicted, count in row.items():
            if count and predicted != true:
                mistakes.append((true, predicted, count))
    return sorted(mistakes, key=lambda mistake: -mistake[2])


def metrics_line(metrics: Mapping[str, Any], also: str | None) -> str:
    """Formats the main metrics of an evaluation, and the metric `also`, to three significant digits."""
    names = main_metrics([metrics])
    # If a set has separate losses for its positive and negative tokens, its combined loss is left out.
    names = [name for name in names if name.replace("/loss", "/negative_loss") not in set(names) - {name}]
    parts = []
    for name in dict.fromkeys([*names, also]):
        if name and isinstance(metrics.get(name), int | float):
            is_partial = metrics.get(f"{name.partition('/')[0]}/partial")
            value = f"{metrics[name]:#.3g}".removesuffix(".")
            parts.append(f"{name} {value} (partial)" if is_partial else f"{name} {value}")
    return printable(", ".join(parts))

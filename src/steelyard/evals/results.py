"""The result of an evaluation: its metrics, its rows on disk, and its comparison with another."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from steelyard.data.rows.fields import Fields
from steelyard.data.rows.values import as_scalar
from steelyard.data.scores.columns import LOGPROBS, PER_TOKEN_COLUMNS, TOP_LOGPROBS
from steelyard.errors import SteelyardError
from steelyard.example import Floats

_MAX_LIST_LENGTH = 64
_BOOTSTRAP_SAMPLES = 2000

RowResult = tuple[Mapping[str, Any], dict[str, Any]]  # an input row, and the results to add to it
Sink = Callable[[int, Mapping[str, Any]], None]  # takes a row's number, and the row with its results


@dataclass
class Evaluation:
    """What an evaluator returns.

    Metrics are functions of statistics summed over rows, so `group_by` and the bootstrap work for every evaluator.
    """

    stats: Floats  # [rows, statistics]
    metrics_of: Callable[[Floats], dict[str, float]]  # takes `stats` summed over any rows
    row_results: Callable[[], Iterable[RowResult]]  # in the order of `stats`
    extra_metrics: dict[str, Any] = field(default_factory=dict)  # those that the sums cannot give, like `confusion`
    token_maps: list[dict[str, Any]] = field(default_factory=list)  # the worst rows token by token, for the report
    example_indices: list[int] | None = None  # an example for each row of `stats`; by default each row's first example

    def metrics(self, group_by: str | None = None) -> dict[str, Any]:
        metrics: dict[str, Any] = self.metrics_of(self.stats.sum(axis=0)) | self.extra_metrics
        if group_by is not None:
            groups = np.array([str(row.get(group_by)) for row, _ in self.row_results()])
            for group in np.unique(groups):
                for name, value in self.metrics_of(self.stats[groups == group].sum(axis=0)).items():
                    metrics[f"{name}/{group_by}={group}"] = value
        return metrics

    def rows(self) -> Iterator[dict[str, Any]]:
        return (with_results(row, results) for row, results in self.row_results())


def mean_and_stderr(name: str, count: float, total: float, squares: float) -> dict[str, float]:
    """Computes a mean and its standard error from the sums of the values and of their squares."""
    if not count:
        return {}
    metrics = {name: float(total / count)}
    if count > 1:
        variance = max(squares - total**2 / count, 0) / (count - 1)
        metrics[f"{name}_stderr"] = math.sqrt(variance / count)
    return metrics


def as_metrics(result: Any, function_name: str, default_name: str) -> dict[str, float]:
    """Checks that a user's function returned a number or a dict of numbers."""
    if not isinstance(result, Mapping):
        result = {default_name: result}
    for metric, value in result.items():
        if not isinstance(value, Real) and getattr(value, "shape", None) != ():
            raise SteelyardError(f"{function_name} gave {value!r} as {metric}. Return a number, or a dict of them.")
    return {metric: float(value) for metric, value in result.items()}


def with_results(row: Mapping[str, Any], results: dict[str, Any]) -> dict[str, Any]:
    """Adds results to an input row. A field that a result would overwrite gets the prefix `input_`."""
    if Fields(row).has("input_ids"):
        row = {name: _abridged(value) for name, value in row.items()}
    if TOP_LOGPROBS in row or isinstance(row.get(LOGPROBS), Mapping):  # stored scores are far larger than their text
        row = {name: value for name, value in row.items() if name not in PER_TOKEN_COLUMNS}
    renamed = {f"input_{name}" if name in results else name: value for name, value in row.items()}
    return renamed | results


def _abridged(value: Any) -> Any:
    """Replaces a long list of numbers by its length, since every evaluation would write it again."""
    items = value.flatten() if hasattr(value, "flatten") else value
    is_long = not isinstance(items, str | Mapping) and hasattr(items, "__len__") and len(items) > _MAX_LIST_LENGTH
    if is_long and isinstance(as_scalar(items[0]), Real):
        return f"({len(items):,} numbers)"
    return value


class Difference(NamedTuple):
    """The second model's metric minus the first's, with a 95% confidence interval."""

    difference: float
    low: float
    high: float


def paired_differences(first: Evaluation, second: Evaluation, seed: int) -> dict[str, Difference]:
    """Compares two models on one set, with a percentile bootstrap that draws the same rows for both."""
    if [row for row, _ in first.row_results()] != [row for row, _ in second.row_results()]:
        raise SteelyardError(
            "The two models were evaluated on different rows. Set one max_length for both, and set long_rows to auto."
        )

    def differences(counts: np.ndarray) -> dict[str, float]:
        old = first.metrics_of(counts @ first.stats)
        new = second.metrics_of(counts @ second.stats)
        return {name: new[name] - old[name] for name in old if name in new and not name.endswith("_stderr")}

    num_rows = len(first.stats)
    random = np.random.RandomState(seed)
    draws = []
    for _ in range(_BOOTSTRAP_SAMPLES):
        drawn_rows = random.randint(num_rows, size=num_rows)
        draws.append(differences(np.bincount(drawn_rows, minlength=num_rows)))
    result = {}
    for name, value in differences(np.ones(num_rows)).items():
        low, high = np.percentile([draw[name] for draw in draws if name in draw], [2.5, 97.5]).tolist()
        result[name] = Difference(value, low, high)
    return result

"""What every kind of evaluation gives: results for each row, and metrics that are functions of sums over rows.

Since metrics depend on sums alone, the same code breaks any of them down by a column or resamples them.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from steelyard.batching.reads import Floats
from steelyard.data.store import Examples


class TokenScores(NamedTuple):
    """Of one example's weighted tokens."""

    log_odds: Floats
    on_top: Any

    @property
    def logprobs(self) -> Floats:
        return -np.logaddexp(0, -self.log_odds)


# Scores the examples, and gives each one's index with its scores, in any order.
Scorer = Callable[[Examples], Iterable[tuple[int, TokenScores]]]


@dataclass
class Evaluation:
    terms: Floats  # [rows, terms]
    metrics_of: Callable[[Floats], dict[str, float]]  # from the terms' sums over some rows
    results: Callable[[], Iterator[tuple[Mapping[str, Any], dict[str, Any]]]]  # each row's fields and results
    tables: dict[str, Any] = field(default_factory=dict)

    def metrics(self, group_by: str | None = None) -> dict[str, Any]:
        metrics: dict[str, Any] = self.metrics_of(self.terms.sum(axis=0)) | self.tables
        if group_by is not None:
            values = np.array([str(fields.get(group_by)) for fields, _ in self.results()])
            for value in np.unique(values):
                own = self.metrics_of(self.terms[values == value].sum(axis=0))
                metrics |= {f"{metric}/{group_by}={value}": number for metric, number in own.items()}
        return metrics

    def rows(self) -> Iterator[dict[str, Any]]:
        """Each input row with its results added. A field that a result would hide gets the prefix `input_`."""
        for fields, results in self.results():
            yield {f"input_{name}" if name in results else name: value for name, value in fields.items()} | results


class Evaluator(Protocol):
    """A set that has been read, checked and tokenised."""

    examples: Examples

    def __call__(self, score: Scorer) -> Evaluation: ...


def mean_and_error(name: str, count: float, total: float, squares: float) -> dict[str, float]:
    """A mean over rows and its standard error, from the sums of the values and of their squares."""
    if not count:
        return {}
    metrics = {name: float(total / count)}
    if count > 1:
        metrics[f"{name}_stderr"] = math.sqrt(max(squares - total**2 / count, 0) / (count - 1) / count)
    return metrics

"""What every kind of evaluation gives: results for each row, and metrics that are functions of sums over rows.

Since metrics depend on sums alone, the same code breaks any of them down by a column or resamples them.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from steelyard.batching.targets import Floats
from steelyard.data.dataset import Examples
from steelyard.data.rows import Fields
from steelyard.data.values import as_scalar
from steelyard.errors import SteelyardError
from steelyard.settings.evaluation import EvalSetSettings

if TYPE_CHECKING:  # it imports torch, which the metrics of text do without
    from steelyard.generation.search import Output

_LONGEST_LIST = 64


class TokenScores(NamedTuple):
    """Of one example's weighted tokens."""

    log_odds: Floats
    on_top: Any

    @property
    def logprobs(self) -> Floats:
        return -np.logaddexp(0, -self.log_odds)


class Runner(Protocol):
    """What an evaluator may ask of a model."""

    def scores(self, examples: Examples) -> Iterable[tuple[int, TokenScores]]:
        """Each example's index with its scores, in any order."""

    def outputs(
        self, prompts: Examples, settings: EvalSetSettings, as_row: Callable[[int, "Output"], dict[str, Any]]
    ) -> dict[int, "Output"]:
        """Each prompt's output, unless time ran out. `as_row` makes the line that is written as it comes."""


@dataclass
class Evaluation:
    terms: Floats  # [rows, terms]
    metrics_of: Callable[[Floats], dict[str, float]]  # from the terms' sums over some rows
    results: Callable[[], Iterator[tuple[Mapping[str, Any], dict[str, Any]]]]  # each row's fields and results
    tables: dict[str, Any] = field(default_factory=dict)  # and whatever else is no function of the sums
    samples: list[dict[str, Any]] = field(default_factory=list)  # a few rows token by token, for the report

    def metrics(self, group_by: str | None = None) -> dict[str, Any]:
        metrics: dict[str, Any] = self.metrics_of(self.terms.sum(axis=0)) | self.tables
        if group_by is not None:
            values = np.array([str(fields.get(group_by)) for fields, _ in self.results()])
            for value in np.unique(values):
                own = self.metrics_of(self.terms[values == value].sum(axis=0))
                metrics |= {f"{metric}/{group_by}={value}": number for metric, number in own.items()}
        return metrics

    def rows(self) -> Iterator[dict[str, Any]]:
        return (with_results(fields, results) for fields, results in self.results())


def with_results(fields: Mapping[str, Any], results: dict[str, Any]) -> dict[str, Any]:
    """An input row with its results added. A field that a result would hide gets the prefix `input_`."""
    if Fields(fields).has("input_ids"):
        fields = {name: _abridged(value) for name, value in fields.items()}
    return {f"input_{name}" if name in results else name: value for name, value in fields.items()} | results


def _abridged(value: Any) -> Any:
    """A tokenised row has several long lists of numbers, which every evaluation would write again."""
    items = value.flatten() if hasattr(value, "flatten") else value
    is_long = not isinstance(items, str | Mapping) and hasattr(items, "__len__") and len(items) > _LONGEST_LIST
    return f"({len(items):,} numbers)" if is_long and isinstance(as_scalar(items[0]), Real) else value


class Evaluator(Protocol):
    """A set that has been read, checked and tokenised."""

    examples: Examples
    answers: Sequence[Any]  # what it judges by, beyond its tokens

    def __call__(self, runner: Runner) -> Evaluation: ...


def mean_and_error(name: str, count: float, total: float, squares: float) -> dict[str, float]:
    """A mean over rows and its standard error, from the sums of the values and of their squares."""
    if not count:
        return {}
    metrics = {name: float(total / count)}
    if count > 1:
        metrics[f"{name}_stderr"] = math.sqrt(max(squares - total**2 / count, 0) / (count - 1) / count)
    return metrics


def as_numbers(result: Any, giver: str, default_name: str) -> dict[str, float]:
    """What a user's function returned, as metrics."""
    values = dict(result) if isinstance(result, Mapping) else {default_name: result}
    for metric, value in values.items():
        if not isinstance(value, Real) and getattr(value, "shape", None) != ():
            raise SteelyardError(f"{giver} gave {value!r} as {metric}. Return a number, or a dict of them.")
    return {metric: float(value) for metric, value in values.items()}

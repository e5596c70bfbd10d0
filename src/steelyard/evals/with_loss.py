"""Gives the loss beside another evaluator's metrics, on the same rows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from steelyard.data.rows.fields import BadRow, Fields, Row, plain_name
from steelyard.data.store.table import Examples, columns_of, place_of
from steelyard.data.tokens.limits import is_seq2seq
from steelyard.evals.evaluator import EvalData, Evaluator
from steelyard.evals.evaluators.loss import LossEvaluator
from steelyard.evals.results import Evaluation, RowResult
from steelyard.evals.runner import Runner
from steelyard.example import Floats
from steelyard.settings.evaluation import EvalSetSettings

_METRICS_OF_LOSS = {
    *("loss", "positive_loss", "negative_loss", "perplexity", "token_accuracy", "bits_per_byte"),
    *("kl", "teacher_kl"),
}


class WithLoss(Evaluator):
    """Runs `other`, then the loss. `examples` and `answers` are those of `other`."""

    def __init__(self, data: EvalData, other: Evaluator) -> None:
        self.other, self.loss = other, LossEvaluator(_with_completions(data))
        self.examples, self.answers, self.generates = other.examples, other.answers, other.generates
        self.functions = other.functions
        self.preferences = self.loss.preferences
        self.divergences = self.loss.divergences

    def __call__(self, runner: Runner) -> Evaluation:
        other, loss = self.other(runner), self.loss(runner)
        places = _places(other, self.examples)
        unmatched = {place: row for row, place in reversed(list(enumerate(places)))}
        # A row that only the loss has, such as a negative one, is added at the end.
        rows = []
        for place in _places(loss, self.loss.examples):
            if place not in unmatched:
                unmatched[place] = len(places)
                places.append(place)
            rows.append(unmatched.pop(place))
        split = other.stats.shape[1]
        stats = np.zeros((len(places), split + loss.stats.shape[1]))
        stats[: len(other.stats), :split] = other.stats
        stats[rows, split:] = loss.stats

        def metrics_of(sums: Floats) -> dict[str, float]:
            return other.metrics_of(sums[:split]) | loss.metrics_of(sums[split:])

        def row_results() -> Iterator[RowResult]:
            losses = dict(zip(rows, loss.row_results(), strict=True))
            for row, (fields, results) in enumerate(other.row_results()):
                yield fields, (losses.pop(row)[1] if row in losses else {}) | results
            yield from losses.values()

        return Evaluation(stats, metrics_of, row_results, other.extra_metrics, loss.samples)


def needs_loss(name: str, settings: EvalSetSettings, best_metric: str | None) -> bool:
    """Tells whether a set is asked for its loss: in `metrics`, or to choose the best model."""
    set_name, _, metric = (best_metric or "").partition("/")
    is_named = set_name == name or (set_name == "holdout" and name.endswith("-holdout"))
    return (
        "loss" in settings.metrics
        or "kl" in settings.metrics
        or (is_named and metric.partition("/")[0] in _METRICS_OF_LOSS)
    )


def _places(evaluation: Evaluation, examples: Examples) -> list[str]:
    """Names the input row behind each row of an evaluation's statistics."""
    indices = evaluation.example_indices
    if indices is None:
        indices = np.unique(columns_of(examples)["row"], return_index=True)[1].tolist()
    return [place_of(examples, index) for index in indices]


def _with_completions(data: EvalData) -> EvalData:
    """Makes a row's reference, or the first of several, its completion, unless it has a single one already."""
    settings = data.settings
    if data.encoded is not None or settings.completion or settings.label_column:
        return data

    def with_completion(row: Row | BadRow) -> Row | BadRow:
        if isinstance(row, BadRow):
            return row
        fields = Fields(row.fields)
        prompt: Any = settings.prompt or fields.get("prompt")
        name = fields.first("completion", plain_name(settings.reference_column or "references"), "reference")
        answer: Any = fields.get(name) if name else None
        is_list = isinstance(answer, list | tuple) and answer and isinstance(answer[0], str)
        if not prompt or not (is_list or (isinstance(answer, str) and name != "completion")):
            return row
        is_plain_text = isinstance(prompt, str) and not settings.chat and not is_seq2seq(data.config)
        separator = " " if is_plain_text and not prompt[-1].isspace() else ""
        fields.put("completion", separator + (answer[0] if is_list else answer).strip())
        return Row(fields.rest, row.place)

    return replace(data, source=data.source.holding(list(map(with_completion, data.rows()))))

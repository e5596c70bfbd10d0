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
        self.other = other
        self.loss = LossEvaluator(_with_completions(data))
        self.examples = other.examples
        self.answers = other.answers
        self.generates = other.generates
        self.functions = other.functions
        self.preferences = self.loss.preferences
        self.divergences = self.loss.divergences

    def __call__(self, runner: Runner) -> Evaluation:
        other = self.other(runner)
        loss = self.loss(runner)
        rows, num_rows = _match_rows(_places(other, self.examples), _places(loss, self.loss.examples))
        split = other.stats.shape[1]
        stats = np.zeros((num_rows, split + loss.stats.shape[1]))
        stats[: len(other.stats), :split] = other.stats
        stats[rows, split:] = loss.stats

        def metrics_of(sums: Floats) -> dict[str, float]:
            return other.metrics_of(sums[:split]) | loss.metrics_of(sums[split:])

        def row_results() -> Iterator[RowResult]:
            losses = dict(zip(rows, loss.row_results(), strict=True))
            for row, (fields, results) in enumerate(other.row_results()):
                loss_results = losses.pop(row)[1] if row in losses else {}
                yield fields, loss_results | results
            yield from losses.values()

        return Evaluation(stats, metrics_of, row_results, other.extra_metrics, loss.token_maps)


def needs_loss(name: str, settings: EvalSetSettings, best_metric: str | None) -> bool:
    """Tells whether a set is asked for its loss: in `metrics`, or to choose the best model."""
    set_name, _, metric = (best_metric or "").partition("/")
    is_named = set_name == name or (set_name == "holdout" and name.endswith("-holdout"))
    picks_best_by_loss = is_named and metric.partition("/")[0] in _METRICS_OF_LOSS
    return "loss" in settings.metrics or "kl" in settings.metrics or picks_best_by_loss


def _match_rows(other_places: list[str], loss_places: list[str]) -> tuple[list[int], int]:
    """Returns where each row of the loss goes among the other evaluator's rows, and the total number of rows.

    A row that only the loss has, such as a negative one, is added at the end.
    """
    unmatched: dict[str, int] = {}
    for row, place in enumerate(other_places):
        unmatched.setdefault(place, row)
    rows = []
    num_rows = len(other_places)
    for place in loss_places:
        if place in unmatched:
            rows.append(unmatched.pop(place))
        else:
            rows.append(num_rows)
            num_rows += 1
    return rows, num_rows


def _places(evaluation: Evaluation, examples: Examples) -> list[str]:
    """Names the input row behind each row of an evaluation's statistics."""
    indices = evaluation.example_indices
    if indices is None:
        indices = np.unique(columns_of(examples)["row"], return_index=True)[1].tolist()
    return [place_of(examples, index) for index in indices]


def _with_completions(data: EvalData) -> EvalData:
    """Makes each row's first reference text its completion, unless the row already has a single completion."""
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
        is_in_other_column = isinstance(answer, str) and name != "completion"
        if not prompt or not (is_list or is_in_other_column):
            return row
        if is_list:
            answer = answer[0]
        is_plain_text = isinstance(prompt, str) and not settings.chat and not is_seq2seq(data.config)
        separator = " " if is_plain_text and not prompt[-1].isspace() else ""
        fields.put("completion", separator + answer.strip())
        return Row(fields.rest, row.place)

    return replace(data, reader=data.reader.holding(list(map(with_completion, data.rows()))))

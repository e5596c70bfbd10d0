"""Prepares named evaluation sets, once, from the user's data or the training data."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from steelyard.data.encode import check_tokenizer, examples_of, is_encoded
from steelyard.data.prompts import row_of_example
from steelyard.data.readers.digest import digest_of
from steelyard.data.readers.mixture import data_sets, set_spec
from steelyard.data.readers.opening import DataReader, open_reader
from steelyard.data.reading import Purpose
from steelyard.data.rows.fields import BadRow, Fields, Row
from steelyard.data.store.table import Examples, columns_of, meta_of, place_of, skipping, stats_of
from steelyard.data.weights.rewards import has_reward
from steelyard.errors import SteelyardError, did_you_mean
from steelyard.evals import auto_kind
from steelyard.evals.evaluator import EvalData, Evaluator
from steelyard.evals.with_loss import WithLoss, needs_loss
from steelyard.logging import about_set, warn
from steelyard.losses.selection import purpose_of, trains_questions
from steelyard.plugins import EVALUATORS, load_plugin
from steelyard.settings.base import named
from steelyard.settings.evaluation import EvalSetSettings, EvaluateSettings, GenerateSettings, SampleSettings
from steelyard.settings.training import TrainSettings

_ANSWER_SETTINGS = ("completion", "label_column", "labels", "reference_column")


@dataclass(frozen=True)
class EvalSet:
    """A prepared set. It has either an `evaluator` or a user's `function(model, tokenizer)`."""

    name: str
    settings: EvalSetSettings
    evaluator: Evaluator | None = None
    function: Callable[[Any, Any], Any] | None = None

    @property
    def generates(self) -> bool:
        return self.evaluator is not None and self.evaluator.generates


def prepare_eval_sets(
    evals: Any,
    tokenizer: Any,
    config: Any,
    shared: EvaluateSettings | TrainSettings,
    default_kind: str = "loss",
    best_metric: str | None = None,
) -> list[EvalSet]:
    """Reads, checks and tokenises the user's sets.

    Args:
        evals: Maps each name to data, to a dict of `data` and that set's settings, or to a function.
        default_kind: The evaluator for a set whose rows and settings ask for no other.
        best_metric: `NAME/METRIC`. If it is a metric of the loss, the set `NAME` reports the loss too.
    """
    with _errors_prefixed("evals"):
        evals = named(evals) if evals else {}
    if not isinstance(evals, Mapping):
        raise SteelyardError('evals must map names to data, as in {"val": "val.jsonl"}.')
    # An evaluation set must not default to the split that is trained on.
    not_inherited = ("split",) if isinstance(shared, TrainSettings) else ()
    has_signs = isinstance(shared, TrainSettings) and purpose_of(shared).labels_are_signs
    sets = []
    for name, given in data_sets(evals, shared, EvalSetSettings, not_inherited).items():
        if callable(given.data):
            sets.append(EvalSet(name, given.settings, function=given.data))
            continue
        with _errors_prefixed(f"Evaluation set {name}"):
            data = read_eval_data(name, given.data, given.settings, tokenizer, config, shared.seed)
            data = replace(data, needs_loss=needs_loss(name, given.settings, best_metric), labels_are_signs=has_signs)
            if not is_encoded(given.data):
                overridden = evals[name] if type(evals[name]) is dict else {}
                sets.append(_from_rows(data, overridden, default_kind))
                continue
            kind = auto_kind.kind_of_examples(given.settings, has_labels=False)
            if kind != "generate" or data.needs_loss:
                data = replace(data, encoded=examples_of(given.data, tokenizer, config, given.settings, Purpose()))
            sets.append(_build(kind, data))
    return sets


def eval_set_from_training(
    name: str,
    examples: Examples,
    rows: Sequence[Row] | None,
    given: Any,
    tokenizer: Any,
    config: Any,
    shared: TrainSettings,
) -> EvalSet:
    """Makes an evaluation set of some training data, for `holdout` or `eval_train`.

    Args:
        rows: The rows that `examples` were made from. Needed only if the set generates and did not come tokenised.
        given: The training set that they come from, as the user gave it: data, or a dict of `data` and settings.
    """
    has_questions = trains_questions(shared)
    if not has_questions:
        examples = skipping(examples)  # evaluation reports the default objective's loss
    training_set = set_spec(name, given, shared, EvalSetSettings)
    settings = training_set.settings
    has_labels = bool(settings.label_column) and settings.label_column in meta_of(examples, 0)
    kind = auto_kind.kind_of_examples(settings, has_labels=has_labels)
    if has_questions and not (has_labels and kind == "generate"):
        classes = stats_of(examples).classes
        kind = "classes" if classes else "choices"
        settings = settings.model_copy(update={"labels": classes or None})
    row_at = {row.place: row for row in rows or ()}

    def read_rows(_: Any) -> Iterator[Row]:
        columns = columns_of(examples)
        candidates = np.arange(len(examples))
        if kind == "generate":  # a negative example cannot serve as a reference text
            candidates = np.flatnonzero(columns["has_good_text"])
        _, firsts = np.unique(columns["row"][candidates], return_index=True)
        first_of_row = candidates[firsts]
        for index in first_of_row.tolist():
            place = place_of(examples, index)
            if rows is not None:
                yield row_at[place]
            elif kind in ("classes", "choices") or has_questions:
                yield Row(meta_of(examples, index), place)
            else:
                yield row_of_example(examples[index], place)

    with _errors_prefixed(f"Evaluation set {name}"):
        reader = DataReader(name, read_rows, {settings.label_column or "label": stats_of(examples).label_names})
        data = EvalData(name, settings, tokenizer, config, shared.seed, reader, encoded=examples)
        return _build(kind, replace(data, needs_loss=needs_loss(name, settings, shared.best_metric)))


def read_eval_data(name: str, data: Any, settings: EvalSetSettings, tokenizer: Any, config: Any, seed: int) -> EvalData:
    """Reads the rows into memory, since the data may be an iterator that can be read only once."""
    check_tokenizer(tokenizer)
    if is_encoded(data):

        def read_rows(_: Any) -> Iterator[Row]:
            return (row_of_example(example, f"row {i}") for i, example in enumerate(data[: settings.max_rows]))

        return EvalData(name, settings, tokenizer, config, seed, DataReader(name, read_rows))
    reader = open_reader(data, settings)
    expected = auto_kind.expected_eval_columns(settings)
    rows: list[Row | BadRow] = list(reader.rows(expected, settings))
    in_memory = replace(reader, read=lambda _: rows, stream=None)
    return EvalData(name, settings, tokenizer, config, seed, in_memory, expected)


def _from_rows(data: EvalData, overridden: Mapping[str, Any], default_kind: str) -> EvalSet:
    """Chooses the evaluator by the first row. `overridden` holds the settings given for this set alone."""
    rows = data.rows()
    if not rows:
        raise SteelyardError(f"There are no rows in {data.reader.name}.")
    first = next((row.fields for row in rows if isinstance(row, Row)), {})
    has_choices = auto_kind.is_multiple_choice(first, data.settings)
    settings = _without_unfit_templates(data.settings, first, overridden, default_kind, has_choices=has_choices)
    if settings.reward_column and "reward_column" not in overridden and not has_reward(first, settings.reward_column):
        settings = settings.model_copy(update={"reward_column": None, "reward_group": None})
    kind = auto_kind.kind_of_row(first, settings, default_kind, has_choices=has_choices)
    if settings.shots and not load_plugin(EVALUATORS, kind).EVALUATOR.supports_few_shot:
        warn(f"shots does not apply to a set whose eval_kind is {kind}.")
    return _build(kind, replace(data, settings=settings))


def _without_unfit_templates(
    settings: EvalSetSettings,
    row: Mapping[str, Any],
    overridden: Collection[str],
    default_kind: str,
    *,
    has_choices: bool,
) -> EvalSetSettings:
    """Drops the shared templates that do not fit a set's first row: none, those of the answer, or all."""

    def without(names: Sequence[str]) -> EvalSetSettings:
        return settings.model_copy(update={name: None for name in names if name not in overridden})

    def fits(candidate: EvalSetSettings) -> bool:
        return auto_kind.inherits_templates(row, candidate, default_kind, has_choices=has_choices)

    if fits(settings):
        return settings
    # A row with a completion of its own may still need the template for its prompt.
    without_answer = without(_ANSWER_SETTINGS)
    if Fields(row).has("completion") and fits(without_answer):
        return without_answer
    return without(("prompt", *_ANSWER_SETTINGS))


def _build(kind: str, data: EvalData) -> EvalSet:
    if kind == "generate" and data.settings.is_sampled:
        kind = "samples"
    evaluator: Evaluator = load_plugin(EVALUATORS, kind).EVALUATOR(data)
    if data.needs_loss and kind == "choices":
        warn(f"{data.name} has choices, which are judged by accuracy, so it gives no loss.")
    elif data.needs_loss and kind != "loss":
        evaluator = WithLoss(data, evaluator)
    if data.settings.group_by:
        _check_group_by(data.settings.group_by, evaluator.examples)
    stats = stats_of(evaluator.examples)
    if data.encoded is not None:
        stats.rows_digest = stats_of(data.encoded).rows_digest
    elif stats.rows_digest is None:
        stats.rows_digest = digest_of(data.reader, data.rows())
    return EvalSet(data.name, data.settings, evaluator)


def _check_group_by(column: str, examples: Examples) -> None:
    columns: set[str] = set()
    for index in range(len(examples)):
        columns.update(map(str, meta_of(examples, index)))
        if column in columns:
            return
    hint = did_you_mean(column, columns) or " Name a column, or set it for one set alone."
    raise SteelyardError(f"group_by is {column!r}, which no row has.{hint}")


@contextmanager
def _errors_prefixed(prefix: str) -> Iterator[None]:
    """Puts `prefix` before the errors and the warnings that come from inside the block."""
    try:
        with about_set(prefix):
            yield
    except ValueError as error:
        if type(error) is not ValueError and not isinstance(error, SteelyardError):
            raise
        raise SteelyardError(f"{prefix}: {error}") from error.__cause__


def warn_of_unused_generation(
    sets: Sequence[EvalSet], shared: EvalSetSettings, inherited: Collection[str] = ()
) -> None:
    """Warns of each generation setting that was given, to all sets or to one, and that no set will follow."""
    others = [eval_set for eval_set in sets if not eval_set.generates]
    for name in (*GenerateSettings.model_fields, *SampleSettings.model_fields, "time_budget"):
        value = getattr(shared, name)
        message = f"{name} has no effect on a set that generates no text. To generate, set metrics, as in rouge."
        is_given = value != EvalSetSettings.model_fields[name].get_default(call_default_factory=True)
        if is_given and len(others) == len(sets) and name not in inherited:
            warn(message)
        for eval_set in others:
            if getattr(eval_set.settings, name) not in (value, None, False, []):
                with about_set(f"Evaluation set {eval_set.name}"):
                    warn(message)

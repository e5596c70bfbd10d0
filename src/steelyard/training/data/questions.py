"""Encodes a training set for the objective `choices`, by the very code that would encode it for scoring."""

from typing import Any

import numpy as np

from steelyard.data.encode import is_encoded
from steelyard.data.formats.questions import is_question_field
from steelyard.data.readers.digest import digest_of
from steelyard.data.readers.opening import open_source
from steelyard.data.rows.fields import BadRows, Fields, Row, RowError, RowWarnings, plain_name, shown
from steelyard.data.rows.unused import warn_of_unused_columns
from steelyard.data.rows.unused_marks import UnusedMarks, bad_marks
from steelyard.data.store.table import Examples, place_of, scaled_by, stats_of
from steelyard.data.weights.marks import take_marks
from steelyard.errors import SteelyardError
from steelyard.evals.auto_kind import is_multiple_choice
from steelyard.evals.evaluators.choices import ChoiceEvaluator
from steelyard.evals.evaluators.classes import ClassEvaluator
from steelyard.evals.sets import read_eval_data
from steelyard.logging import warn
from steelyard.settings.base import part_of
from steelyard.settings.data import DataSettings
from steelyard.settings.evaluation import EvalSetSettings

_TOKEN_WEIGHT_SETTINGS = ("prompt_weight", "weight_rules", "reasoning_weight", "reward_column", "reward_group")
_CONTEXT_FIELDS = ("prompt", "system", "tools", "functions", "chat_template_kwargs")


def encode_questions(name: str, data: Any, tokenizer: Any, config: Any, settings: EvalSetSettings) -> Examples:
    """Makes an example of each choice. Its tokens have the row's weight, negated if the choice is incorrect."""
    if is_encoded(data):
        raise SteelyardError("objective: choices needs each row's choices, which examples lack. Give the rows.")
    for setting in _TOKEN_WEIGHT_SETTINGS:
        if getattr(settings, setting) != getattr(EvalSetSettings(), setting):
            raise SteelyardError(
                f"{setting} cannot apply to choices, which trains a row as it is scored. Leave it out."
            )
    if settings.long_rows not in ("auto", "cut_prompt", "error"):
        warn(f"long_rows {settings.long_rows} does not apply to choices: a long query loses its start, as in scoring.")
    data = open_source(data, part_of(settings, DataSettings))  # whose default split is train
    source = read_eval_data(name, data, settings.model_copy(update={"eval_sample": None}), tokenizer, config, 0)
    first = next((row.fields for row in source.rows() if isinstance(row, Row)), {})
    if is_multiple_choice(first, settings):
        evaluator = ChoiceEvaluator(source)
    elif settings.label_column or settings.labels or Fields(first).has("label"):
        evaluator = classifier = ClassEvaluator(source)
        stats, column = stats_of(evaluator.examples), settings.label_column or "label"
        stats.classes, stats.label_names = classifier.labels, source.label_names.get(column, [])
    else:
        raise SteelyardError(
            f"objective: choices needs rows with choices or a class, and those of {source.source.name} have "
            f"{shown(list(first))}. Set choices_column or label_column."
        )
    if not any(evaluator.answers):
        raise SteelyardError(f"No row of {source.source.name} has an answer. Set answer_column or label_column.")

    factors, bad = np.zeros(len(evaluator.examples)), BadRows()
    warnings, used = RowWarnings(), {*_CONTEXT_FIELDS, *source.expected_columns}
    used |= {plain_name(column) for column in (settings.choices_column, settings.answer_column, settings.label_column)}
    unused_columns: dict[str, None] = {}
    unused_marks = UnusedMarks(settings)
    for question in evaluator.questions:
        fields, warnings.place = Fields(question.fields), place_of(evaluator.examples, question.first)
        try:
            weight = take_marks(fields, "row").signed_weight(1.0)
            if weight < 0:
                raise RowError("a row with choices cannot be negative. Mark its correct choice instead.")
        except RowError as error:
            bad.add(warnings.place, error)
            continue
        unused = {name: value for name, value in fields.rest.items() if plain_name(name) not in used}
        warn_of_unused_columns(unused_marks.undeclared(unused), warnings, is_pair=False)
        unused_marks.check_declared(question.fields, fields.rest, warnings.place)
        if weight:
            unused_marks.refuse(bad_marks(unused), warnings.place, has_verdict=True)
        unused_columns |= {str(name): None for name in unused if not is_question_field(name)}
        if question.gold:
            is_gold = np.isin(np.arange(len(question.lengths)), question.gold)
            factors[question.first : question.first + len(is_gold)] = np.where(is_gold, weight, -weight)
    bad.finish(len(evaluator.questions), skip=settings.skip_bad_rows)
    warnings.emit()
    stats = stats_of(evaluator.examples)
    stats.unused_columns = list(unused_columns)
    stats.rows_digest = digest_of(source.source, source.rows())
    return scaled_by(evaluator.examples, factors)

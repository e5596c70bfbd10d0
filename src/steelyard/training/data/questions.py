"""Encodes a training set for the objective `choices`, with the same code that encodes it for evaluation."""

from typing import Any

import numpy as np

from steelyard.data.encode import is_encoded
from steelyard.data.formats.questions import is_question_field
from steelyard.data.readers.digest import digest_of
from steelyard.data.readers.opening import open_reader
from steelyard.data.rows.fields import BadRows, Fields, Row, RowError, RowWarnings, plain_name, shown
from steelyard.data.rows.unused import warn_of_unused_columns
from steelyard.data.rows.unused_marks import UnusedMarks, bad_marks
from steelyard.data.store.table import Examples, place_of, scaled_by, stats_of
from steelyard.data.weights.marks import take_marks
from steelyard.errors import SteelyardError
from steelyard.evals.auto_kind import is_multiple_choice
from steelyard.evals.evaluator import EvalData
from steelyard.evals.evaluators.choices import ChoiceEvaluator
from steelyard.evals.evaluators.classes import ClassEvaluator
from steelyard.evals.sets import read_eval_data
from steelyard.example import Floats
from steelyard.logging import warn
from steelyard.settings.base import part_of
from steelyard.settings.data import DataSettings
from steelyard.settings.evaluation import EvalSetSettings

_TOKEN_WEIGHT_SETTINGS = ("prompt_weight", "weight_rules", "reasoning_weight", "reward_column", "reward_group")
_CONTEXT_FIELDS = ("prompt", "system", "tools", "functions", "chat_template_kwargs")


def encode_questions(name: str, data: Any, tokenizer: Any, config: Any, settings: EvalSetSettings) -> Examples:
    """Makes one example for each choice. Its tokens have the row's weight, negated if the choice is incorrect."""
    if is_encoded(data):
        raise SteelyardError("objective: choices needs each row's choices, which examples lack. Give the rows.")
    for setting in _TOKEN_WEIGHT_SETTINGS:
        if getattr(settings, setting) != getattr(EvalSetSettings(), setting):
            raise SteelyardError(
                f"{setting} cannot apply to choices, which trains a row as it is scored. Leave it out."
            )
    if settings.long_rows not in ("auto", "cut_prompt", "error"):
        warn(f"long_rows {settings.long_rows} does not apply to choices: a long query loses its start, as in scoring.")
    reader = open_reader(data, part_of(settings, DataSettings))  # with these settings, the default split is train
    eval_data = read_eval_data(name, reader, settings.model_copy(update={"eval_sample": None}), tokenizer, config, 0)
    evaluator = _evaluator_for(eval_data, settings)
    factors, unused_columns = _weigh_choices(evaluator, eval_data, settings)
    stats = stats_of(evaluator.examples)
    stats.unused_columns = unused_columns
    stats.rows_digest = digest_of(eval_data.reader, eval_data.rows())
    return scaled_by(evaluator.examples, factors)


def _evaluator_for(eval_data: EvalData, settings: EvalSetSettings) -> ChoiceEvaluator:
    """Encodes the rows as multiple-choice questions or as classes, depending on the first row."""
    first = next((row.fields for row in eval_data.rows() if isinstance(row, Row)), {})
    if is_multiple_choice(first, settings):
        evaluator = ChoiceEvaluator(eval_data)
    elif settings.label_column or settings.labels or Fields(first).has("label"):
        evaluator = ClassEvaluator(eval_data)
        stats = stats_of(evaluator.examples)
        stats.classes = evaluator.labels
        stats.label_names = eval_data.label_names.get(settings.label_column or "label", [])
    else:
        raise SteelyardError(
            f"objective: choices needs rows with choices or a class, and those of {eval_data.reader.name} have "
            f"{shown(list(first))}. Set choices_column or label_column."
        )
    if not any(evaluator.answers):
        raise SteelyardError(f"No row of {eval_data.reader.name} has an answer. Set answer_column or label_column.")
    return evaluator


def _weigh_choices(
    evaluator: ChoiceEvaluator, eval_data: EvalData, settings: EvalSetSettings
) -> tuple[Floats, list[str]]:
    """Checks each row. Returns the signed weight of each choice, and the names of the columns that nothing reads."""
    factors = np.zeros(len(evaluator.examples))
    bad = BadRows()
    warnings = RowWarnings()
    used = {*_CONTEXT_FIELDS, *eval_data.expected_columns}
    used |= {plain_name(column) for column in (settings.choices_column, settings.answer_column, settings.label_column)}
    unused_columns: dict[str, None] = {}
    unused_marks = UnusedMarks(settings)
    for question in evaluator.questions:
        fields = Fields(question.fields)
        warnings.place = place_of(evaluator.examples, question.first)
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
    return factors, list(unused_columns)

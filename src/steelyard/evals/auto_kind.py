"""Tells what kind of evaluation a set asks for, by its settings and its first row."""

from collections.abc import Mapping
from typing import Any

from steelyard.data.questions import CHOICE_FIELDS, QUERY_FIELDS, choice_columns
from steelyard.data.rows import SHAPE_FIELDS, Fields, near_miss, plain_name
from steelyard.data.templates import templates_of
from steelyard.errors import SteelyardError
from steelyard.settings.evaluation import EvalSetSettings


def kind_of(
    row: Mapping[str, Any], settings: EvalSetSettings, inherited: list[str], plain: str
) -> tuple[str, EvalSetSettings]:
    """A set's kind, by its first row, and the settings that apply to it."""
    fields = Fields(row)
    has_choices = (
        fields.has(*CHOICE_FIELDS) or settings.choices_column is not None or _has_choice_columns(row, settings)
    )
    writes = not has_choices and (generates(settings) or plain == "generate")
    # Templates that were written for the training data pass over a set that has a shape of its own. A row to
    # generate for need have no answer, and `predict` always means its prompt.
    answerless = {"completion": None, "label_column": None} if writes and settings.prompt else {}
    needed = _template_columns(settings.model_copy(update=answerless)) - {plain_name(settings.label_column or "label")}
    fits = all(fields.knows(column.partition(".")[0].partition("[")[0]) for column in needed)
    if (has_choices or fields.has(*SHAPE_FIELDS)) and not fits and not (writes and plain == "generate"):
        settings = settings.model_copy(update=dict.fromkeys(inherited))
    if settings.eval_kind != "auto":
        return settings.eval_kind, settings
    if has_choices or generates(settings):
        return "choices" if has_choices else "generate", settings
    if settings.label_column or settings.labels:
        return "classes", settings
    for column in map(str, row) if plain == "generate" else ():
        if meant := near_miss(column, CHOICE_FIELDS):
            raise SteelyardError(f"The column {column!r} is not {meant!r}. Rename it, or set eval_kind to generate.")
    return plain, settings


def _has_choice_columns(row: Mapping[str, Any], settings: EvalSetSettings) -> bool:
    """Columns such as `a` and `b` may be anything, so they are choices only if the row could be nothing else."""
    fields, columns = Fields(row), choice_columns(tuple(row))
    if not columns or generates(settings) or fields.has(*set(SHAPE_FIELDS) - {"prompt"}):
        return False
    used = _template_columns(settings)
    templates_fit = bool(used) and all(map(fields.knows, used))
    if templates_fit and (settings.completion or settings.label_column or used & set(map(plain_name, columns))):
        return False
    return not settings.labels and (templates_fit or fields.has(*QUERY_FIELDS))


def generates(settings: EvalSetSettings) -> bool:
    asks_for_text = settings.metrics or settings.reference_column or settings.answer_pattern
    return settings.eval_kind == "generate" or (settings.eval_kind == "auto" and bool(asks_for_text))


def expected_columns_of(settings: EvalSetSettings) -> set[str]:
    return {*SHAPE_FIELDS, *CHOICE_FIELDS, "query", "question", *_template_columns(settings)}


def _template_columns(settings: EvalSetSettings) -> set[str]:
    return {column for template in templates_of(settings, {}).values() for column in template.columns}

"""Resolves `eval_kind: auto` from a set's settings and its first row."""

from collections.abc import Mapping
from typing import Any

from steelyard.data.formats.base import format_fields
from steelyard.data.formats.questions import (
    CHOICE_FIELDS,
    CONTEXTS_FIELDS,
    QUERY_FIELDS,
    choice_columns,
    has_contexts,
    sentence_with_blank,
)
from steelyard.data.rows.fields import Fields, near_miss, plain_name
from steelyard.data.rows.templates import template_columns
from steelyard.errors import SteelyardError
from steelyard.settings.evaluation import EvalSetSettings


def asks_for_generation(settings: EvalSetSettings) -> bool:
    if settings.eval_kind == "auto":
        return bool(
            settings.text_metrics or settings.reference_column or settings.answer_pattern or settings.is_sampled
        )
    return settings.eval_kind in ("generate", "samples")


def kind_of_examples(settings: EvalSetSettings, *, has_labels: bool) -> str:
    """Chooses the evaluator for tokenised data, which has no choices."""
    if asks_for_generation(settings):
        return "generate"
    if settings.eval_kind not in ("auto", "choices", "classes"):
        return settings.eval_kind
    return "classes" if has_labels else "loss"


def kind_of_row(row: Mapping[str, Any], settings: EvalSetSettings, default_kind: str, *, has_choices: bool) -> str:
    """Chooses the evaluator for rows of text."""
    if settings.eval_kind != "auto":
        return settings.eval_kind
    if has_choices:
        return "choices"
    if settings.is_sampled and not settings.prompt and _is_document(row):
        return "loss"  # a document has no prompt to answer
    if asks_for_generation(settings):
        return "generate"
    if settings.label_column or settings.labels:
        return "classes"
    if default_kind == "generate":
        _check_for_misspelt_choices(row)
    return default_kind


def _is_document(row: Mapping[str, Any]) -> bool:
    fields = Fields(row)
    return [name for name in format_fields() if fields.has(name)] == ["text"]


def _check_for_misspelt_choices(row: Mapping[str, Any]) -> None:
    for column in map(str, row):
        if meant := near_miss(column, CHOICE_FIELDS):
            raise SteelyardError(f"The column {column!r} is not {meant!r}. Rename it, or set eval_kind to generate.")


def is_multiple_choice(row: Mapping[str, Any], settings: EvalSetSettings) -> bool:
    fields = Fields(row)
    if fields.has(*CHOICE_FIELDS) or settings.choices_column is not None or has_contexts(fields):
        return True
    # Columns such as `a` and `b` may be anything, so they are choices only if the row could be nothing else.
    columns = choice_columns(tuple(row))
    other_fields = set(format_fields()) - {"prompt"}
    if not columns or settings.labels or asks_for_generation(settings) or fields.has(*other_fields):
        return False
    used = template_columns(settings)
    if used and all(map(fields.knows, used)):
        template_uses_choices = used & set(map(plain_name, columns))
        return not (settings.completion or settings.label_column or template_uses_choices)
    return fields.has(*QUERY_FIELDS) or sentence_with_blank(fields) is not None


def inherits_templates(
    row: Mapping[str, Any], settings: EvalSetSettings, default_kind: str, *, has_choices: bool
) -> bool:
    """Tells whether the shared templates apply. They do not if a set is in a known format and lacks their columns."""
    fields = Fields(row)
    if not has_choices:
        if default_kind == "generate" or not fields.has(*format_fields()):  # `predict` always applies its prompt
            return True
        if asks_for_generation(settings) and settings.prompt:  # a row to generate for needs no answer
            settings = settings.model_copy(update={"completion": None, "label_column": None})
    needed = template_columns(settings) - {plain_name(settings.label_column or "label")}
    top_level = [column.partition(".")[0].partition("[")[0] for column in needed]  # `a` of `a.b` or `a[0]`
    return all(map(fields.knows, top_level))


def expected_eval_columns(settings: EvalSetSettings) -> set[str]:
    """Returns the column names that identify a table's header, including those of multiple-choice questions."""
    return {
        *format_fields(),
        *CHOICE_FIELDS,
        "query",
        "question",
        *CONTEXTS_FIELDS,
        "sentence",
        *template_columns(settings),
    }

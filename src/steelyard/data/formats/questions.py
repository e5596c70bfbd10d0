"""Reads multiple-choice and classification rows, in the formats that are commonly published."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from numbers import Real
from string import ascii_lowercase, digits
from typing import Any

from steelyard.data.chat.messages import is_chat
from steelyard.data.rows.fields import Fields, RowError, RowWarnings, plain_name, shown
from steelyard.data.rows.numbering import NumberingCheck, whole_number
from steelyard.data.rows.templates import Template, label_text
from steelyard.data.rows.unused import check_media
from steelyard.data.rows.values import as_list, as_scalar, as_text, flag_in, is_blank, unpacked
from steelyard.settings.evaluation import EvalSetSettings

CHOICE_FIELDS = ("choices", "options", "endings", "mc1_targets")
QUERY_FIELDS = ("query", "question", "prompt", "ctx", "text")
CONTEXTS_FIELDS = ("contexts", "context_options")
_ANSWER_FIELDS = ("answer", "answerkey", "label", "gold")
_PASSAGE_FIELDS = ("passage", "context", "article")
_CHOICE_COLUMN = re.compile(r"(?P<prefix>choice|option|opt|op|ending|answer|sol)?_?(?P<suffix>[a-z\d])")


@dataclass(frozen=True)
class Question:
    query: Any  # text, or messages
    choices: list[str]
    gold: list[int]  # the indices of the correct choices; empty if the row has no answer
    contexts: list[str] | None = None  # one for each choice, instead of the query; the choices are then identical

    def by_context(self) -> "list[Question]":
        """Returns a question for each different query."""
        if self.contexts is None:
            return [self]
        return [Question(context, self.choices[:1], []) for context in self.contexts]

    def answered(self) -> tuple[Any, str]:
        """Returns the query and its correct choice."""
        correct = self.gold[0]
        query = self.contexts[correct] if self.contexts else self.query
        return query, self.choices[correct]


class QuestionReader:
    """Reads multiple-choice rows."""

    has_completion_template = False

    def __init__(self, settings: EvalSetSettings, label_names: Mapping[str, Sequence[str]]) -> None:
        self.settings = settings
        self.label_names = label_names
        self.warnings = RowWarnings()
        self.numbering = NumberingCheck(settings.count_from)
        self.prompt = None if settings.prompt is None else Template(settings.prompt, "prompt", label_names)

    def __call__(self, row: Mapping[str, Any]) -> Question:
        fields = Fields(row)
        check_media(fields, self.warnings, refuse=False)
        blank = None if self.prompt else sentence_with_blank(fields)
        several_contexts = has_contexts(fields) and not self.prompt
        column = fields.first(*CONTEXTS_FIELDS) if several_contexts else self.settings.choices_column
        choices, letters, gold = choices_in(row, column)
        first_index = self.settings.count_from
        if first_index is None:  # WinoGrande's answer is the number in a column's name, as in `option1`.
            counts_from_1 = blank and fields.has("option1") and not fields.has("option0")
            first_index = 1 if counts_from_1 else 0
        filled_columns = (name for name in _ANSWER_FIELDS if _is_given(fields.get(name), choices))
        answer_column = self.settings.answer_column or next(filled_columns, "")
        if self.settings.answer_column and not fields.knows(answer_column):
            raise RowError(f"answer_column is {answer_column!r}, but the row has {shown(list(row))}. Name one of them.")
        answer = as_scalar(fields.get(answer_column))
        if _is_given(answer, choices):
            gold = [self._index_of(answer, answer_column, choices, letters, first_index)]
        if blank:
            start, _, continuation = blank.partition("_")
            return _with_contexts([start + choice for choice in choices], continuation, gold)
        if several_contexts:
            return _with_contexts(choices, as_text(fields.get("continuation"), "continuation"), gold)
        return Question(self.query(row), choices, gold)

    def query(self, row: Mapping[str, Any]) -> Any:
        if self.prompt:
            return self.prompt.render(row)
        fields = Fields(row)
        name = next(filter(fields.has, QUERY_FIELDS), None)
        if name is None:
            raise RowError(f"it has no query among {shown(list(row))}. Add one, or set prompt to a template.")
        query = fields.get(name)
        if is_chat(query):
            return query
        query = as_text(query, name)
        column = fields.first(*_PASSAGE_FIELDS)
        passage = fields.get(column) if column else None
        if not isinstance(passage, str) or passage.strip() in query:
            return query
        if name == "question":
            return f"{as_text(passage, str(column))}\n{query}"
        self.warnings.add(f"The column {column!r} is not shown to the model. To show it, use it in prompt.")
        return query

    def _index_of(self, answer: Any, name: str, choices: list[str], letters: list[str], first_index: int) -> int:
        """Finds the choice that an answer names, by its index, its letter or its text."""
        if isinstance(answer, bool) or not isinstance(answer, str | Real):
            raise RowError(f"{name} is {shown(answer)}. Give the correct choice's index, letter or text.")
        text = str(answer).strip()
        number = whole_number(text)
        letter = re.sub(r"^\(|[.)]$", "", text).upper()
        spellings = (text, text.removesuffix(".0"))
        readings: dict[str, int | None] = {"index": None, "letter": None}
        if number is not None and 0 <= number - first_index < len(choices):
            readings["index"] = number - first_index
        if letter in letters:
            readings["letter"] = letters.index(letter)
        readings["text"] = next((index for index, choice in enumerate(choices) if choice.strip() in spellings), None)

        if self.settings.answer_as != "auto":
            readings = {self.settings.answer_as: readings[self.settings.answer_as]}
        elif readings["letter"] is not None:
            is_own_label = letters[0] != "A" and isinstance(answer, str)  # such as ARC's labels 1 to 4
            if is_own_label or name == "answerkey":
                return readings["letter"]
        found = {way: index for way, index in readings.items() if index is not None}
        if (not found or "index" in found) and first_index == (self.settings.count_from or 0):
            self.numbering.observe(number, len(choices), name, self.warnings.place)
        if not found:
            raise RowError(
                f"{name} is {shown(answer)}, which names none of the {len(choices)} choices. "
                f"Give an index from {first_index}, a letter or the text."
            )
        if len(set(found.values())) > 1:
            ways = " but ".join(f"{shown(choices[index])} as {way}" for way, index in found.items())
            raise RowError(f"{name} {shown(answer)} is ambiguous: {ways}. Set answer_as to one of the two.")
        return next(iter(found.values()))


class ClassReader(QuestionReader):
    """Reads a row with a label as a question whose choices are all the labels."""

    def __init__(self, settings: EvalSetSettings, label_names: Mapping[str, Sequence[str]]) -> None:
        super().__init__(settings, label_names)
        self.column = settings.label_column or "label"
        self.labels = list(settings.labels or label_names.get(self.column, ()))
        template = settings.completion
        self.has_completion_template = template is not None
        self._completion = None if template is None else Template(template, "completion", {})

    def label_of(self, row: Mapping[str, Any]) -> str | None:
        value = as_scalar(Fields(row).get(self.column))
        names = self.label_names.get(self.column)
        if names:
            self.numbering.observe(whole_number(value), len(names), self.column, self.warnings.place)
        if not _is_given(value, names or self.labels or ["-1"]):
            return None
        return label_text(value, names, self.column)

    def __call__(self, row: Mapping[str, Any]) -> Question:
        label = self.label_of(row)
        if label is not None and label not in self.labels:
            raise RowError(f"{self.column} is {shown(label)}, which is not among {shown(self.labels)}. Fix labels.")
        choices = self.labels
        if self._completion:
            choices = [self._completion.render({**row, self.column: label}) for label in self.labels]
        gold = [] if label is None else [self.labels.index(label)]
        return Question(self.query(row), choices, gold)


def is_question_field(name: str) -> bool:
    """Tells whether a question may be read from a column of this name."""
    known = (*QUERY_FIELDS, *CHOICE_FIELDS, *CONTEXTS_FIELDS, *_ANSWER_FIELDS, *_PASSAGE_FIELDS, "continuation")
    return plain_name(name) in known or bool(_CHOICE_COLUMN.fullmatch(plain_name(name)))


def has_contexts(fields: Fields) -> bool:
    return fields.has(*CONTEXTS_FIELDS) and fields.has("continuation")


def sentence_with_blank(fields: Fields) -> str | None:
    """Returns WinoGrande's `sentence`, in which `_` stands for the choice."""
    sentence = fields.get("sentence")
    if isinstance(sentence, str) and sentence.count("_") == 1 and not fields.has(*QUERY_FIELDS):
        return sentence
    return None


def _with_contexts(contexts: list[str], continuation: str, gold: list[int]) -> Question:
    if not continuation.strip():
        raise RowError("nothing follows its contexts, so there is nothing to score. Give it a continuation.")
    return Question(contexts[0], [continuation.strip()] * len(contexts), gold, contexts)


def _is_given(value: Any, choices: Sequence[str]) -> bool:
    """Whether a row has an answer. Test sets hide their answers as -1, so that counts only if it is a choice."""
    text = "" if value is None else str(value).strip()
    return text in choices or text not in ("", "-1", "nan")


@lru_cache(maxsize=64)
def choice_columns(names: tuple[str, ...]) -> list[str]:
    """Finds columns that hold one choice each, such as `A`, `B`, `C` or `option1`, `option2`, in their order."""
    by_prefix: dict[str, dict[str, str]] = {}
    for name in names:
        if match := _CHOICE_COLUMN.fullmatch(plain_name(name)):
            by_prefix.setdefault(match["prefix"] or "", {})[match["suffix"]] = name
    for prefix, columns in by_prefix.items():
        # A name that is only a digit is not a choice.
        numberings = [ascii_lowercase, digits, digits[1:]] if prefix else [ascii_lowercase]
        for suffixes in numberings:
            consecutive = [columns[suffix] for suffix in takewhile(columns.__contains__, suffixes)]
            if len(consecutive) > 1:
                return consecutive
    return []


def choices_in(row: Mapping[str, Any], column: str | None) -> tuple[list[str], list[str], list[int]]:
    """Returns a row's choices, their letters, and the indices of those that it marks as correct."""
    fields = Fields(row)
    name = column or fields.first(*CHOICE_FIELDS) or "choices"
    if not fields.has(name) and not column:
        columns = choice_columns(tuple(row))
        if columns:
            cells = [row[key] for key in columns]
            while cells and is_blank(cells[-1]):  # A row may have fewer choices than the table has columns.
                cells.pop()
            fields.put(name, cells)
    if not fields.has(name):
        raise RowError(f"{name} is missing or null. Give a list of choices, or to classify, set labels.")
    value, letters, flags = _unwrapped_choices(unpacked(fields.get(name)))
    items = as_list(value, name, '["yes", "no"]')
    if items and all(isinstance(item, Mapping) for item in items):
        letters = [item["label"] for item in items] if all("label" in item for item in items) else None
        items = [item.get("text") for item in items]
    texts = [str(item) if isinstance(item, Real) else as_text(item, f"{name}[{i}]") for i, item in enumerate(items)]
    if not texts:
        raise RowError(f"{name} is empty. Give at least one choice.")
    for index, text in enumerate(texts):
        if not text.strip():
            raise RowError(f"{name}[{index}] is empty, so it would always win. Remove it, or give it text.")
    if len(letters or flags or texts) != len(texts):
        raise RowError(f"{name} has {len(texts)} texts but another number of labels. Give one for each.")
    letters = [str(letter).upper() for letter in letters or ascii_lowercase[: len(texts)]]
    return texts, letters, [index for index, flag in enumerate(flags or ()) if flag_in(flag)]


def _unwrapped_choices(value: Any) -> tuple[Any, Any, Any]:
    """Returns the choices in an object, their letters, and the flags that mark the correct ones. Those may be None."""
    if not isinstance(value, Mapping):
        return value, None, None
    if isinstance(value.get("text"), list):  # ARC
        return value["text"], value.get("label"), None
    if isinstance(value.get("choices"), list):  # TruthfulQA on the hub
        return value["choices"], None, value.get("labels")
    if all(isinstance(flag, int) and flag_in(flag) is not None for flag in value.values()):  # TruthfulQA as published
        return list(value), None, list(value.values())
    return list(value.values()), list(value), None

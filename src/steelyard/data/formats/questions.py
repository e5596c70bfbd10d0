"""Reads multiple-choice and classification rows, in the formats that people have them."""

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
    gold: list[int]  # the correct choices; empty where the row has no answer
    contexts: list[str] | None = None  # one for each choice, in place of the query; the choices are then all alike

    def by_context(self) -> "list[Question]":
        """Returns a question for each different query."""
        if self.contexts is None:
            return [self]
        return [Question(context, self.choices[:1], []) for context in self.contexts]

    def answered(self) -> tuple[Any, str]:
        """Returns the query and its correct choice."""
        return (self.contexts[self.gold[0]] if self.contexts else self.query), self.choices[self.gold[0]]


class QuestionReader:
    """Reads multiple-choice rows."""

    has_completion_template = False

    def __init__(self, settings: EvalSetSettings, label_names: Mapping[str, Sequence[str]]) -> None:
        self.settings, self.label_names, self.warnings = settings, label_names, RowWarnings()
        self.numbering = NumberingCheck(settings.count_from)
        self.prompt = None if settings.prompt is None else Template(settings.prompt, "prompt", label_names)

    def __call__(self, row: Mapping[str, Any]) -> Question:
        fields = Fields(row)
        check_media(fields, self.warnings, refuse=False)
        blank = None if self.prompt else sentence_with_blank(fields)
        several_contexts = has_contexts(fields) and not self.prompt
        column = fields.first(*CONTEXTS_FIELDS) if several_contexts else self.settings.choices_column
        choices, letters, gold = choices_in(row, column)
        first = self.settings.count_from
        if first is None:  # WinoGrande's answer is the number in the name of its column
            first = int(bool(blank) and fields.has("option1") and not fields.has("option0"))
        answer_columns = (name for name in _ANSWER_FIELDS if _is_given(fields.get(name), choices))
        given = self.settings.answer_column or next(answer_columns, "")
        if self.settings.answer_column and not fields.knows(given):
            raise RowError(f"answer_column is {given!r}, but the row has {shown(list(row))}. Name one of them.")
        if _is_given(answer := as_scalar(fields.get(given)), choices):
            gold = [self._index_of(answer, given, choices, letters, first)]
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
        if is_chat(query := fields.get(name)):
            return query
        query, column = as_text(query, name), fields.first(*_PASSAGE_FIELDS)
        passage = fields.get(column) if column else None
        if not isinstance(passage, str) or passage.strip() in query:
            return query
        if name == "question":
            return f"{as_text(passage, str(column))}\n{query}"
        self.warnings.add(f"The column {column!r} is not shown to the model. To show it, use it in prompt.")
        return query

    def _index_of(self, answer: Any, name: str, choices: list[str], letters: list[str], first: int) -> int:
        if isinstance(answer, bool) or not isinstance(answer, str | Real):
            raise RowError(f"{name} is {shown(answer)}. Give the correct choice's index, letter or text.")
        text = str(answer).strip()
        number = text.removesuffix(".0")
        index = whole_number(text)
        letter = re.sub(r"^\(|[.)]$", "", text).upper()
        readings = {
            "index": index - first if index is not None and 0 <= index - first < len(choices) else None,
            "letter": letters.index(letter) if letter in letters else None,
            "text": next((i for i, choice in enumerate(choices) if choice.strip() in (text, number)), None),
        }
        if self.settings.answer_as != "auto":
            readings = {self.settings.answer_as: readings[self.settings.answer_as]}
        elif readings["letter"] is not None and letters[0] != "A" and isinstance(answer, str):
            return readings["letter"]  # the row's own labels, such as ARC's 1 to 4
        elif readings["letter"] is not None and name == "answerkey":
            return readings["letter"]
        found = {way: index for way, index in readings.items() if index is not None}
        if (not found or "index" in found) and first == (self.settings.count_from or 0):
            self.numbering.observe(whole_number(text), len(choices), name, self.warnings.place)
        if not found:
            raise RowError(
                f"{name} is {shown(answer)}, which names none of the {len(choices)} choices. "
                f"Give an index from {first}, a letter or the text."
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
        return label_text(value, names, self.column) if _is_given(value, names or self.labels or ["-1"]) else None

    def __call__(self, row: Mapping[str, Any]) -> Question:
        label = self.label_of(row)
        if label is not None and label not in self.labels:
            raise RowError(f"{self.column} is {shown(label)}, which is not among {shown(self.labels)}. Fix labels.")
        choices = self.labels
        if self._completion:
            choices = [self._completion.render({**row, self.column: label}) for label in self.labels]
        return Question(self.query(row), choices, [] if label is None else [self.labels.index(label)])


def is_question_field(name: str) -> bool:
    """Tells the columns that a question may be read from."""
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
    """Whether a row has an answer. Test sets withhold theirs as -1, unless that is a choice."""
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
        for suffixes in [ascii_lowercase, *([digits, digits[1:]] if prefix else [])]:
            if len(run := [columns[suffix] for suffix in takewhile(columns.__contains__, suffixes)]) > 1:
                return run
    return []


def choices_in(row: Mapping[str, Any], column: str | None) -> tuple[list[str], list[str], list[int]]:
    """Returns a row's choices, their letters, and the indices of those that it marks as correct."""
    fields = Fields(row)
    name = column or fields.first(*CHOICE_FIELDS) or "choices"
    if not fields.has(name) and not column and (columns := choice_columns(tuple(row))):
        cells = [row[key] for key in columns]
        while cells and is_blank(cells[-1]):  # a row may have fewer choices than the table has columns
            cells.pop()
        fields.put(name, cells)
    if not fields.has(name):
        raise RowError(f"{name} is missing or null. Give a list of choices, or to classify, set labels.")
    value: Any = unpacked(fields.get(name))
    letters, flags = None, None
    if isinstance(value, Mapping):
        if isinstance(value.get("text"), list):  # ARC
            value, letters = value["text"], value.get("label")
        elif isinstance(value.get("choices"), list):  # TruthfulQA on the hub
            value, flags = value["choices"], value.get("labels")
        elif all(isinstance(flag, int) and flag_in(flag) is not None for flag in value.values()):  # as published
            value, flags = list(value), list(value.values())
        else:
            value, letters = list(value.values()), list(value)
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

"""Explains why a row has no format, and suggests settings only where they make the row read sensibly."""

import os
from collections.abc import Iterator, Mapping
from itertools import combinations
from numbers import Real
from typing import Any

from steelyard.data.formats.questions import CHOICE_FIELDS
from steelyard.data.rows.fields import is_identifier, is_message_list, near_miss, plain_name, shown, words_of
from steelyard.data.rows.values import is_blank, unpacked
from steelyard.settings.hints import spelled

_PROMPT_NAMES = ("prompt", "question", "query", "instruction", "input", "problem", "source", "document", "article")
_ANSWER_NAMES = (
    "answer", "response", "output", "reply", "target", "solution", "summary", "completion", "ground_truth", "label",
)  # fmt: skip
_BAD_ANSWER_WORDS = {"incorrect", "wrong", "worse", "worst", "bad", "rejected", "false", "negative", "loser", "losing"}
_PAIR_REMEDY = "are a good and a bad answer, rename them chosen and rejected."
_DEEPEST_PATH = 3
_MOST_COMPARED_COLUMNS = 100


def why_unknown(fields: Mapping[str, Any], known_fields: tuple[str, ...]) -> str:
    for name, value in fields.items():
        if meant := near_miss(name, known_fields):
            if value is None:
                return f"{name} is missing or null. Give it a value."
            if meant != plain_name(name):
                return f"it has no known format. Did you mean {meant!r} for {name!r}?"
    if {"role", "content"} <= fields.keys():
        return "it is one message, and a row is a whole chat. Put each chat's messages in a list of its own."
    return (
        f"its fields {shown(list(map(str, fields)))} make no known format, such as text, pieces, messages, prompt and "
        f"completion, or chosen and rejected. {template_hint(fields)}"
    )


def template_hint(fields: Mapping[str, Any]) -> str:
    """Suggests templates for a row. A column is suggested because of its name, or because the row has no other."""
    values = {path: value for path, value in _values_in(fields, "") if not is_identifier(path)}
    chats = [path for path, value in values.items() if is_message_list(value)]
    texts = [path for path, value in values.items() if _fits_a_template(value)]
    own_prompt = next((path for path in (*chats, *texts) if plain_name(path) == "prompt"), None)
    if chats and own_prompt not in chats:
        return f"{chats[0]} holds messages. Move them to a column messages, or to prompt beside a completion."
    if pair := _parallel_answers([path for path in texts if isinstance(values[path], str)]):
        return f"If {pair[0]} and {pair[1]} {_PAIR_REMEDY}"

    has_bad_answer = any(_BAD_ANSWER_WORDS.intersection(words_of(path)) for path in texts)
    texts = [path for path in texts if _BAD_ANSWER_WORDS.isdisjoint(words_of(path)) and path != own_prompt]
    answer = _named(texts, _ANSWER_NAMES)
    others = [path for path in texts if path != answer]
    if _has_choices({path: values[path] for path in others}):
        return "If it is a question with choices, evaluate it, or set objective to choices. Else rename its columns."
    # If the row has a sentence, a one-word column such as `source` is a tag and not the prompt.
    sentences = [path for path in others if _is_text(values[path]) and len(values[path].split()) > 1]
    prompt = own_prompt or _named(sentences or others, _PROMPT_NAMES)
    if not prompt and answer and len(sentences) == 1:
        prompt = sentences[0]
    unnamed = [path for path in others if path != prompt]
    num_missing = [prompt, answer].count(None)
    if len(unnamed) == num_missing and all(_is_text(values[path]) for path in unnamed):
        prompt = prompt or unnamed[0]
        answer = answer or unnamed[-1]

    if own_prompt and answer:
        space = "" if chats else " "
        hint = f"Name its answer: {spelled(completion=space + _in_braces(answer))}."
    elif prompt and answer:
        templates = spelled(prompt=_in_braces(prompt), completion=" " + _in_braces(answer))
        hint = f"Name the columns in templates: {templates}."
    elif own_prompt:
        hint = "Give the row an answer, in a column completion."
    elif len(texts) == len(values) == 1 and _is_text(values[texts[0]]):
        hint = f"Name its text: {spelled(completion=_in_braces(texts[0]))}."
    else:
        hint = "Rename its columns, or name them in braces in the templates prompt and completion."
    left_out = [path for path in sentences if path not in (prompt, answer)]
    if prompt and answer and left_out:
        hint = f"Add {shown(left_out)} to the prompt if the model needs that. {hint}"
    if has_bad_answer or (len(texts) == 3 and all(_is_text(values[path]) for path in texts)):
        hint += f" If two {_PAIR_REMEDY}"
    return hint


def _in_braces(path: str) -> str:
    return "{" + path + "}"


def _values_in(fields: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Yields each value that is not blank, with its path in a template. It looks inside objects too."""
    for name, given in fields.items():
        value = unpacked(given)
        if isinstance(value, Mapping) and prefix.count(".") + 1 < _DEEPEST_PATH:
            yield from _values_in(value, f"{prefix}{name}.")
        elif not is_blank(value):
            yield f"{prefix}{name}", value


def _named(paths: list[str], names: tuple[str, ...]) -> str | None:
    """Finds the column that has one of the names, or else the only one whose name ends in one."""
    for name in names:
        for path in paths:
            if plain_name(path) == name:
                return path
    for name in names:
        ending = [path for path in paths if "_".join(["", *words_of(path)]).endswith(f"_{name}")]
        if ending:
            return ending[0] if len(ending) == 1 else None
    return None


def _parallel_answers(paths: list[str]) -> tuple[str, str] | None:
    """Finds two answers whose names differ in a last letter or number, such as `response_a` and `response_b`."""
    for first, second in combinations(paths[:_MOST_COMPARED_COLUMNS], 2):
        stem = os.path.commonprefix([words_of(first), words_of(second)])
        endings = ["".join(words_of(path)[len(stem) :]) for path in (first, second)]
        if set(stem) & set(_ANSWER_NAMES) and all(len(ending) == 1 for ending in endings):
            return first, second
    return None


def _has_choices(values: Mapping[str, Any]) -> bool:
    if {"a", "b"} < set(map(plain_name, values)):  # There is a column for each choice.
        return True
    return any(isinstance(value, list) and plain_name(path) in CHOICE_FIELDS for path, value in values.items())


def _fits_a_template(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return len(items) > 0 and all(isinstance(item, str | Real) for item in items)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)

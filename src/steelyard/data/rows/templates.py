"""Templates such as `Question: {question}`. They only substitute values, and never run code."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from steelyard.data.rows.fields import RowError, plain_name, shown
from steelyard.data.rows.numbering import ClassNames, whole_number
from steelyard.data.rows.values import as_answer, as_scalar, unpacked
from steelyard.errors import SteelyardError, did_you_mean
from steelyard.logging import warn_once
from steelyard.settings.data import DataSettings

_PARTS = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_STEPS = re.compile(r"[^.\[\]]+")


class Template:
    """`{a}` is a column, `{a.b}` a field in it and `{a[0]}` an item. `{{` and `}}` are plain braces."""

    def __init__(self, text: str, setting: str, label_names: Mapping[str, Sequence[str]]) -> None:
        self._text = text
        self._setting = setting
        self._label_names = {plain_name(column): names for column, names in label_names.items()}
        self.paths = []
        self.columns: set[str] = set()
        for match in _PARTS.finditer(text):
            if match.group() in ("{{", "}}"):
                continue
            path = match.group(1) or ""
            steps = _STEPS.findall(path)
            if not steps:
                raise SteelyardError(
                    f"{setting}: the brace at character {match.start()} of {text!r} names no column. "
                    "Write {column}, or double a plain brace."
                )
            self.paths.append(path)
            self.columns |= {plain_name(path), plain_name(steps[0])}  # a column's own name may contain a dot

    def render(self, fields: Mapping[str, Any]) -> str:
        if not self.paths and self._text.strip() in fields:
            column = self._text.strip()
            with_braces = self._text.replace(column, "{" + column + "}")
            raise RowError(
                f"{self._setting} is the plain text {self._text!r}, the same in every row. "
                f"For the column of that name, put it in braces: {with_braces!r}."
            )

        def fill(match: re.Match[str]) -> str:
            path = match.group(1)
            if path is None:  # a doubled brace
                return match.group()[0]
            return self._as_text(self.value(fields, path), path)

        return _PARTS.sub(fill, self._text)

    def value(self, fields: Mapping[str, Any], path: str) -> Any:
        if path in fields:
            return fields[path]
        value: Any = fields
        for step in _STEPS.findall(path):
            value = unpacked(value)
            if isinstance(value, Mapping):
                key: Any = step
                if step not in value:
                    key = next((name for name in value if plain_name(name) == plain_name(step)), None)
                if key is None:
                    names = list(map(str, value))
                    problem = f"{self._setting} uses {{{path}}}, but there is no {step!r} among {shown(names)}."
                    hint = did_you_mean(step, names) or " Name a column, or double a plain brace."
                    raise RowError(problem + hint)
                value = value[key]
            elif isinstance(value, list | tuple) and re.fullmatch(r"-?\d+", step):
                if not -len(value) <= int(step) < len(value):
                    raise RowError(f"{self._setting} uses {{{path}}}, but the list has {len(value)} items.")
                value = value[int(step)]
            else:
                raise RowError(f"{self._setting} uses {{{path}}}, but {shown(value)} has no {step!r}.")
        return value

    def _as_text(self, value: Any, path: str) -> str:
        if names := self._label_names.get(plain_name(path)):
            return _label_name(value, names, path)
        if isinstance(value, list | tuple) and not any(isinstance(item, list | tuple) for item in value):
            return " ".join(self._as_text(item, path).strip() for item in value)
        if isinstance(value, Mapping | list | tuple):
            raise RowError(f"{path} is {shown(value)}. Name a part of it, as in {{{path}.key}} or {{{path}[0]}}.")
        return label_text(value, None, path)


def templates_of(settings: DataSettings, label_names: Mapping[str, Sequence[str]]) -> dict[str, Template]:
    """Compiles the prompt's and the completion's templates. A label column stands in for a completion."""
    completion = settings.completion
    if completion is None and settings.label_column is not None:
        space = "" if settings.chat else " "
        completion = f"{space}{{{settings.label_column}}}"
    texts = {"prompt": settings.prompt, "completion": completion}
    templates = {name: Template(text, name, label_names) for name, text in texts.items() if text is not None}
    if len(templates) == len(texts) and not any(template.paths for template in templates.values()):
        warn_once("Neither prompt nor completion names a column, so all rows are alike. Write a column as {column}.")
    return templates


def template_columns(settings: DataSettings) -> set[str]:
    columns: set[str] = set()
    for template in templates_of(settings, {}).values():
        columns |= template.columns
    return columns


def label_names_of(stored: Mapping[str, list[str]], settings: DataSettings) -> dict[str, list[str]]:
    """Merges the data's label names with the setting's. A bare list is for the label column."""
    given = dict(settings.label_names)
    if settings.label_column and list(given) == ["label"]:
        given = {settings.label_column: given["label"]}
    first = settings.count_from or 0
    return {**stored, **{column: ClassNames(names, first) for column, names in given.items()}}


def label_text(value: Any, names: Sequence[str] | None, path: str) -> str:
    """Returns a single value as a template writes it."""
    return _label_name(value, names, path) if names else as_answer(value, path)


def _label_name(value: Any, names: Sequence[str], path: str) -> str:
    value = as_scalar(value)
    number = whole_number(int(value) if isinstance(value, bool) else value)
    if isinstance(value, str) and value in names and number is None:
        return value
    if value is None or str(value).strip().removesuffix(".0") in ("-1", ""):
        raise RowError(f"{path} is {shown(value)}, which means that the row has no label. Use a labelled split.")
    first = names.first if isinstance(names, ClassNames) else 0
    if number is None or not 0 <= number - first < len(names):
        last = first + len(names) - 1
        raise RowError(f"{path} is {shown(value)}. Give a number from {first} to {last}, or fix label_names.")
    return names[number - first]

"""The types of settings, and `parse`, which validates them."""

import codecs
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import PurePath
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from steelyard.errors import SteelyardError
from steelyard.settings.hints import current_syntax, hints_in, not_a_setting

_LONGEST_QUOTE = 200


def _not_a_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def split_commas(value: Any) -> Any:
    """Splits at commas. An empty string is an empty list, so that a flag can turn off what a file has set."""
    if not isinstance(value, str):
        return value
    if not value:
        return []
    return [part.strip() for part in value.split(",")]


def _as_names(value: Any) -> Any:
    """Turns labels back into text, since YAML parses `[0, 1]` and `[true, false]` as numbers and booleans."""
    items = split_commas(value)
    if not isinstance(items, list | tuple):
        return items
    return [str(item).lower() if isinstance(item, int | float) else item for item in items]


def _path_as_text(value: Any) -> Any:
    return value.__fspath__() if hasattr(value, "__fspath__") else value


def _names_by_column(value: Any) -> Any:
    return value if isinstance(value, Mapping) else {"label": value}


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("Input should be a text encoding, such as utf-8 or cp1252") from None
    return codecs.lookup(name).name


def _valid_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"Input should be a regular expression ({error})") from None
    return pattern


def named(value: Any) -> Any:
    """Parses `NAME=VALUE` strings into a mapping. A path without a name is named after its file."""
    items = [value] if isinstance(value, str | PurePath) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str | PurePath) for item in items):
        return value
    mapping = {}
    for item in map(str, items):
        match = re.fullmatch(r"([\w.-]+)=(.+)", item)
        if match:
            name, given = match.groups()
        else:
            name = PurePath(item).name.partition(".")[0]
            given = item
        if name in mapping:
            raise ValueError(f"Two entries are named {name!r}. Give each its own name, as in NAME={given}")
        mapping[name] = given
    return mapping


Integer = Annotated[int, BeforeValidator(_not_a_bool)]
Count = Annotated[Integer, Field(ge=1, le=sys.maxsize)]
Whole = Annotated[Integer, Field(ge=0, le=sys.maxsize)]
Number = Annotated[float, BeforeValidator(_not_a_bool)]
Names = Annotated[list[str], BeforeValidator(_as_names), Field(min_length=1)]
PathText = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
LabelNames = Annotated[dict[str, Names], BeforeValidator(_names_by_column)]
Pattern = Annotated[str, AfterValidator(_valid_pattern)]
TextEncoding = Annotated[str, AfterValidator(_known_encoding)]


@dataclass(frozen=True)
class OneOf:
    """In `Annotated[str, OneOf(names)]`, acts as a `Literal` of names that are known only at run time."""

    names: Callable[[], Sequence[str]]

    def _check(self, value: Any) -> Any:
        if value not in self.names():
            *others, last = map(repr, self.names())
            raise ValueError(f"Input should be {', '.join(others)} or {last}")
        return value

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return BeforeValidator(self._check).__get_pydantic_core_schema__(source, handler)

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return handler(schema) | {"enum": list(self.names())}


def choices_of(field: FieldInfo) -> Sequence[str]:
    """Lists the values that a setting accepts, if it is a `Literal` or a `OneOf`."""
    if get_origin(field.annotation) is Literal:
        return get_args(field.annotation)
    for rule in field.metadata:
        if isinstance(rule, OneOf):
            return rule.names()
    return ()


class Settings(BaseModel):
    """The base of all settings. A docstring under a field is its help text."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )


AnySettings = TypeVar("AnySettings", bound=Settings)


def parse(kind: type[AnySettings], values: Mapping[str, Any], places: Mapping[str, str] | None = None) -> AnySettings:
    """Validates settings, or raises one error that lists every problem.

    `places` maps a setting's name to where it was set, such as a line of a YAML file.
    """
    try:
        return kind.model_validate(dict(values))
    except ValidationError as error:
        lines = []
        for problem in error.errors():
            place = None
            if places and problem["loc"]:
                place = places.get(str(problem["loc"][0]))
            # The command has already rejected unknown flags, so an unknown name here comes from its YAML file.
            with hints_in("yaml") if current_syntax() == "flags" else nullcontext():
                line = _explain(kind, problem)
            lines.append(f"{place}: {line}" if place else line)
        raise SteelyardError("\n".join(lines)) from None


def part_of(settings: Settings, kind: type[AnySettings]) -> AnySettings:
    """Extracts the settings of one base class."""
    given = settings.model_fields_set & kind.model_fields.keys()
    return kind.model_construct(given, **{name: getattr(settings, name) for name in kind.model_fields})


def _explain(kind: type[Settings], problem: Any) -> str:
    name = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        is_top_level = len(problem["loc"]) == 1
        if is_top_level:
            return not_a_setting(name, kind.model_fields)
        return f"{name!r} is not a setting."
    message = problem["msg"].removeprefix("Value error, ")
    if not name:
        return f"{message}."
    if problem["type"] == "missing":
        return f"{name} is missing. Set it as a flag or in the file of settings."
    given = repr(problem["input"])
    if len(given) > _LONGEST_QUOTE:
        given = given[:_LONGEST_QUOTE] + "..."
    ending = "" if message.endswith("?") else "."
    return f"{name} is {given}. {message.replace('Input should', 'It should')}{ending}"

"""Converts a row's values to the types that their fields need."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

from steelyard.data.rows.fields import MAX_ROW_CHARACTERS, TOO_LONG, RowError, shown
from steelyard.data.rows.python_repr import parse_repr
from steelyard.example import MAX_WEIGHT

_FLAGS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True)
_FLAGS |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False)


def is_blank(value: Any) -> bool:
    """Whether a value is null, or a table's empty cell."""
    return value is None or (isinstance(value, str) and not value.strip())


def as_scalar(value: Any) -> Any:
    """Unwraps a tensor, a NumPy scalar or a list of one. Any other value is returned as it is."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    while isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    return value


def as_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        found = "missing or null" if value is None else shown(value)
        raise RowError(f"{name} is {found}. Give a string.")
    if len(value) > MAX_ROW_CHARACTERS:
        raise RowError(f"{name} has {TOO_LONG}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise RowError(
            f"{name} holds half of a surrogate pair at character {error.start}. Remove or complete it."
        ) from None
    return value


def as_answer(value: Any, name: str) -> str:
    """Reads text that may also be given as a number or a flag, as in `"completion": 4`."""
    if isinstance(value, str):
        return as_text(value, name)
    scalar = as_scalar(value)
    if isinstance(scalar, bool):
        return str(scalar).lower()
    if isinstance(scalar, Real) and scalar == scalar:  # NaN is pandas' missing value
        return str(scalar)
    return as_text(scalar if isinstance(scalar, str) else value, name)


def as_weight(value: Any, name: str, default: float = 1.0) -> float:
    """Reads a finite number, which a table may hold as text. A missing value gives `default`."""
    value = as_scalar(value)
    number = value.strip().replace("\N{MINUS SIGN}", "-") if isinstance(value, str) else value
    if number is None or (isinstance(number, str) and not number):
        return default
    if isinstance(number, str) and "," in number:
        if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", number):
            raise RowError(f"{name} is {shown(value)}, whose comma may mark decimals or thousands. Use a point.")
        number = number.replace(",", ".")
    try:
        weight = float(number) if isinstance(number, Real | str) else math.nan
    except (ValueError, OverflowError):
        weight = math.nan
    if not math.isfinite(weight):
        raise RowError(f"{name} is {shown(value)}. Give a finite number, such as 0, 1, 2.5 or -1.")
    if abs(weight) > MAX_WEIGHT:
        raise RowError(f"{name} is {shown(value)}, and the limit is {MAX_WEIGHT:g}. Only the weights' ratios matter.")
    return weight


def flag_in(value: Any) -> bool | None:
    """Returns the flag that a value such as `TRUE`, `no` or `1` stands for. Returns None for any other value."""
    value = as_scalar(value)
    return _FLAGS.get(str(value).strip().lower()) if isinstance(value, str | Real) else None


def is_true_or_false(value: Any) -> bool:
    """Whether a value is the word true or false. Other flags, such as `0` and `no`, could be a count or a class."""
    return str(as_scalar(value)).strip().lower() in ("true", "false")


def as_flag(value: Any, name: str) -> bool:
    """Reads true or false. A missing value is false."""
    if is_blank(value):
        return False
    flag = flag_in(value)
    if flag is None:
        raise RowError(f"{name} is {shown(value)}. Give true or false.")
    return flag


def as_list(value: Any, name: str, example: str) -> list[Any]:
    """Reads a list, an array, or a list that a table's cell holds as text."""
    items = unpacked(value)
    if hasattr(items, "tolist"):
        items = items.tolist()
    if not isinstance(items, list | tuple):
        raise RowError(f"{name} is {shown(value)}. Give a list such as {example}.")
    return list(items)


def unpacked(value: Any) -> Any:
    """Parses a list or an object in a string, as JSON or pandas writes it. Any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, parse_repr):
            with suppress(ValueError, RecursionError):
                return parse(value)
    return value


def holds_objects(value: Any) -> bool:
    items = unpacked(value)
    return isinstance(items, list | tuple) and bool(items) and all(isinstance(item, Mapping) for item in items)

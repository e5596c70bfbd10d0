"""The values in a row, each read as what its field needs."""

import json
import math
import re
from numbers import Real
from typing import Any

from steelyard.data.rows import (
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    RowError,
    shown,
)

_FLAGS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True)
_FLAGS |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False)


def as_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise RowError(f"{name} is {'missing or null' if value is None else shown(value)}. Give a string.")
    if len(value) > MAX_ROW_CHARACTERS:
        raise RowError(f"{name} has {TOO_LONG}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise RowError(
            f"{name} holds half of a surrogate pair at character {error.start}. Remove or complete it."
        ) from None
    return value


def as_weight(value: Any, name: str, default: float = 1.0) -> float:
    """A finite number, also where a table holds it as text. A missing value gives `default`."""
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
    return weight


def flag_in(value: Any) -> bool | None:
    """What `TRUE`, `no`, `1` and the like say; None for anything else."""
    return _FLAGS.get(str(value).strip().lower()) if isinstance(value, str | Real) else None


def as_flag(value: Any, name: str) -> bool:
    """A missing value is false."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return False
    if (flag := flag_in(value)) is None:
        raise RowError(f"{name} is {shown(value)}. Give true or false.")
    return flag


def as_list(value: Any, name: str, example: str) -> list[Any]:
    """A list, also where it is an array, or where a table's cell holds it as JSON."""
    items = unpacked(value)
    items = items.tolist() if hasattr(items, "tolist") else items
    if not isinstance(items, list | tuple):
        raise RowError(f"{name} is {shown(value)}. Give a list such as {example}.")
    return list(items)


def unpacked(value: Any) -> Any:
    """The list or object in a string of JSON; any other value as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value

"""Rows as they are read, and the values in them."""

import math
import reprlib
from dataclasses import dataclass
from numbers import Real
from typing import Any

from steelyard.errors import SteelyardError, counted

_SHOWN_BAD_ROWS = 10


class RowError(SteelyardError):
    """A fault in one row. It names the field and the remedy; whoever catches it adds the place."""


@dataclass(slots=True)
class Row:
    fields: dict[str, Any]
    place: str  # such as "train.jsonl, line 7"


@dataclass(slots=True)
class BadRow:
    problem: str
    place: str


class BadRows:
    """Collects faults, so that a user learns of them all at once."""

    def __init__(self) -> None:
        self.count = 0
        self._shown: list[str] = []

    def add(self, place: str, problem: object) -> None:
        self.count += 1
        if self.count <= _SHOWN_BAD_ROWS:
            self._shown.append(f"{place}: {problem}")

    def listing(self) -> str:
        rest = self.count - len(self._shown)
        return "\n".join(f"  {line}" for line in self._shown + [f"... and {rest:,} more."] * bool(rest))

    def error(self, total: int) -> SteelyardError:
        remedy = "Mend them, or leave them out with skip_bad_rows." if self.count < total else ""
        heading = f"{self.count:,} of {counted(total, 'row')} cannot be used:"
        return SteelyardError(f"{heading}\n{self.listing()}\n{remedy}".rstrip())


def shown(value: Any) -> str:
    """A value as a message quotes it: short, and with control characters escaped."""
    return "null" if value is None else reprlib.repr(value)


def as_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise RowError(f"{name} is {'missing or null' if value is None else shown(value)}. Give a string.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise RowError(
            f"{name} holds half of a surrogate pair at character {error.start}. Remove or complete it."
        ) from None
    return value


def as_weight(value: Any, name: str, default: float = 1.0) -> float:
    """A finite number, also where a table holds it as text. A missing value gives `default`."""
    if value is None or value == "":
        return default
    try:
        weight = float(value) if isinstance(value, Real | str) else math.nan
    except (ValueError, OverflowError):
        weight = math.nan
    if not math.isfinite(weight):
        raise RowError(f"{name} is {shown(value)}. Give a finite number, such as 0, 1, 2.5 or -1.")
    return weight

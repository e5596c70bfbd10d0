"""Rows as they are read, and their errors and warnings."""

import re
import reprlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from steelyard.errors import SteelyardError, counted
from steelyard.logging import warn

# These limits are far above any real row, and low enough that a wrong file is refused at once.
MAX_ROW_CHARACTERS = 16 * 2**20
MAX_NESTING = 64
TOO_LONG = f"over {MAX_ROW_CHARACTERS:,} characters, the limit for a row. Split it."
_SHOWN_PROBLEMS = 10
_SHOWN_PLACES = 8
_IDENTIFIERS = {"id", "index", "idx", "turn", "timestamp", "time", "created", "at"}  # as a name's last word


class RowError(SteelyardError):
    """An error in one row. It names the field and the remedy. The code that catches it adds the row's place."""


class NoUsableRows(SteelyardError):
    """Every row has been left out, as the settings allow. A stream may still have others."""


@dataclass(slots=True)
class Row:
    fields: dict[str, Any]
    place: str  # such as "train.jsonl, line 7"


@dataclass(slots=True)
class BadRow:
    problem: str
    place: str


class BadRows:
    """Collects bad rows, so that a user learns of them all at once."""

    def __init__(self) -> None:
        self.count = 0
        self._places: dict[str, list[str]] = {}  # the first few, for each of the first few problems
        self._counts: Counter[str] = Counter()

    def add(self, place: str, problem: object) -> None:
        self.count += 1
        text = str(problem)
        if text in self._places or len(self._places) < _SHOWN_PROBLEMS:
            self._counts[text] += 1
            if self._counts[text] <= _SHOWN_PLACES:
                self._places.setdefault(text, []).append(place)

    def listing(self) -> str:
        lines = []
        for problem, (first, *others) in self._places.items():
            lines.append(f"  {first}: {problem}")
            if others:
                prefix = first.rpartition(", ")[0] + ", "  # the file's name, which need not be repeated
                listed = "; ".join(place.removeprefix(prefix) for place in others)
                num_unlisted = self._counts[problem] - len(others) - 1
                if num_unlisted:
                    listed += f"; and {num_unlisted:,} more"
                lines.append(f"    Likewise {listed}.")
        rest = self.count - self._counts.total()
        if rest:
            lines.append(f"  ... and {rest:,} more.")
        return "\n".join(lines)

    def finish(self, total: int, *, skip: bool) -> None:
        """Raises an error if any row is bad. With `skip`, it only warns, unless every row is bad."""
        if self.count == total and skip:
            raise NoUsableRows(str(self.error(total)))
        if self.count == total or (self.count and not skip):
            raise self.error(total)
        if self.count:
            warn(f"Skipped {counted(self.count, 'bad row')}:\n{self.listing()}")

    def error(self, total: int) -> SteelyardError:
        remedy = "Fix them, or leave them out with skip_bad_rows." if self.count < total else ""
        heading = f"{self.count:,} of {counted(total, 'row')} cannot be used:"
        return SteelyardError(f"{heading}\n{self.listing()}\n{remedy}".rstrip())


class RowWarnings:
    """Counts the warnings about single rows, so that each is shown only once."""

    def __init__(self) -> None:
        self.place = ""  # of the current row
        self.inner_marks: dict[str, Any] = {}  # unused fields of its messages and pieces that say that they are bad
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        self._last: dict[str, str] = {}

    def add(self, message: str) -> None:
        self._first.setdefault(message, self.place)
        if self._last.get(message) != self.place:  # a row counts once
            self._counts[message] += 1
        self._last[message] = self.place

    def emit(self) -> None:
        for message, count in self._counts.items():
            warn(f"{message} ({counted(count, 'row')}; the first: {self._first[message]})")


def fields_of(row: Row | BadRow) -> dict[str, Any]:
    """Returns a row's fields. For a bad row, it raises that row's problem."""
    if isinstance(row, BadRow):
        raise RowError(row.problem)
    return row.fields


def is_message_list(item: Any) -> bool:
    if not isinstance(item, list | tuple) or not item or not all(isinstance(each, Mapping) for each in item):
        return False
    return any("role" in each or "from" in each for each in item)


def row_of(item: Any, place: str) -> Row | BadRow:
    if isinstance(item, Mapping):
        return Row(dict(item), place)
    if is_message_list(item):
        return Row({"messages": list(item)}, place)
    return BadRow(f'the row is {shown(item)}. Give an object such as {{"text": "..."}}.', place)


@lru_cache(maxsize=4096)
def plain_name(name: object) -> str:
    """Normalises a column's name, so that case and the kind of separator do not count."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


@lru_cache(maxsize=4096)
def near_miss(name: object, known: tuple[str, ...]) -> str | None:
    """Returns the known name that `name` seems to be a misspelling of, if there is one."""
    matches = get_close_matches(plain_name(name), known, n=1, cutoff=0.8)
    return matches[0] if matches else None


@lru_cache(maxsize=4096)
def words_of(name: object) -> list[str]:
    """Splits a name into lower-case words and numbers. `lossMask` and `Loss mask` both give `loss` and `mask`."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", str(name))]


def is_identifier(name: str) -> bool:
    words = [word for word in words_of(name) if not word.isdigit()]
    return bool(words) and words[-1] in _IDENTIFIERS


def shown(value: Any) -> str:
    """Quotes a value for a message: short, and with control characters escaped."""
    return "null" if value is None else reprlib.repr(value)


class Fields:
    """The fields of a row, message or piece, by normalised name. `take` removes one, so `rest` has the unused ones."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.rest = dict(fields)
        self._keys = _keys_by_name(tuple(fields))

    def key(self, name: str) -> str:
        """Returns the field's name as the user spelt it."""
        return self._keys.get(name, name)

    def get(self, name: str) -> Any:
        return self.rest.get(self._keys.get(name, name))

    def take(self, name: str) -> Any:
        return self.rest.pop(self._keys.get(name, name), None)

    def drop(self, *names: str) -> None:
        for name in names:
            self.take(name)

    def put(self, name: str, value: Any) -> None:
        self._keys = self._keys | {name: self.key(name)}
        self.rest[self._keys[name]] = value

    def alias(self, name: str, other: str) -> None:
        """Makes `name` find the field `other`."""
        self._keys = self._keys | {name: self.key(other)}

    def knows(self, name: str) -> bool:
        """Whether the field was there, even if it is null or has been taken."""
        return name in self._keys

    def has(self, *names: str) -> bool:
        """Whether any of them is there and not null."""
        return not self._keys.keys().isdisjoint(names) and self.first(*names) is not None

    def first(self, *names: str) -> str | None:
        for name in names:
            if name in self._keys and self.rest.get(self._keys[name]) is not None:
                return name
        return None


@lru_cache(maxsize=256)
def _keys_by_name(keys: tuple[str, ...]) -> dict[str, str]:
    return {plain_name(key): key for key in keys} | {key: key for key in keys}

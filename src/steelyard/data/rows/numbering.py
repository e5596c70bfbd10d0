"""Answers and labels that are given as numbers, which may count from 0 or from 1."""

from collections.abc import Iterable
from typing import Any

from steelyard.data.rows.values import as_scalar
from steelyard.errors import SteelyardError
from steelyard.logging import refuse_unless_resuming, warn

_ENOUGH_TO_SUSPECT = 50  # this many answers without a 0 suggest that they count from 1
_TOO_MANY_DIGITS = 20


class ClassNames(list[str]):
    """The names of a column's classes. The first class has the number `first`."""

    def __init__(self, names: Iterable[str], first: int) -> None:
        super().__init__(names)
        self.first = first


def whole_number(value: Any) -> int | None:
    """Returns the number in `3`, `3.0` or `"3"`, if it is not negative."""
    text = str(as_scalar(value)).strip().removesuffix(".0")
    return int(text) if text.isdecimal() and len(text) < _TOO_MANY_DIGITS else None


class NumberingCheck:
    """Detects a set that counts from 1.

    Only its rows with the highest number would raise an error. If those were skipped, all the others would be misread.
    """

    def __init__(self, count_from: int | None) -> None:
        self._is_set = count_from is not None
        self._seen = 0
        self._saw_zero = False
        self._past_the_end: str | None = None

    def observe(self, number: int | None, count: int, column: str, place: str) -> None:
        """Notes that `column` gave `number` for one of `count` choices or classes."""
        if number is None:
            return
        self._seen += 1
        self._saw_zero |= number == 0
        if number == count and self._past_the_end is None:
            self._past_the_end = f"{place}: {column} is {number} where there are {count} to choose from"

    def finish(self) -> None:
        if self._is_set or self._saw_zero:
            return
        remedy = "Set count_from to 1, or to 0 if they do count from 0."
        if self._past_the_end and self._seen > 1:
            problem = f"{self._past_the_end}, and none is 0, so the answers seem to count from 1."
            refuse_unless_resuming(SteelyardError(f"{problem} {remedy}"))
        elif self._seen >= _ENOUGH_TO_SUSPECT:
            warn(f"None of {self._seen:,} numbered answers is 0, so they may count from 1. {remedy}")

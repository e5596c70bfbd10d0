"""Grades a sampled answer: by the user's function, by the patterns to avoid, and by whether it loops."""

import copy
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np

from steelyard.data.chat.output.parsing import Reply
from steelyard.errors import SteelyardError, first_line
from steelyard.evals.sampling.loops import loop_span
from steelyard.settings.evaluation import SampleSettings
from steelyard.settings.functions import load_function, name_of

_QUOTED_CHARACTERS = 300


class GradingFailed(SteelyardError):
    """The user's function raised, or returned no number.

    Attributes:
        rows: The samples that had been drawn, without their grades.
        place: The file in which they have been kept, if there is one.
    """

    rows: Sequence[dict[str, Any]] = ()
    place: object = None

    def __str__(self) -> str:
        if not self.rows:
            return super().__str__()
        place = self.place or "the error's attribute rows"
        return f"{super().__str__()} The samples are kept in {place}."


@dataclass(frozen=True)
class Grade:
    reward: float  # from the user's function; without a function, 1 for a clean answer and otherwise 0
    matches: list[bool]  # for each pattern to avoid
    has_loop: bool
    spans: list[tuple[int, int]]  # the characters of the reply's content that are to be avoided
    is_empty: bool

    @property
    def is_clean(self) -> bool:
        return not (any(self.matches) or self.has_loop or self.is_empty)

    @property
    def passes(self) -> bool:
        return self.is_clean and self.reward > 0


class Grader:
    def __init__(self, settings: SampleSettings) -> None:
        self.function = None if settings.reward is None else load_function(settings.reward, "reward", "row", "text")
        self._patterns = [re.compile(pattern) for pattern in settings.avoid]
        self._finds_loops = settings.avoid_repeats

    def __call__(self, row: Mapping[str, Any], place: str, reply: Reply) -> Grade:
        found = [_spans_of(pattern, reply.content) for pattern in self._patterns]
        spans = list(chain.from_iterable(found))
        has_loop = False
        if self._finds_loops:
            loop = loop_span(reply.content)
            if loop:
                spans.append(loop)
            has_loop = loop is not None or loop_span(reply.reasoning) is not None
        # A reply with only reasoning counts as empty. Otherwise it would pass by never reaching the graded text.
        is_empty = not (reply.content.strip() or reply.tool_calls)
        reward = 0.0 if spans or has_loop or is_empty else 1.0
        if self.function is not None:
            reward = self._reward(row, place, reply.content)
        return Grade(reward, [bool(of_pattern) for of_pattern in found], has_loop, _merged(spans), is_empty)

    def _reward(self, row: Mapping[str, Any], place: str, text: str) -> float:
        assert self.function is not None
        shown = text if len(text) <= _QUOTED_CHARACTERS else text[:_QUOTED_CHARACTERS] + "..."
        about = f"on {place} with the text {shown!r}"
        try:
            value = self.function(copy.deepcopy(dict(row)), text)
        except Exception as error:  # the user's code may raise anything
            problem = f"raised {type(error).__name__} ({first_line(error)})"
            raise GradingFailed(f"reward: {name_of(self.function)} {problem} {about}. Fix the function.") from error
        number = value.item() if getattr(value, "shape", None) == () else value
        if not isinstance(number, Real) or not math.isfinite(number):
            raise GradingFailed(
                f"reward: {name_of(self.function)} returned {repr(value)[:100]} {about}. Return a finite number, "
                "True or False; for a match of a regular expression, use bool(match)."
            )
        return float(number)


def good_samples(grades: Sequence[Grade]) -> list[bool]:
    """Chooses which answers to one prompt are learnt: the clean ones whose reward is at least the clean ones' mean.

    If all clean answers have the same reward, they are good if it is above 0 or above that of some other answer.
    """
    rewards = np.array([grade.reward for grade in grades])
    is_clean = np.array([grade.is_clean for grade in grades])
    if not is_clean.any():
        return [False] * len(grades)
    clean_rewards = rewards[is_clean]
    if clean_rewards.min() < clean_rewards.max():
        return (is_clean & (rewards >= clean_rewards.mean())).tolist()
    reward = clean_rewards[0]
    if reward > 0 or reward > rewards.min():
        return is_clean.tolist()
    return [False] * len(grades)


def _merged(spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Sorts spans, and joins those that overlap."""
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if merged and start < merged[-1][1]:
            last_start, last_stop = merged[-1]
            merged[-1] = (last_start, max(last_stop, stop))
        else:
            merged.append((start, stop))
    return merged


def _spans_of(pattern: re.Pattern[str], text: str) -> list[tuple[int, int]]:
    """Finds a pattern's matches. An answer to a plain prompt often begins with a space, so `^` matches after it too."""
    spans = [match.span() for match in pattern.finditer(text) if match[0]]
    indent = len(text) - len(text.lstrip())
    match = pattern.match(text[indent:]) if indent else None
    if match and match[0]:
        spans.append((indent, indent + match.end()))
    return spans

"""Separates a rendered tool call's name and arguments from the template's syntax around them.

The call is rendered again, with placeholders for its name and for each key and value. The text between the
placeholders is the syntax. The real rendering is then split at that syntax.
"""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from steelyard.data.chat.messages import Message, call_of, message_of
from steelyard.data.chat.rendering import Renderer
from steelyard.data.chat.sentinels import Dialect, plain
from steelyard.data.rows.fields import RowError

# The placeholder for a value that is not a string is a number, so that the template does not quote it either.
_FIRST_NUMBER = 7_391_000_000
_PLACEHOLDER = re.compile(r"qzjx\d{6}x(\d+)x|7391(\d{6})")
_CACHED_SYNTAXES = 1024


class CallFinder:
    def __init__(self, render: Renderer) -> None:
        self._render = render
        self._syntax = lru_cache(_CACHED_SYNTAXES)(self._rendered_syntax)

    def spans(self, call: Mapping[str, Any], dialect: Dialect, text: str) -> list[tuple[int, int]] | None:
        """Finds the name and each key and value in `text`, which begins with the name. Returns None if it cannot."""
        leaves = [call["function"]["name"]]
        placeholders = _with_placeholders(call["function"]["arguments"], leaves)
        steps = self._syntax(json.dumps(placeholders), dialect)
        spans = []
        position = 0
        for number, (leaf, syntax) in enumerate(steps):
            if number == len(steps) - 1:
                # How the turn ends depends on what follows it, so only one character after the last value is matched.
                syntax = syntax[:1]
            stop = _end_of_value(text, position, leaves[leaf], syntax)
            if stop < 0:
                return None
            spans.append((position, stop))
            position = stop + len(syntax)
        return spans or None

    def _rendered_syntax(self, placeholders: str, dialect: Dialect) -> list[tuple[int, str]]:
        """Lists the placeholders as the template writes them: each one's number, and the syntax after it."""
        reply = Message("assistant", [], 1.0, [call_of(_text_placeholder(0), json.loads(placeholders))])
        try:
            text = self._render(plain([message_of("user", "a"), reply], dialect), None)
        except RowError:
            return []
        found = list(_PLACEHOLDER.finditer(text))
        stops = [*(match.start() for match in found[1:]), len(text)]
        steps = []
        for match, stop in zip(found, stops, strict=False):
            steps.append((int(match[1] or match[2]), text[match.end() : stop]))
        return steps


def _end_of_value(text: str, start: int, value: Any, syntax: str) -> int:
    """Finds the end of the value that begins at `start` and is followed by `syntax`. Returns -1 if there is none."""
    # The value may contain the syntax, so its known forms are tried first.
    for form in _forms(value):
        if text.startswith(form + syntax, start):
            return start + len(form)
    return text.find(syntax, start)


def _with_placeholders(value: Any, leaves: list[Any]) -> Any:
    """Replaces each key and scalar by a numbered placeholder, and appends the original to `leaves`."""
    if isinstance(value, Mapping):
        ranks = {key: rank for rank, key in enumerate(sorted(value, key=lambda key: str(key).lower()))}
        placeholders = {}
        for key, item in value.items():
            leaves.append(str(key))
            placeholder = _text_placeholder(len(leaves) - 1, ranks[key])
            placeholders[placeholder] = _with_placeholders(item, leaves)
        return placeholders
    if isinstance(value, list | tuple):
        return [_with_placeholders(item, leaves) for item in value]
    leaves.append(value)
    number = len(leaves) - 1
    return _text_placeholder(number) if isinstance(value, str) else _FIRST_NUMBER + number


def _text_placeholder(number: int, rank: int = 0) -> str:
    """`rank` makes keys sort as the real ones do, since some templates sort them."""
    return f"qzjx{rank:06}x{number}x"


def _forms(value: Any) -> list[str]:
    """Lists the ways in which templates write a scalar, the longest first."""
    forms = [json.dumps(value, ensure_ascii=False, default=str), json.dumps(value, default=str), repr(value)]
    if isinstance(value, str):
        forms = [value, *(form[1:-1] for form in forms)]
    return sorted(forms, key=len, reverse=True)

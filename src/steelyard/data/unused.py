"""Accounts for the keys and columns that nothing has used: what looks meant to have an effect is named."""

import re
from collections.abc import Mapping
from functools import lru_cache
from numbers import Real
from typing import Any

from steelyard.corrections import refuse_in_new_runs
from steelyard.data.rows import Fields, RowError, RowWarnings, near_miss, plain_name
from steelyard.data.values import as_scalar, is_blank, is_true_or_false
from steelyard.example import SOURCE_INPUTS

_CONTROL_FIELDS = ("weight", "negative", "spans", "tools", "labels", "attention_mask", *SOURCE_INPUTS)
_CONTENT_FIELDS = ("prompt", "completion", "chosen", "rejected", "pieces", "messages", "system", "functions")
_MEDIA_FIELDS = ("images", "image", "videos", "video", "audios", "audio", "pixel_values")
_WEIGHT_WORDS = re.compile(r"weight(s|ed|ing)?|mask(s|ed)?|loss(es)?|rewards?|advantages?|negatives?|neg|kto")
_ORDINARY = ("special_tokens_mask", "label")
_IDENTIFIERS = {"id", "index", "idx"}


def warn_of_unused_keys(rest: Mapping[str, Any], owner: str, warnings: RowWarnings) -> None:
    """For a message, a piece or a tool call. `owner` is that noun."""
    for key, value in rest.items():
        words = _words(key)
        if is_blank(value) or (words and words[-1] in _IDENTIFIERS):
            continue
        holds_a_mark = isinstance(as_scalar(value), Real) or is_true_or_false(value)
        meant = near_miss(key, ("weight", "negative", "spans", "tool_calls"))
        if holds_a_mark or meant or any(map(_WEIGHT_WORDS.fullmatch, words)):
            remedy = "Use weight, negative or train"
            if owner == "tool call":
                remedy += " on the message"
            elif meant:
                remedy = f"Use {meant!r}, on weighted text"
            warnings.add(f"A {owner}'s field {key!r} has no effect on weights. {remedy}.")


def warn_of_unused_columns(rest: Mapping[str, Any], warnings: RowWarnings, *, is_pair: bool) -> None:
    """`is_pair` says that the row's chosen and rejected answers have been found."""
    for name, message in _suspect_columns(tuple(rest), is_pair):
        if not _is_empty(rest[name]):
            warnings.add(message)


def check_media(fields: Fields, warnings: RowWarnings, *, refuse: bool) -> None:
    """An answer about an image must not be trained without it. Elsewhere the column may be beside the point."""
    if not fields.has(*_MEDIA_FIELDS):
        return
    for name in _MEDIA_FIELDS:
        if _is_empty(fields.get(name)):
            continue
        problem = f"column {fields.key(name)!r} cannot reach the model, since Steelyard takes text only."
        if refuse:
            refuse_in_new_runs(RowError(f"its {problem} Remove the column if the text stands by itself."))
        else:
            warnings.add(f"The {problem}")


@lru_cache(maxsize=256)
def _suspect_columns(names: tuple[str, ...], is_pair: bool) -> list[tuple[str, str]]:
    """The columns that look as if they should have had an effect, each with its warning."""
    found = []
    for name in names:
        plain, words = plain_name(name), _words(name)
        if plain in _ORDINARY or (words and words[-1] in _IDENTIFIERS):
            continue
        meant = plain if plain in _CONTENT_FIELDS else near_miss(name, _CONTROL_FIELDS)
        if meant:
            reason = "does not apply to this format" if meant == plain else f"is not {meant!r}"
            found.append((name, f"The column {name!r} {reason}, so it is only kept as meta."))
        elif any(map(_WEIGHT_WORDS.fullmatch, words)):
            remedy = "To act on it, give the rows a weight or negative."
            found.append((name, f"The column {name!r} has no effect on weights, and is only kept as meta. {remedy}"))
        elif "rejected" in words and not is_pair:
            remedy = "If it holds a bad answer, name the two answers chosen and rejected."
            found.append((name, f"The column {name!r} is only kept as meta. {remedy}"))
    return found


@lru_cache(maxsize=4096)
def _words(name: object) -> list[str]:
    """`lossMask` and `Loss mask` are both `loss` and `mask`."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(name))]


def _is_empty(value: Any) -> bool:
    return is_blank(value) or (isinstance(value, list | tuple | str) and value in ([], (), "[]"))

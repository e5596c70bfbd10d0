"""Warns of unused keys and columns whose names suggest that they were meant to have an effect."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from numbers import Real
from typing import Any

from steelyard.data.rows.fields import (
    Fields,
    RowError,
    RowWarnings,
    is_identifier,
    near_miss,
    plain_name,
    shown,
    words_of,
)
from steelyard.data.rows.unused_marks import NO_MISSPELLINGS, bad_marks
from steelyard.data.rows.values import as_scalar, is_blank, is_true_or_false
from steelyard.example import SOURCE_INPUTS
from steelyard.logging import refuse_unless_resuming

_CONTROL_FIELDS = ("weight", "negative", "spans", "tools", "labels", "attention_mask", *SOURCE_INPUTS)
_CHAT_FIELDS = ("chat_template_kwargs", "template_kwargs", "enable_thinking", "reasoning_effort")
_CONTENT_FIELDS = ("prompt", "completion", "chosen", "rejected", "pieces", "messages", "system", "functions")
_MEDIA_FIELDS = ("images", "image", "videos", "video", "audios", "audio", "pixel_values")
_WEIGHT_WORDS = re.compile(r"weight(s|ed|ing)?|mask(s|ed)?|loss(es)?|rewards?|advantages?|negatives?|neg|kto")
_SCORE_NAME = re.compile(r"(^|_)(teacher|logits?|log_?(ps?|probs?|probabilit(y|ies))|soft_(labels?|targets?))(_|$)")
_LABEL_NAME = re.compile(r"label|good|bad|correct|desirable|prefer|accept|thumb|vote|verdict|feedback|rating|score")
_ORDINARY = ("special_tokens_mask", "label", *NO_MISSPELLINGS)
_MEDIA_NAME = re.compile(r"(image|img|video|audio)s?(_(url|path|file|filename|base_64|bytes)s?)?|pixel_values")
_MEDIA_TEXT = re.compile(
    r"(?i)^(https?|data|s3|gs|file):|\.(jpe?g|png|gif|webp|bmp|tiff?|mp[34]|avi|mov|mkv|webm|wav|flac|ogg|m4a)\b"
    r"|^[\w+/=]{200}"  # base64
)


def warn_of_unused_keys(rest: Mapping[str, Any], noun: str, warnings: RowWarnings) -> None:
    """Warns of the unused keys of a message, a piece, a block or a tool call. `noun` says which it is."""
    warnings.inner_marks |= bad_marks(rest)
    for key, value in rest.items():
        if is_blank(value) or is_identifier(key):
            continue
        holds_a_mark = isinstance(as_scalar(value), Real) or is_true_or_false(value)
        meant = near_miss(key, ("weight", "negative", "spans", "tool_calls"))
        if holds_a_mark or meant or any(map(_WEIGHT_WORDS.fullmatch, words_of(key))):
            remedy = "Use weight, negative or train"
            if noun == "reasoning block":
                remedy = "Set reasoning_weight, or give the message a weight"
            elif meant:
                remedy = f"Use {meant!r}, on weighted text"
            warnings.add(f"A {noun}'s field {key!r} has no effect on weights. {remedy}.")


def warn_of_unused_columns(rest: Mapping[str, Any], warnings: RowWarnings, *, is_pair: bool) -> None:
    """Warns of a row's unused columns. `is_pair` says that its chosen and rejected answers have been found."""
    for name, value in rest.items():
        message = _column_warning(name, is_pair)
        if message and not _is_empty(value):
            warnings.add(message)


def likely_label(rows: Iterable[Mapping[str, Any]], unused: Collection[str]) -> tuple[str, list[str]] | None:
    """Finds an unused column that seems to separate good rows from bad. Returns its name and up to two values.

    A column is a candidate if it has exactly two values, or a name such as `verdict`.
    """
    values: dict[str, dict[str, None]] = {}
    for row in rows:
        for name, value in row.items():
            if name in unused and isinstance(value, str | Real) and not is_identifier(name):
                values.setdefault(name, {})[shown(value)] = None
    candidates = [name for name in values if len(values[name]) == 2 or _LABEL_NAME.search(plain_name(name))]
    if not candidates:
        return None
    best = max(candidates, key=lambda name: (bool(_LABEL_NAME.search(plain_name(name))), -len(values[name])))
    return best, list(values[best])[:2]


def check_media(fields: Fields, warnings: RowWarnings, *, refuse: bool) -> None:
    """Warns of fields that hold images, video or audio. With `refuse`, those with a standard name raise an error."""
    for name in _media_columns(tuple(fields.rest)):
        if _holds_media(fields.rest[name]):
            problem = f"field {name!r} cannot reach the model, since Steelyard takes text only."
            if refuse and plain_name(name) in _MEDIA_FIELDS:
                refuse_unless_resuming(RowError(f"its {problem} Remove the field if the text makes sense without it."))
            else:
                warnings.add(f"The {problem}")


@lru_cache(maxsize=256)
def _media_columns(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if _MEDIA_NAME.fullmatch("_".join(words_of(name)))]


@lru_cache(maxsize=4096)
def _column_warning(name: str, is_pair: bool) -> str | None:
    """Returns the warning for an unused column, if its name suggests that it was meant to have an effect."""
    plain = plain_name(name)
    words = words_of(name)
    if plain in _ORDINARY or is_identifier(name):
        return None
    meant = plain if plain in _CONTENT_FIELDS else near_miss(name, _CONTROL_FIELDS)
    if meant:
        reason = "does not apply to this format" if meant == plain else f"is not {meant!r}"
        return f"The column {name!r} {reason}, so it is only kept as meta."
    only_meta = f"The column {name!r} is only kept as meta."
    if plain in _CHAT_FIELDS:
        return f"{only_meta} Only a chat's column chat_template_kwargs reaches the template."
    if any(map(_WEIGHT_WORDS.fullmatch, words)):
        remedy = "To act on it, give the rows a weight or negative."
        if {"reward", "rewards"} & set(words):
            remedy = "To turn rewards into weights, set reward_column."
        return f"The column {name!r} has no effect on weights, and is only kept as meta. {remedy}"
    if _SCORE_NAME.search("_".join(words)):
        return f"The column {name!r} has no effect on the loss, since the objective reads no stored scores."
    if "rejected" in words and not is_pair:
        return f"{only_meta} If it holds a bad answer, name the two answers chosen and rejected."
    return None


def _holds_media(value: Any) -> bool:
    """Whether a value is a file, a URL or pixels, and not a flag or a plain word such as a container's `image`."""
    if isinstance(value, str):
        return bool(_MEDIA_TEXT.search(value))
    return not _is_empty(value) and not isinstance(as_scalar(value), Real)


def _is_empty(value: Any) -> bool:
    return is_blank(value) or (isinstance(value, list | tuple | str) and value in ([], (), "[]"))

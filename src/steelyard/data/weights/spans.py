"""Multiplies the weights of parts of a text, by character spans or by regular expressions."""

import re
from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any

from steelyard.data.rows.fields import RowError, shown
from steelyard.data.rows.values import as_flag, as_list, as_weight, is_blank
from steelyard.data.weights.marks import part_name
from steelyard.data.weights.pieces import Piece, slice_pieces, text_of
from steelyard.logging import warn
from steelyard.settings.data import WeightRule

Span = tuple[int, int, float]


def with_spans(pieces: list[Piece], value: Any, name: str) -> list[Piece]:
    """Applies a row's or a message's `spans`, which count characters of the joined `pieces`."""
    if is_blank(value):
        return pieces
    length = len(text_of(pieces))
    spans = []
    names = []
    for index, item in enumerate(as_list(value, name, '[{"start": 0, "end": 5, "weight": 2}]')):
        parts = [item.get(key) for key in ("start", "end", "weight")] if isinstance(item, Mapping) else item
        part = part_name(item.get("name")) if isinstance(item, Mapping) else ""
        is_only_named = bool(part) and parts[2] is None
        if is_only_named:
            parts[2] = 1.0
        if not isinstance(parts, list | tuple) or len(parts) != 3 or None in parts:
            raise RowError(f"{name}[{index}] is {shown(item)}. Give start, end and weight.")
        start, end, weight = (as_weight(number, f"{name}[{index}]") for number in parts)
        if not (0 <= start < end <= length and start.is_integer() and end.is_integer()):
            raise RowError(
                f"{name}[{index}] runs from {start:g} to {end:g} in a text of {length} characters. "
                "Count characters from 0, with end past the last."
            )
        if not is_only_named:
            spans.append((int(start), int(end), weight))
        if part:
            names.append((int(start), int(end), part))
    pieces = _multiplied(pieces, spans)
    for first, stop, part in names:
        inside = [piece._replace(name=part) for piece in slice_pieces(pieces, first, stop)]
        pieces = [*slice_pieces(pieces, 0, first), *inside, *slice_pieces(pieces, stop, length)]
    return pieces


def with_train_detail(pieces: list[Piece], value: Any, name: str) -> list[Piece]:
    """Applies Axolotl's ranges, which include their last character. Text outside the trained ones is context."""
    length = len(text_of(pieces))
    spans = [(0, length, 0.0)] if length else []
    for index, item in enumerate(as_list(value, name, '[{"begin_offset": 0, "end_offset": 4, "train": true}]')):
        if not isinstance(item, Mapping) or not {"begin_offset", "end_offset", "train"} <= item.keys():
            raise RowError(f"{name}[{index}] is {shown(item)}. Give begin_offset, end_offset and train.")
        start, last = (int(as_weight(item[key], f"{name}[{index}].{key}")) for key in ("begin_offset", "end_offset"))
        spans.append((start, min(last + 1, length), float(as_flag(item["train"], f"{name}[{index}].train"))))
    return with_spans(pieces, spans, name)


class WeightRules:
    """Applies `weight_rules` to each run of weighted text by itself, so `^` and `$` are the ends of an answer."""

    def __init__(self, rules: Sequence[WeightRule]) -> None:
        self._rules = [(re.compile(rule.pattern), rule.weight, rule.group or 0) for rule in rules]
        self._unused = {pattern for pattern, *_ in self._rules}

    def apply(self, pieces: list[Piece]) -> list[Piece]:
        if not self._rules:
            return pieces
        result = []
        for (weighted, role), run in groupby(pieces, key=_run_key):
            stretch, spans = list(run), []
            text = text_of(stretch)
            for pattern, weight, group in self._rules if weighted and role != "end" else ():
                weight = max(weight, 0.0) if role == "prompt" else weight
                if found := [(*match.span(group), weight) for match in pattern.finditer(text) if match[group]]:
                    spans += found
                    self._unused.discard(pattern)
            result += _multiplied(stretch, spans)
        return result

    def warn_of_unused(self) -> None:
        for pattern, *_ in self._rules:
            if pattern in self._unused:
                warn(f"The weight rule {pattern.pattern!r} matches no weighted text. Context stays context.")


def _run_key(piece: Piece) -> tuple[bool, str]:
    return piece.weight != 0, "text" if piece.role == "syntax" else piece.role


def _multiplied(pieces: list[Piece], spans: Sequence[Span]) -> list[Piece]:
    """Multiplies the pieces' weights by the spans'. The later of two spans counts, and two negatives stay negative."""
    if not spans:
        return pieces
    text = text_of(pieces)
    ends = list(accumulate(len(piece.text) for piece in pieces))
    borders = sorted({0, *ends, *(border for span in spans for border in span[:2])})
    index_of = {border: index for index, border in enumerate(borders)}
    factors = [1.0] * (len(borders) - 1)
    for start, stop, weight in spans:
        factors[index_of[start] : index_of[stop]] = [weight] * (index_of[stop] - index_of[start])
    result, index = [], 0
    for (start, stop), factor in zip(pairwise(borders), factors, strict=True):
        while ends[index] < stop:
            index += 1
        _, weight, role, earlier, part = pieces[index]
        weight *= abs(factor) if weight < 0 else factor
        if factor < 0 and role == "syntax":  # the user has named it, so it is pushed down like text
            role = "text"
        result.append(Piece(text[start:stop], weight or 0.0, role, earlier, part))  # never -0.0
    return result

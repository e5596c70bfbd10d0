"""Multiplies the weights of parts of a text, by character spans or by regular expressions."""

import re
from collections.abc import Mapping, Sequence
from itertools import accumulate, chain, groupby, pairwise
from typing import Any

from steelyard.data.rows.fields import RowError, shown
from steelyard.data.rows.values import as_flag, as_list, as_weight, is_blank
from steelyard.data.weights.marks import part_name
from steelyard.data.weights.pieces import Piece, slice_pieces, text_of
from steelyard.logging import warn
from steelyard.settings.data import WeightRule

Span = tuple[int, int, float]  # start, end, weight
_OUTSIDE_WORD_ENDINGS = re.compile(r"\W*\b\w|\W+")  # all but the characters that continue a word


def with_spans(pieces: list[Piece], value: Any, name: str) -> list[Piece]:
    """Applies a row's or a message's `spans`, which count characters of the joined `pieces`."""
    if is_blank(value):
        return pieces
    text = text_of(pieces)
    length = len(text)
    spans: list[Span] = []
    names = []
    for index, item in enumerate(as_list(value, name, '[{"start": 0, "end": 5, "weight": 2}]')):
        start, end, weight, part = _parse_span(item, f"{name}[{index}]", length)
        if weight is not None and _is_for_word_starts(item, f"{name}[{index}]"):
            starts = _OUTSIDE_WORD_ENDINGS.finditer(text[start:end])
            spans += [(start + match.start(), start + match.end(), weight) for match in starts]
        elif weight is not None:
            spans.append((start, end, weight))
        if part:
            names.append((start, end, part))
    pieces = _multiplied(pieces, spans)
    for start, end, part in names:
        inside = [piece._replace(name=part) for piece in slice_pieces(pieces, start, end)]
        pieces = [*slice_pieces(pieces, 0, start), *inside, *slice_pieces(pieces, end, length)]
    return pieces


def _is_for_word_starts(item: Any, name: str) -> bool:
    value = item.get("word_starts") if isinstance(item, Mapping) else None
    return not is_blank(value) and as_flag(value, f"{name}.word_starts")


def _parse_span(item: Any, name: str, length: int) -> tuple[int, int, float | None, str]:
    """Returns a span's start, end, weight and name. The weight is None if the span only names its text."""
    numbers = item
    part = ""
    if isinstance(item, Mapping):
        numbers = [item.get(key) for key in ("start", "end", "weight")]
        part = part_name(item.get("name"))
    is_only_named = bool(part) and numbers[2] is None
    if is_only_named:
        numbers[2] = 1.0
    if not isinstance(numbers, list | tuple) or len(numbers) != 3 or None in numbers:
        raise RowError(f"{name} is {shown(item)}. Give start, end and weight.")
    start = as_weight(numbers[0], name)
    end = as_weight(numbers[1], name)
    weight = None if is_only_named else as_weight(numbers[2], name)
    if not (0 <= start < end <= length and start.is_integer() and end.is_integer()):
        raise RowError(
            f"{name} runs from {start:g} to {end:g} in a text of {length} characters. "
            "Count characters from 0, and let end be one past the span's last character."
        )
    return int(start), int(end), weight, part


def with_train_detail(pieces: list[Piece], value: Any, name: str) -> list[Piece]:
    """Applies Axolotl's ranges, which include their last character. Text outside the trained ones is context."""
    length = len(text_of(pieces))
    spans = [(0, length, 0.0)] if length else []
    for index, item in enumerate(as_list(value, name, '[{"begin_offset": 0, "end_offset": 4, "train": true}]')):
        place = f"{name}[{index}]"
        if not isinstance(item, Mapping) or not {"begin_offset", "end_offset", "train"} <= item.keys():
            raise RowError(f"{place} is {shown(item)}. Give begin_offset, end_offset and train.")
        start = int(as_weight(item["begin_offset"], f"{place}.begin_offset"))
        last = int(as_weight(item["end_offset"], f"{place}.end_offset"))
        weight = float(as_flag(item["train"], f"{place}.train"))
        spans.append((start, min(last + 1, length), weight))
    return with_spans(pieces, spans, name)


class WeightRules:
    """Applies `weight_rules` to each run of weighted text separately, so `^` and `$` match at an answer's ends."""

    def __init__(self, rules: Sequence[WeightRule]) -> None:
        self._rules = [(re.compile(rule.pattern), rule.weight, rule.group or 0) for rule in rules]
        self._unused = {pattern for pattern, *_ in self._rules}

    def apply(self, pieces: list[Piece]) -> list[Piece]:
        if not self._rules:
            return pieces
        result = []
        for (is_weighted, role), grouped in groupby(pieces, key=_run_key):
            run = list(grouped)
            if is_weighted and role != "end":
                run = _multiplied(run, self._matches(text_of(run), is_prompt=role == "prompt"))
            result += run
        return result

    def _matches(self, text: str, *, is_prompt: bool) -> list[Span]:
        spans = []
        for pattern, weight, group in self._rules:
            if is_prompt:  # a prompt is never negated
                weight = max(weight, 0.0)
            for match in pattern.finditer(text):
                if match[group]:
                    spans.append((match.start(group), match.end(group), weight))
                    self._unused.discard(pattern)
        return spans

    def warn_of_unused(self) -> None:
        for pattern, *_ in self._rules:
            if pattern in self._unused:
                warn(f"The weight rule {pattern.pattern!r} matches no weighted text. Rules do not apply to context.")


def _run_key(piece: Piece) -> tuple[bool, str]:
    role = "text" if piece.role == "syntax" else piece.role
    return piece.weight != 0, role


def _multiplied(pieces: list[Piece], spans: Sequence[Span]) -> list[Piece]:
    """Multiplies the pieces' weights by the spans' weights.

    Where two spans overlap, the later one counts. A negative piece in a negative span stays negative.
    """
    if not spans:
        return pieces
    text = text_of(pieces)
    ends = list(accumulate(len(piece.text) for piece in pieces))
    span_borders = chain.from_iterable((start, stop) for start, stop, _ in spans)
    borders = sorted({0, *ends, *span_borders})
    index_of = {border: index for index, border in enumerate(borders)}
    factors = [1.0] * (len(borders) - 1)
    for start, stop, weight in spans:
        factors[index_of[start] : index_of[stop]] = [weight] * (index_of[stop] - index_of[start])
    result = []
    index = 0
    for (start, stop), factor in zip(pairwise(borders), factors, strict=True):
        while ends[index] < stop:
            index += 1
        _, weight, role, earlier, part = pieces[index]
        weight *= abs(factor) if weight < 0 else factor
        if factor < 0 and role == "syntax":  # the user chose this syntax, so it is penalised like text
            role = "text"
        result.append(Piece(text[start:stop], weight or 0.0, role, earlier, part))  # never -0.0
    return result

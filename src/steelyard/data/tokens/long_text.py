"""Tokenises a very long text in overlapping parts, because a tokenizer needs about 300 bytes of memory a character."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

Offsets = list[tuple[int, int]]
PART_CHARACTERS = 2**18
_OVERLAP_TOKENS = 512
_AGREEING_TOKENS = 16


class TextPart(NamedTuple):
    """The tokens of `text[start:stop]`. Those in `kept` are also tokens of the whole text."""

    start: int
    stop: int
    tokens: list[int]
    offsets: Offsets
    kept: slice


def text_parts(text: str, encode: Callable[[str], tuple[list[int], Offsets]]) -> Iterator[TextPart]:
    """Yields parts whose kept tokens make up the text. A part's own ends may be tokenised differently."""

    def part_at(start: int) -> TextPart:
        stop = min(start + PART_CHARACTERS, len(text))
        return TextPart(start, stop, *encode(text[start:stop]), slice(0, None))

    part = part_at(0)
    while part.stop < len(text):
        border = _overlap_start(part)
        following_start = part.stop
        if border < len(part.tokens):
            following_start = part.start + part.offsets[border][0]
        following = part_at(following_start)
        end, begin = _meeting_point(part, following, border)
        yield part._replace(kept=slice(part.kept.start, end))
        part = following._replace(kept=slice(begin, None))
    yield part


def _overlap_start(part: TextPart) -> int:
    """Picks the token with which the next part begins. It is not in the middle of a character."""
    count = len(part.tokens)
    candidates = range(max(count - _OVERLAP_TOKENS, part.kept.start + 1), count)
    return next((index for index in candidates if part.offsets[index][0] > part.offsets[index - 1][0]), count)


def _meeting_point(part: TextPart, following: TextPart, border: int) -> tuple[int, int]:
    """Finds a token in each part from which the two agree. If there is none, they meet where the second begins."""

    def run_at(each: TextPart, index: int) -> tuple[tuple[int, int], ...]:
        places = (each.start + start for start, _ in each.offsets[index : index + _AGREEING_TOKENS])
        return tuple(zip(places, each.tokens[index : index + _AGREEING_TOKENS], strict=True))

    runs = {run_at(part, index): index for index in range(border, len(part.tokens) - 2 * _AGREEING_TOKENS)}
    for index in range(_AGREEING_TOKENS, min(_OVERLAP_TOKENS, len(following.tokens))):
        run = run_at(following, index)
        if run in runs:
            return runs[run], index
    return border, 0

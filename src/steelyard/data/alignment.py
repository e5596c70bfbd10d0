"""Carries the weights of pieces over to the tokens of their joined text."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

from steelyard.data.text_example import Piece, text_of


def weights_by_offsets(pieces: Sequence[Piece], offsets: Sequence[tuple[int, int]]) -> list[float]:
    """Gives each token a weight by the characters that it covers. No piece may be empty.

    A token that straddles pieces takes the strongest among those that hold its non-space characters, or any
    of its characters if it is all space.
    """
    text = text_of(pieces)
    borders = list(accumulate((len(piece.text) for piece in pieces), initial=0))

    def piece_weights(start: int, stop: int, *, solid: bool) -> list[float]:
        indices = range(min(bisect_right(borders, start), len(pieces)) - 1, bisect_left(borders, stop))
        return [
            pieces[i].weight
            for i in indices
            if not solid or text[max(start, borders[i]) : min(stop, borders[i + 1])].strip()
        ]

    def exact(token: int) -> float:
        # Offsets leave gaps. A mark that normalisation merged belongs to the token before the gap, and a
        # space that was trimmed to the token after it.
        start, stop = offsets[token]
        earlier = offsets[token - 1][1] if token else 0
        # The bytes of one character may be several tokens with the same offsets.
        others = (offsets[other] for other in range(token + 1, len(offsets)) if offsets[other] != offsets[token])
        later, _ = next(others, (len(text), 0))
        return _strongest(
            piece_weights(start if token else 0, max(stop, later), solid=True)
            or piece_weights(min(start, earlier), stop, solid=False)
            or piece_weights(start, start + 1, solid=False)
        )

    # Only the tokens at a border need a close look.
    firsts = [0, *(bisect_left(offsets, (border, 0)) for border in borders[1:-1]), len(offsets)]
    weights: list[float] = []
    for piece, stop in zip(pieces, firsts[1:], strict=True):
        weights += [piece.weight] * (stop - len(weights))
    for border, first in zip(borders[1:-1], firsts[1:-1], strict=True):
        if 0 < first < len(offsets):
            (start, stop), (next_start, next_stop) = offsets[first - 1 : first + 1]
            if start < stop == border == next_start < next_stop:  # it falls between two tokens
                continue
        low, high = max(first - 1, 0), min(first + 1, len(offsets))
        while low > 0 and offsets[low - 1][1] >= border:
            low -= 1
        while high < len(offsets) and offsets[high][0] <= border:
            high += 1
        weights[low:high] = map(exact, range(low, high))
    return weights


def weights_by_prefixes(
    pieces: Sequence[Piece], tokens: Sequence[int], tokenise: Callable[[str], list[int]]
) -> list[float]:
    """Does the same for a tokenizer without offsets: a piece's tokens end where those of the text so far do."""

    def agreed(text: str) -> tuple[int, bool]:
        prefix = tokenise(text)
        count = next((i for i, pair in enumerate(zip(prefix, tokens, strict=False)) if pair[0] != pair[1]), None)
        count = min(len(prefix), len(tokens)) if count is None else count
        return count, count < len(prefix)

    weights: list[float] = []
    straddling: list[float] = []  # pieces with a non-space character in the next token
    text = ""
    for piece in pieces:
        text += piece.text
        count, _ = (len(tokens), False) if piece is pieces[-1] else agreed(text)
        if count > len(weights):
            weights += [_strongest([*straddling, piece.weight])] + [piece.weight] * (count - len(weights) - 1)
            straddling = []
        if piece.text.strip() and agreed(text.rstrip())[1]:
            straddling.append(piece.weight)
    return weights


def _strongest(weights: Iterable[float]) -> float:
    """Returns the largest in size; on a tie, the later."""
    return max(reversed(list(weights)), key=abs)

"""Carries the weights of pieces over to the tokens of their joined text."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

from steelyard.data.weights.pieces import Piece, text_of


def weights_by_offsets(pieces: Sequence[Piece], offsets: Sequence[tuple[int, int]]) -> list[float]:
    """Gives each token a weight by the characters that it covers. No piece may be empty.

    A token that spans several pieces takes the strongest weight among those that hold its non-space characters. If
    the token is all whitespace, every piece that it covers counts.
    """
    text = text_of(pieces)
    borders = list(accumulate((len(piece.text) for piece in pieces), initial=0))

    def piece_weights(start: int, stop: int, *, skip_space: bool) -> list[float]:
        indices = range(min(bisect_right(borders, start), len(pieces)) - 1, bisect_left(borders, stop))
        return [
            pieces[i].weight
            for i in indices
            if not skip_space or text[max(start, borders[i]) : min(stop, borders[i + 1])].strip()
        ]

    def border_weight(token: int) -> float:
        # Offsets leave gaps. A combining mark that normalisation merged belongs to the token before the gap. A space
        # that was trimmed from the offsets belongs to the token after the gap.
        start, stop = offsets[token]
        earlier = offsets[token - 1][1] if token else 0
        # The bytes of one character may be several tokens with the same offsets.
        others = (offsets[other] for other in range(token + 1, len(offsets)) if offsets[other] != offsets[token])
        later, _ = next(others, (len(text), 0))
        own_start = start if token else 0
        return _strongest(
            piece_weights(own_start, max(stop, later), skip_space=True)
            or piece_weights(min(start, earlier), stop, skip_space=False)
            or piece_weights(start, start + 1, skip_space=False)
        )

    # Only the tokens at a border need a close look.
    first_tokens = [0, *(bisect_left(offsets, (border, 0)) for border in borders[1:-1]), len(offsets)]
    weights: list[float] = []
    for piece, stop in zip(pieces, first_tokens[1:], strict=True):
        weights += [piece.weight] * (stop - len(weights))
    for border, first in zip(borders[1:-1], first_tokens[1:-1], strict=True):
        if 0 < first < len(offsets):
            start, stop = offsets[first - 1]
            next_start, next_stop = offsets[first]
            if start < stop == border == next_start < next_stop:  # The border is exactly between two tokens.
                continue
        low = max(first - 1, 0)
        high = min(first + 1, len(offsets))
        while low > 0 and offsets[low - 1][1] >= border:
            low -= 1
        while high < len(offsets) and offsets[high][0] <= border:
            high += 1
        weights[low:high] = map(border_weight, range(low, high))
    return weights


def weights_by_prefixes(
    pieces: Sequence[Piece], tokens: Sequence[int], tokenise: Callable[[str], list[int]]
) -> list[float]:
    """Gives each token a weight without offsets. A piece ends where the tokens of the text up to it end."""

    def num_shared(prefix: list[int]) -> int:
        return len(os.path.commonprefix([prefix, list(tokens)]))

    weights: list[float] = []
    straddling: list[float] = []  # the weights of the pieces that have a non-space character in the next token
    text = ""
    for piece in pieces:
        text += piece.text
        count = len(tokens) if piece is pieces[-1] else num_shared(tokenise(text))
        if count > len(weights):
            weights.append(_strongest([*straddling, piece.weight]))
            weights += [piece.weight] * (count - len(weights))
            straddling = []
        if piece.text.strip():
            prefix = tokenise(text.rstrip())
            if num_shared(prefix) < len(prefix):
                straddling.append(piece.weight)
    return weights


def _strongest(weights: Iterable[float]) -> float:
    """Returns the weight with the largest absolute value. On a tie, the later one wins."""
    return max(reversed(list(weights)), key=abs)

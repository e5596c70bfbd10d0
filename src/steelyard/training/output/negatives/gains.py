"""Finds the tokens that gained probability at the penalised positions."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from steelyard.runs.records import Gains, PositionChange, TokenChange
from steelyard.training.output.negatives.sample import Position
from steelyard.training.output.negatives.texts import Texts

_TOKENS_AT_POSITION = 3
_TOKENS_OVERALL = 5
_NOISE_RATIO = 100  # a gain that is this many times smaller than the largest is only noise to a reader
Probabilities = NDArray[np.float32]


def gains_at(positions: Sequence[Position], before: Probabilities, after: Probabilities, texts: Texts) -> Gains:
    """Compares two measurements, each `[positions, vocabulary]`. The likeliest penalised tokens come first."""

    def changes(tokens: Iterable[int], old: Probabilities, new: Probabilities) -> list[TokenChange]:
        return [TokenChange(text=texts.token(each), before=float(old[each]), after=float(new[each])) for each in tokens]

    changed = []
    is_penalised = np.zeros(before.shape, dtype=bool)
    for index, (position, old, new) in enumerate(zip(positions, before, after, strict=True)):
        is_penalised[index, position.penalised] = True
        likeliest = sorted(position.penalised, key=old.__getitem__, reverse=True)[:_TOKENS_AT_POSITION]
        changed.append(
            PositionChange(
                context=texts.context(position.context),
                penalised=changes(likeliest, old, new),
                gained=changes(_gained_most(old, new, _TOKENS_AT_POSITION), old, new),
            )
        )
    mean_before = before.mean(axis=0)
    mean_after = after.mean(axis=0)
    return Gains(
        positions=sorted(changed, key=lambda change: -change.penalised[0].before),
        penalised_before=float(before[is_penalised].sum()) / len(positions),
        penalised_after=float(after[is_penalised].sum()) / len(positions),
        gained=changes(_gained_most(mean_before, mean_after, _TOKENS_OVERALL), mean_before, mean_after),
    )


def _gained_most(before: Probabilities, after: Probabilities, count: int) -> list[int]:
    """Lists up to `count` tokens that gained the most probability, without those whose gain is only noise."""
    gains = after - before
    tokens = np.argsort(-gains, kind="stable")[:count]
    return tokens[gains[tokens] > max(gains.max() / _NOISE_RATIO, 0)].tolist()

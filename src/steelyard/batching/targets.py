"""What a batch asks of the model, and the only shift."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from steelyard.example import Source

Ints = NDArray[np.signedinteger[Any]]
Floats = NDArray[np.float64]


class Weighted(Protocol):
    """An `Example`, or a view of a stored one."""

    @property
    def tokens(self) -> Any: ...
    @property
    def weights(self) -> Any: ...
    @property
    def source(self) -> Any: ...
    @property
    def global_attention_mask(self) -> Any: ...


@dataclass(frozen=True)
class ShiftedExample:
    """One example as the model meets it: the output at `inputs[position[i]]` predicts `target[i]`."""

    example_index: int
    inputs: Ints  # [length]
    position: Ints  # [reads], ascending
    target: Ints  # [reads]
    weight: Floats  # [reads]; 0 only where a contrast reads a whole answer
    full_length: int  # before the unread tail was left off
    source: Source | None = None


def shift(example: Weighted, owner: int, *, keep_tail: bool = False, start_token: int = 0) -> ShiftedExample:
    """Pair each weighted token with the position before it. Before a target stands the decoder's `start_token`.

    Tokens after the last read cannot affect a causal model's reads, so they are left off unless `keep_tail`.
    """
    tokens = np.asarray(example.tokens, dtype=np.int32)
    weights = np.asarray(example.weights, dtype=np.float64)
    source = (
        None
        if example.source is None
        else Source.of(example.source, global_attention_mask=example.global_attention_mask)
    )
    if source is not None:
        tokens, weights = np.insert(tokens, 0, start_token), np.insert(weights, 0, 0.0)
    position = np.flatnonzero(weights[1:]).astype(np.int64)
    needed = position[-1] + 1 if len(position) else 0
    inputs = tokens[: len(tokens) - (source is not None) if keep_tail else needed]
    return ShiftedExample(owner, inputs, position, tokens[position + 1], weights[position + 1], len(tokens), source)


def summed_weight(rows: Iterable[ShiftedExample]) -> float:
    """`sum(|w|)`, the denominator of the loss."""
    return float(sum(np.abs(row.weight).sum() for row in rows))


@dataclass(frozen=True)
class Targets:
    """A batch's reads, flat, since one position of a shared prefix may predict several targets."""

    position: Ints  # [reads], into the batch's flattened tokens
    target: Ints  # [reads]
    weight: Floats  # [reads]
    example_index: Ints  # [reads]; one owner's reads are adjacent and in the order of its tokens

    @classmethod
    def of(cls, rows: Sequence[ShiftedExample], positions: Sequence[Ints]) -> "Targets":
        """`positions[i]` tells where the reads of `rows[i]` lie in the batch."""
        return cls(
            position=np.concatenate(positions),
            target=np.concatenate([row.target for row in rows], dtype=np.int64),
            weight=np.concatenate([row.weight for row in rows]),
            example_index=np.repeat([row.example_index for row in rows], [len(row.target) for row in rows]),
        )

    def by_example(self) -> Iterator[tuple[int, slice]]:
        """Each owner, with the range of its reads."""
        starts = np.flatnonzero(np.diff(self.example_index, prepend=-1)).tolist()
        for start, stop in pairwise([*starts, len(self.example_index)]):
            yield int(self.example_index[start]), slice(start, stop)

    @cached_property
    def unique(self) -> tuple[Ints, Ints]:
        """Equal reads share a slot, one row of the head: a read of each slot, and each read's slot."""
        pair = self.position * (self.target.max() + 1) + self.target
        _, first_of_unique, unique_of_target = np.unique(pair, return_index=True, return_inverse=True)
        return first_of_unique, unique_of_target

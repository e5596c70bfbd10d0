"""Turns weighted tokens into targets. This is the only place where labels are shifted."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.example import Example, ExampleArrays, Floats, Ints, Source, as_arrays


@dataclass(frozen=True)
class ShiftedExample:
    """One example as the model takes it: the output at `inputs[position[i]]` predicts `target[i]`."""

    example_index: int
    inputs: Ints  # [length]
    position: Ints  # [targets], ascending
    target: Ints  # [targets]
    weight: Floats  # [targets]
    full_length: int  # before the tokens after the last target were left off
    source: Source | None = None
    columns: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # each [targets]


def shift(
    example: Example | ExampleArrays, example_index: int, *, keep_tail: bool = False, start_token: int = 0
) -> ShiftedExample:
    """Pairs each target with the position before it. A seq2seq target follows the decoder's `start_token`.

    Tokens after the last target cannot affect a causal model's loss, so they are left off unless `keep_tail`.
    """
    tokens, weights, source, columns, _, is_target, *_ = as_arrays(example)
    chosen = np.flatnonzero(weights if is_target is None else is_target)
    if source is None:
        chosen = chosen[chosen > 0]  # nothing predicts the first token
        inputs, position, full_length = tokens, chosen - 1, len(tokens)
    else:
        inputs, position, full_length = np.insert(tokens, 0, start_token)[:-1], chosen, len(tokens) + 1
    if not keep_tail:
        inputs = inputs[: position.max(initial=-1) + 1]
    columns = {name: values[chosen] for name, values in columns.items()}
    target, weight = tokens[chosen], weights[chosen]
    return ShiftedExample(example_index, inputs, position, target, weight, full_length, source, columns)


@dataclass(frozen=True)
class Targets:
    """A batch's targets as flat arrays, since one position of a shared prefix may predict several."""

    position: Ints  # [targets], into the batch's flattened tokens
    target: Ints  # [targets]
    weight: Floats  # [targets]
    example_index: Ints  # [targets]; an example's targets are adjacent, and in the order of its tokens
    columns: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # each [targets]

    @classmethod
    def of(cls, rows: Sequence[ShiftedExample], positions: Sequence[Ints]) -> "Targets":
        """Collates rows. `positions[i]` tells where the targets of `rows[i]` lie in the batch."""
        example_index = np.repeat([row.example_index for row in rows], [len(row.target) for row in rows])
        return cls._concatenated(rows, positions, example_index)

    @classmethod
    def joined(cls, parts: Sequence["Targets"]) -> "Targets":
        """Concatenates the targets of several batches."""
        if len(parts) == 1:
            return parts[0]
        example_index = np.concatenate([part.example_index for part in parts])
        return cls._concatenated(parts, [part.position for part in parts], example_index)

    @classmethod
    def _concatenated(
        cls, parts: Sequence["ShiftedExample | Targets"], positions: Sequence[Ints], example_index: Ints
    ) -> "Targets":
        return cls(
            position=np.concatenate(positions),
            target=np.concatenate([part.target for part in parts], dtype=np.int64),
            weight=np.concatenate([part.weight for part in parts]),
            example_index=example_index,
            columns={name: np.concatenate([part.columns[name] for part in parts]) for name in parts[0].columns},
        )

    def by_example(self) -> Iterator[tuple[int, slice]]:
        """Yields each example's index with the range of its targets."""
        starts = np.flatnonzero(np.diff(self.example_index, prepend=-1)).tolist()
        for start, stop in pairwise([*starts, len(self.example_index)]):
            yield int(self.example_index[start]), slice(start, stop)

    @cached_property
    def unique(self) -> tuple[Ints, Ints]:
        """Finds the distinct (position, token) pairs, which lm_head computes once each.

        Returns a target for each pair, `[unique]`, and the pair of each target, `[targets]`.
        """
        pair = self.position * (self.target.max() + 1) + self.target
        _, first_of_unique, unique_of_target = np.unique(pair, return_index=True, return_inverse=True)
        return first_of_unique, unique_of_target

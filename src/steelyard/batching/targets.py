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
        inputs = tokens
        position = chosen - 1
        full_length = len(tokens)
    else:
        inputs = np.insert(tokens, 0, start_token)[:-1]
        position = chosen
        full_length = len(tokens) + 1
    if not keep_tail:
        inputs = inputs[: position.max(initial=-1) + 1]
    columns = {name: values[chosen] for name, values in columns.items()}
    return ShiftedExample(
        example_index, inputs, position, tokens[chosen], weights[chosen], full_length, source, columns
    )


@dataclass(frozen=True)
class Targets:
    """A batch's targets as flat arrays, since one position of a shared prefix may predict several."""

    position: Ints  # [targets], into the batch's flattened tokens
    target: Ints  # [targets]
    weight: Floats  # [targets]
    example_index: Ints  # [targets]; an example's targets are adjacent, and in the order of its tokens
    columns: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # each [targets]

    @classmethod
    def of(cls, examples: Sequence[ShiftedExample], positions: Sequence[Ints]) -> "Targets":
        """Collates the examples' targets. `positions[i]` tells where those of `examples[i]` lie in the batch."""
        counts = [len(example.target) for example in examples]
        example_index = np.repeat([example.example_index for example in examples], counts)
        return cls._concatenated(examples, positions, example_index)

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
        """Finds the distinct (position, token) pairs, which the LM head computes once each.

        Returns the index of the first target of each pair, `[unique]`, and the pair of each target, `[targets]`.
        """
        pair = self.position * (self.target.max() + 1) + self.target
        _, first_of_unique, unique_of_target = np.unique(pair, return_index=True, return_inverse=True)
        return first_of_unique, unique_of_target

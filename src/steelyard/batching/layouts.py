"""The two ways in which rows lie in a batch: a prefix forest, or padded rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from steelyard.batching.targets import Ints, ShiftedExample, Targets
from steelyard.example import Source


@dataclass(frozen=True)
class PrefixTree:
    """Tokens as nodes of prefix trees, in depth-first order.

    Node `i` attends to node `j` exactly when `j <= i < reach[j]`.
    """

    depth: Ints  # [nodes], which is also the position id
    reach: Ints  # [nodes], one past the node's last descendant
    branch_starts: list[int]  # the nodes that do not continue the node before them
    # When scoring, a prefix outlives its batch. The first `carried` nodes are not among the batch's tokens:
    # their keys and values come from the batch before, which named them in `kept`.
    carried: int
    kept: Ints


@dataclass(frozen=True)
class Sources:
    """An encoder's rows. One that several targets share is there once."""

    tokens: Ints  # [sources, length]
    mask: Ints  # [sources, length], 0 on padding
    distinct: list[Source]
    of_row: Ints  # [rows], the source of each of the decoder's rows


@dataclass(frozen=True)
class Batch:
    """One forward pass."""

    tokens: Ints  # [rows, length]; a forest is one row
    mask: Ints  # [rows, length], 0 on padding
    targets: Targets
    tree: PrefixTree | None = None
    sources: Sources | None = None


def shared_length(first: Ints, second: Ints) -> int:
    """How many leading tokens the two have in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def in_prefix_order(rows: Sequence[ShiftedExample]) -> list[ShiftedExample]:
    """Sorted so that each row's longest shared prefix is with a neighbour."""
    return sorted(rows, key=lambda row: row.inputs.astype(">u4").tobytes())


def collate_tree(rows: Sequence[ShiftedExample], carried: int = 0, keep: int = 0) -> Batch:
    """Lay rows, given in prefix order, so that each shared token appears once.

    The first row's first `carried` tokens are already computed; the last row's first `keep` will be needed again.
    """
    capacity = sum(len(row.inputs) for row in rows)
    tokens, depth, reach = np.zeros((3, capacity), dtype=np.int64)
    previous = path = np.zeros(0, dtype=np.int64)  # the last row's tokens, and their nodes
    size = 0
    branch_starts, positions = [], []
    for row in rows:
        shared = shared_length(previous, row.inputs)
        fresh = np.arange(size, size + len(row.inputs) - shared)
        if len(fresh) and (shared < len(previous) or not size):
            branch_starts.append(size or carried)
        path = np.concatenate([path[:shared], fresh])
        size += len(fresh)
        tokens[fresh] = row.inputs[shared:]
        depth[fresh] = np.arange(shared, len(path))
        reach[path] = size
        positions.append(path[row.position] - carried)
        previous = row.inputs
    tree = PrefixTree(depth[:size], reach[:size], branch_starts, carried, path[:keep])
    row_of_tokens = tokens[None, carried:size]
    return Batch(row_of_tokens, np.ones_like(row_of_tokens), Targets.of(rows, positions), tree)


def collate_padded(rows: Sequence[ShiftedExample]) -> Batch:
    """Lay rows side by side. Padding goes on the right, where no causal model can see it."""
    tokens, mask = padded([row.inputs for row in rows])
    positions = [index * tokens.shape[1] + row.position for index, row in enumerate(rows)]
    sources = [row.source for row in rows if row.source is not None]
    return Batch(tokens, mask, Targets.of(rows, positions), sources=collate_sources(sources) if sources else None)


def collate_sources(sources: Sequence[Source]) -> Sources:
    distinct = {source.key: source for source in sources}
    numbers = {key: number for number, key in enumerate(distinct)}
    tokens, mask = padded([source.tokens for source in distinct.values()])
    return Sources(tokens, mask, list(distinct.values()), np.array([numbers[source.key] for source in sources]))


def padded(rows: Sequence[Ints], *, on_left: bool = False) -> tuple[Ints, Ints]:
    """`[rows, longest]`, filled up with zeros, and a mask that is 0 there."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max())[:: -1 if on_left else 1] < lengths[:, None]
    values = np.zeros(mask.shape, dtype=np.int64)
    values[mask] = np.concatenate(rows)
    return values, mask.astype(np.int64)

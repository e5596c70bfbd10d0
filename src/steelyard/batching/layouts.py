"""The two ways in which rows lie in a batch: a prefix forest, or padded rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from steelyard.batching.reads import Ints, Reads, Shifted


@dataclass(frozen=True)
class Forest:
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
class Batch:
    """One forward pass."""

    tokens: Ints  # [rows, length]; a forest is one row
    mask: Ints  # [rows, length], 0 on padding
    reads: Reads
    forest: Forest | None = None


def shared_length(first: Ints, second: Ints) -> int:
    """How many leading tokens the two have in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def in_prefix_order(rows: Sequence[Shifted]) -> list[Shifted]:
    """Sorted so that each row's longest shared prefix is with a neighbour."""
    return sorted(rows, key=lambda row: row.inputs.astype(">u4").tobytes())


def lay_forest(rows: Sequence[Shifted], carried: int = 0, keep: int = 0) -> Batch:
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
    forest = Forest(depth[:size], reach[:size], branch_starts, carried, path[:keep])
    row_of_tokens = tokens[None, carried:size]
    return Batch(row_of_tokens, np.ones_like(row_of_tokens), Reads.of(rows, positions), forest)


def lay_padded(rows: Sequence[Shifted]) -> Batch:
    """Lay rows side by side. Padding goes on the right, where no causal model can see it."""
    width = max(len(row.inputs) for row in rows)
    tokens, mask = np.zeros((2, len(rows), width), dtype=np.int64)
    for index, row in enumerate(rows):
        tokens[index, : len(row.inputs)] = row.inputs
        mask[index, : len(row.inputs)] = 1
    positions = [index * width + row.position for index, row in enumerate(rows)]
    return Batch(tokens, mask, Reads.of(rows, positions))

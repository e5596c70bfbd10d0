"""Plans how convolutions and recurrent layers run over a prefix tree.

A convolution runs on one sequence, in which each branch comes after a copy of the last few tokens before it on its
path. A recurrent layer runs on stretches. A stretch is the nodes between two forks of the tree. Each stretch starts
from the final state of its parent.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from steelyard.batching.blocks import branch_offsets, branch_paths
from steelyard.batching.layouts import PrefixTree
from steelyard.example import Ints

# The stretches in one call are limited, because each has a state of up to several MB.
_MAX_STRETCHES = 64
_MAX_PACKED_STRETCHES = 256  # a kernel that takes packed stretches keeps fewer copies of each state


@dataclass(frozen=True)
class Stretches:
    """The stretches for one call of a scan. Each is a padded sequence, or all are packed into one sequence."""

    nodes: Ints  # [sequences, length]; padding repeats the last node
    mask: NDArray[np.bool_]  # [sequences, length], false on padding
    parents: Ints | None  # [stretches], into the final states that the level above keeps; None for roots
    keeps_states: bool  # whether any of them has children
    offsets: Ints | None = None  # [stretches + 1], where each starts in a packed sequence


def convolution_sequence(tree: PrefixTree, history: int) -> tuple[Ints, Ints]:
    """Returns the nodes of the sequence to convolve, and the place of each uncached node in that sequence.

    Each branch comes after its `history` nearest ancestors. If it has fewer, -1 stands for the missing ones.
    """
    parts = []
    places = []
    size = 0
    for path, length in zip(branch_paths(tree), np.diff(branch_offsets(tree)), strict=True):
        parts.append(np.concatenate([np.full(history, -1), path])[-(history + length) :])
        size += history + length
        places.append(np.arange(size - length, size))
    return np.concatenate(parts), np.concatenate(places)


def stretch_levels(tree: PrefixTree, free_padding: int, *, packed: bool = False) -> list[list[Stretches]]:
    """Cuts all nodes, including the cached ones, into stretches. A stretch's parent is in the level before its own.

    `free_padding` is the number of padding tokens that still cost less than another call of the scan.
    """
    starts, parent_nodes = _cuts(tree)
    lengths = np.diff([*starts, len(tree.depth)])
    parent = np.searchsorted(starts, parent_nodes, side="right") - 1  # -1 for a root
    levels: list[list[Stretches]] = []
    members = np.flatnonzero(parent < 0)
    state_of = np.zeros(len(starts), dtype=np.int64)
    while len(members):
        level = []
        num_states = 0
        groups = _in_parts(members) if packed else _by_length(members, lengths, free_padding)
        for group in groups:
            keeps_states = bool(np.isin(group, parent).any())
            parents = state_of[parent[group]] if levels else None
            positions = np.arange(lengths[group].max())
            last = lengths[group, None] - 1
            nodes = starts[group, None] + np.minimum(positions, last)
            mask = positions <= last
            if packed:
                offsets = np.cumsum([0, *lengths[group]])
                level.append(Stretches(nodes[mask][None], mask[mask][None], parents, keeps_states, offsets))
            else:
                level.append(Stretches(nodes, mask, parents, keeps_states))
            if keeps_states:
                state_of[group] = num_states + np.arange(len(group))
                num_states += len(group)
        levels.append(level)
        members = np.flatnonzero(np.isin(parent, members))
    return levels


def _cuts(tree: PrefixTree) -> tuple[Ints, Ints]:
    """Returns each stretch's first node, and the parent of that node, which is -1 for a root."""
    parent = np.arange(len(tree.depth)) - 1
    for start, path in zip(tree.branch_starts, branch_paths(tree), strict=True):
        parent[start] = path[path < start].max(initial=-1)
    forks = np.flatnonzero(parent != np.arange(len(parent)) - 1)
    starts = np.unique([0, *forks, *(parent[forks] + 1)])
    return starts, parent[starts]


def _in_parts(members: Ints) -> list[Ints]:
    return np.array_split(members, math.ceil(len(members) / _MAX_PACKED_STRETCHES))


def _by_length(members: Ints, lengths: Ints, free_padding: int) -> Iterator[Ints]:
    """Groups stretches, longest first, so that no more than about a quarter of a group is padding."""
    members = members[np.argsort(-lengths[members], kind="stable")]
    while len(members):
        is_long_enough = lengths[members] + free_padding >= 0.75 * lengths[members[0]]
        count = min(int(is_long_enough.sum()), _MAX_STRETCHES)
        yield members[:count]
        members = members[count:]

"""Says how convolutions and recurrent layers run over a prefix tree.

A convolution runs on one row in which each branch follows the last few tokens of its path. A recurrent layer runs on
segments, the stretches between two forks, each of which starts from the final state of its parent.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from steelyard.batching.blocks import branch_offsets, branch_paths
from steelyard.batching.layouts import PrefixTree
from steelyard.example import Ints

# In one call, since each has a state of up to several MB. A kernel that takes them packed keeps fewer copies of it.
_MAX_SEGMENTS, _MAX_PACKED_SEGMENTS = 64, 256


@dataclass(frozen=True)
class Segments:
    """The segments for one call of a scan: side by side with padding, or packed one after another into one row."""

    nodes: Ints  # [rows, length]; padding repeats the last node
    mask: NDArray[np.bool_]  # [rows, length], false on padding
    parents: Ints | None  # [segments], into the final states that the level above keeps; None for roots
    keeps_states: bool  # whether any of them has children
    offsets: Ints | None = None  # [segments + 1], where each starts in a packed row


def convolution_row(tree: PrefixTree, history: int) -> tuple[Ints, Ints]:
    """Returns the row's nodes, with -1 where a path has too few, and the place in it of each uncached node."""
    parts, places, size = [], [], 0
    for path, length in zip(branch_paths(tree), np.diff(branch_offsets(tree)), strict=True):
        parts.append(np.concatenate([np.full(history, -1), path])[-(history + length) :])
        size += history + length
        places.append(np.arange(size - length, size))
    return np.concatenate(parts), np.concatenate(places)


def segment_levels(tree: PrefixTree, free_padding: int, *, packed: bool = False) -> list[list[Segments]]:
    """Cuts all nodes, the cached ones too, into segments. Those of a level have their parents in the level before.

    `free_padding` is as many tokens as cost less than another call.
    """
    starts, parent_nodes = _cuts(tree)
    lengths = np.diff([*starts, len(tree.depth)])
    parent = np.searchsorted(starts, parent_nodes, side="right") - 1  # -1 for a root
    levels: list[list[Segments]] = []
    members = np.flatnonzero(parent < 0)
    state_of = np.zeros(len(starts), dtype=np.int64)
    while len(members):
        level, num_states = [], 0
        for group in _in_parts(members) if packed else _by_length(members, lengths, free_padding):
            keeps_states = bool(np.isin(group, parent).any())
            parents = state_of[parent[group]] if levels else None
            positions, last = np.arange(lengths[group].max()), lengths[group, None] - 1
            nodes, mask = starts[group, None] + np.minimum(positions, last), positions <= last
            if packed:
                offsets = np.cumsum([0, *lengths[group]])
                level.append(Segments(nodes[mask][None], mask[mask][None], parents, keeps_states, offsets))
            else:
                level.append(Segments(nodes, mask, parents, keeps_states))
            if keeps_states:
                state_of[group] = num_states + np.arange(len(group))
                num_states += len(group)
        levels.append(level)
        members = np.flatnonzero(np.isin(parent, members))
    return levels


def _cuts(tree: PrefixTree) -> tuple[Ints, Ints]:
    """Returns each segment's first node, and the parent of that node, which is -1 for a root."""
    parent = np.arange(len(tree.depth)) - 1
    for start, path in zip(tree.branch_starts, branch_paths(tree), strict=True):
        parent[start] = path[path < start].max(initial=-1)
    forks = np.flatnonzero(parent != np.arange(len(parent)) - 1)
    starts = np.unique([0, *forks, *(parent[forks] + 1)])
    return starts, parent[starts]


def _in_parts(members: Ints) -> list[Ints]:
    return np.array_split(members, math.ceil(len(members) / _MAX_PACKED_SEGMENTS))


def _by_length(members: Ints, lengths: Ints, free_padding: int) -> Iterator[Ints]:
    """Groups segments, longest first, so that about a quarter of a group is padding at most."""
    members = members[np.argsort(-lengths[members], kind="stable")]
    while len(members):
        count = min(int((lengths[members] + free_padding >= 0.75 * lengths[members[0]]).sum()), _MAX_SEGMENTS)
        yield members[:count]
        members = members[count:]

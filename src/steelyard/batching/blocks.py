"""Splits a prefix tree's attention into blocks, so that its cost is not quadratic in the packed length."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from steelyard.batching.layouts import PrefixTree
from steelyard.example import Ints


@dataclass(frozen=True)
class Block:
    """A run of consecutive queries, with every key that any of them may attend to."""

    queries: Ints  # [queries], nodes
    keys: Ints  # [keys], nodes
    causal: bool  # whether it is one whole sequence from its first token, which needs no explicit mask


def attention_blocks(tree: PrefixTree, size: int, window: int | None = None) -> list[Block]:
    """Returns blocks that cover the nodes in order. Short branches are joined, up to `size` queries.

    Keys that lie further back than the sliding `window` are left out.
    """
    blocks = []
    for start, stop, causal in _spans(tree, size, window):
        queries = np.arange(start, stop)
        # In depth-first order, whatever a block sees before itself is an ancestor of its first node.
        ancestors = np.flatnonzero(tree.subtree_end[:start] > start)
        if window is not None:
            ancestors = ancestors[tree.depth[ancestors] >= tree.depth[queries].min() - window]
        blocks.append(Block(queries, np.concatenate([ancestors, queries]), causal))
    return blocks


def _spans(tree: PrefixTree, size: int, window: int | None) -> list[tuple[int, int, bool]]:
    """Returns each block's first node, its end, and whether it is causal."""
    spans: list[tuple[int, int, bool]] = []
    for start, stop in pairwise(branch_offsets(tree).tolist()):
        length = stop - start
        depth = int(tree.depth[start])
        fits_window = window is None or length <= window
        if depth == 0 and length >= size // 2 and fits_window:
            spans.append((start, stop, True))
            continue
        # Each block keeps a copy of its keys for the backward pass. Deeper blocks are larger, so that copies are few.
        num_keys = depth + length
        if window:
            num_keys = min(num_keys, window)
        block_size = max(size, num_keys // 4)
        if spans:
            last_start, _, last_is_causal = spans[-1]
            if not last_is_causal and stop - last_start <= block_size:
                spans[-1] = (last_start, stop, False)
                continue
        spans += [(cut, min(cut + block_size, stop), False) for cut in range(start, stop, block_size)]
    return spans


def is_one_path(tree: PrefixTree, block: Block) -> bool:
    """Whether each of the block's keys is the parent of the next, so that its mask is a plain causal one."""
    return bool((np.diff(tree.depth[block.keys]) == 1).all())


def visible(tree: PrefixTree, block: Block) -> NDArray[np.bool_]:
    """Returns `[queries, keys]`: whether the key is the query or one of its ancestors."""
    queries = block.queries[:, None]
    return (block.keys <= queries) & (queries < tree.subtree_end[block.keys])


def branch_offsets(tree: PrefixTree) -> Ints:
    """Returns `[branches + 1]`: branch `i` is the nodes from `offsets[i]` up to `offsets[i + 1]`."""
    return np.array([*tree.branch_starts, len(tree.depth)])


def branch_paths(tree: PrefixTree) -> list[Ints]:
    """Returns, for each branch, the nodes from its root to its end."""
    paths: list[Ints] = [np.arange(tree.num_cached)]
    for start, stop in pairwise(branch_offsets(tree)):
        ancestors = paths[-1][tree.subtree_end[paths[-1]] > start]
        paths.append(np.concatenate([ancestors, np.arange(start, stop)]))
    return paths[1:]

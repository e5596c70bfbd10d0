"""Decodes on a prefix tree, so that what prompts and beams share is computed once and cached once.

The model gets a batch of size 1 that holds all tokens. The prompts run as the same tree that training uses. Each new
token is then one more node, which attends only to the nodes of its own sequence.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from steelyard.batching.blocks import Block
from steelyard.batching.layouts import Batch, PrefixTree, collate_tree, in_prefix_order
from steelyard.batching.targets import ShiftedExample
from steelyard.devices import has_cpu_kernels
from steelyard.example import Ints
from steelyard.generation.decoders import DraftDecoder, check_decoder, check_drafts
from steelyard.model import introspect
from steelyard.model.forward.fast_paths import fast_paths_for
from steelyard.model.forward.first_use import verified_once
from steelyard.model.forward.kv_cache import KVCache
from steelyard.model.forward.padding import known_padding
from steelyard.model.forward.tree_attention import TreeMask, tree_inputs
from steelyard.model.forward.tree_recurrence import mixers_of
from steelyard.model.forward.verify import verify_model_path
from steelyard.settings.fast_paths import is_on

# Sequences in a block of attention. They read their common keys once, but waste some work on each other's keys.
_CPU_BLOCK = 16
_ACCELERATOR_BLOCK = 64
# Each block copies its keys out of the cache, unless it is the only one and takes them all. So a few blocks are joined
# into one, and if that sees most of the cache, it masks the rest.
_MAX_JOINED_BLOCKS = 3
_MIN_SEEN_SHARE = 0.6
_GROWTH = 1.25  # a full buffer of the KV cache is replaced by one of this many times the size that is needed


class TreeDecoder(DraftDecoder):
    """Decodes with a causal model that mixes tokens by attention alone."""

    def start(self) -> Tensor:
        examples = [_ending_in_a_target(prompt.tokens, index) for index, prompt in enumerate(self.prompts)]
        self.batch = collate_tree(in_prefix_order(examples))
        self.cache = _GrowingCache()
        tree = self.batch.tree
        assert tree is not None
        last_nodes = self.batch.targets.position[np.argsort(self.batch.targets.example_index)]
        self.depth = tree.depth
        self.lengths = tree.depth[last_nodes] + 1
        # [sequences, nodes]: a sequence attends to each node whose subtree holds the sequence's last node.
        self.attends = (np.arange(len(tree.depth)) <= last_nodes[:, None]) & (last_nodes[:, None] < tree.subtree_end)
        self.chain_starts = np.arange(len(self.prompts))  # each prompt's first sequence
        return self._run(self.batch, TreeMask, last_nodes)

    def advance(self, kept: Ints, parents: Ints, tokens: Ints) -> Tensor:
        return self._append(parents, tokens, np.ones(len(tokens), dtype=np.int64))

    def verify(self, kept: Ints, accepted: Ints, chains: Sequence[Sequence[int]]) -> Tensor:
        """Each token of a chain ends a sequence of its own. A wrong guess stays in the cache, where nothing sees it."""
        sizes = np.array([len(chain) for chain in chains])
        return self._append(self.chain_starts[kept] + accepted, np.concatenate(chains), sizes)

    def _append(self, parents: Ints, tokens: Ints, sizes: Ints) -> Tensor:
        """Appends a chain of `sizes[i]` tokens to sequence `parents[i]`."""
        cached = len(self.depth)
        count = len(tokens)
        self.chain_starts = np.cumsum(sizes) - sizes
        first = self.chain_starts.repeat(sizes)
        nodes = np.arange(count)
        in_chain = (first[:, None] <= nodes) & (nodes <= nodes[:, None])
        self.attends = np.hstack([self.attends[parents.repeat(sizes)], in_chain])  # [sequences, nodes]
        depth = self.lengths[parents].repeat(sizes) + nodes - first
        self.depth = np.append(self.depth, depth)
        self.lengths = depth + 1
        # These nodes are not in depth-first order, so `_DecodingMask` uses `attends` and not the tree's subtrees.
        tree = PrefixTree(self.depth, self.depth[:0], [], cached, self.depth[:0])
        batch = Batch("tree", tokens[None], np.ones((1, count), dtype=np.int64), self.batch.targets, tree)
        return self._run(batch, partial(_DecodingMask, self.attends), nodes)

    def _run(self, batch: Batch, make_mask: Callable[..., TreeMask], nodes: Ints) -> Tensor:
        """Returns the logits at some of the batch's tokens, `[nodes, vocabulary]`."""
        self.cache.rewind()
        with (
            self._logits_only_at(nodes),
            known_padding(self.device, has_padding=False),
            tree_inputs(self.model, batch, self.cache, make_mask) as inputs,
        ):
            tensors = {name: self._on_device(array) for name, array in inputs.items()}
            return self.model(**tensors, use_cache=False, return_dict=True).logits[0]


class _GrowingCache(KVCache):
    """Keeps every node's keys and values, in buffers with room to spare so that a step copies only its own."""

    def __init__(self) -> None:
        self._buffers: list[list[Tensor]] = []  # for each attention call of a forward pass
        self._call = 0

    def rewind(self) -> None:
        self._call = 0

    def extend(self, tree: PrefixTree, tensors: Sequence[Tensor], dim: int) -> Sequence[Tensor]:
        cached = tree.num_cached
        total = len(tree.depth)
        if self._call == len(self._buffers):
            self._buffers.append([tensor.narrow(dim, 0, 0) for tensor in tensors])
        buffers = self._buffers[self._call]
        self._call += 1
        for index, tensor in enumerate(tensors):
            old = buffers[index]
            if old.shape[dim] < total:
                shape = [*tensor.shape[:dim], int(_GROWTH * total), *tensor.shape[dim + 1 :]]
                buffers[index] = tensor.new_empty(shape)
                buffers[index].narrow(dim, 0, cached).copy_(old.narrow(dim, 0, cached))
            buffers[index].narrow(dim, cached, total - cached).copy_(tensor)
        return [buffer.narrow(dim, 0, total) for buffer in buffers]


class _DecodingMask(TreeMask):
    """The mask of the last token of each sequence. `attends` is `[sequences, nodes]`."""

    has_room_for_flash = False  # flash attention takes only trees in depth-first order

    def __init__(self, attends: NDArray[np.bool_], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.attends = attends

    @cached_property
    def blocks(self) -> list[Block]:
        size = _CPU_BLOCK if has_cpu_kernels(self.device) else _ACCELERATOR_BLOCK
        count = len(self.attends)
        if count <= _MAX_JOINED_BLOCKS * size:
            size = count
        blocks = []
        for start, stop in pairwise([*range(0, count, size), count]):
            queries = self.tree.num_cached + np.arange(start, stop)
            seen = self.attends[start:stop].any(axis=0)
            if self.window is not None:
                seen &= self.tree.depth >= self.tree.depth[queries].min() - self.window
            if size == count and seen.mean() >= _MIN_SEEN_SHARE:
                seen = np.ones_like(seen)
            blocks.append(Block(queries, np.flatnonzero(seen), causal=False))
        return blocks

    def split_keys(self, key: Tensor) -> tuple[Tensor, ...]:
        if len(self.blocks) == 1 and len(self.blocks[0].keys) == key.shape[2]:
            return (key,)
        return super().split_keys(key)

    def visible(self, block: Block) -> NDArray[np.bool_]:
        return self.attends[np.ix_(block.queries - self.tree.num_cached, block.keys)]

    def reversed_causal_bias(self, index: int, like: Tensor, num_sinks: int) -> None:
        return None


def _ending_in_a_target(tokens: Ints, index: int) -> ShiftedExample:
    """Gives a prompt one target at its end. The target's position in the batch is then the prompt's last node."""
    return ShiftedExample(index, tokens, np.array([len(tokens) - 1]), tokens[-1:], np.ones(1), len(tokens))


@verified_once
def can_decode_on_tree(model: nn.Module) -> bool:
    """Verifies `TreeDecoder` on a model. It cannot serve recurrent layers, which need a state for each sequence."""
    if mixers_of(model) or introspect.lm_head_of(model) is None or fast_paths_for(model).packing.layout != "tree":
        return False

    def check() -> None:
        check_decoder(model, TreeDecoder, can_pad=True, shared=2)
        if is_on("drafts"):
            check_drafts(model, TreeDecoder)

    otherwise = "generation computes a shared prefix for each prompt, and uses no drafts"
    return verify_model_path(model, check, otherwise=otherwise)

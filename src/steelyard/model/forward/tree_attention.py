"""Attention over a prefix tree, through transformers' attention interface.

transformers asks a registered function for each kind of mask, and passes the result to each layer's attention
function. Ours returns a `TreeMask`, which is not a tensor. Code that tries to use it as a tensor therefore raises an
error, instead of silently letting examples attend to each other.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from steelyard import compat
from steelyard.batching.blocks import Block, attention_blocks, is_one_path, visible
from steelyard.batching.layouts import Batch, PrefixTree
from steelyard.devices import has_cpu_kernels, to_device, without_cudnn_attention
from steelyard.example import Ints
from steelyard.logging import temporarily
from steelyard.model import introspect, patches, unsloth
from steelyard.model.forward.kv_cache import KVCache
from steelyard.model.forward.outputs import check_length
from steelyard.model.forward.tree_recurrence import TreeRecurrence, has_unknown_mixers
from steelyard.model.forward.verify import Mismatch
from steelyard.model.kernels import block_attention, flash

_NAME = "steelyard_tree"
# Small blocks waste less work on masked pairs, but an accelerator is faster with fewer kernel launches.
_CPU_BLOCK = 128
_ACCELERATOR_BLOCK = 1024
_LARGEST_DENSE_MASK = 2**18
_current: ContextVar[Callable[..., "TreeMask"]] = ContextVar("tree")  # makes the masks of the current batch


class TreeMask:
    """The attention mask of one kind of layer. `local_rule` is the model's mask function for a window or a chunk."""

    def __init__(
        self,
        tree: PrefixTree,
        kv_cache: KVCache,
        query_heads_per_key_head: int,
        device: torch.device,
        window: int | None,
        local_rule: Callable[..., Tensor],
    ) -> None:
        self.tree = tree
        self.kv_cache = kv_cache
        self.query_heads_per_key_head = query_heads_per_key_head
        self.device = device
        self.window = window
        self.local_rule = local_rule
        self.was_too_large_for_flash = False  # whether only the tree's size kept a layer from using flash attention
        self._biases: dict[tuple[int, torch.dtype, int], Tensor] = {}

    def __getitem__(self, index: Any) -> "TreeMask":
        """Allows slices that keep the whole mask, which some models take."""
        if not isinstance(index, tuple) or any(part not in (slice(None), slice(0, None)) for part in index):
            raise Mismatch("it cuts its attention mask")
        return self

    @cached_property
    def blocks(self) -> list[Block]:
        size = _CPU_BLOCK if has_cpu_kernels(self.device) else _ACCELERATOR_BLOCK
        return attention_blocks(self.tree, size, self.window)

    @cached_property
    def has_room_for_flash(self) -> bool:
        # On an accelerator a block repeats its keys for each query head, and flash attention does not.
        return flash.has_room(
            self.tree, lambda: self.query_heads_per_key_head * sum(len(block.keys) for block in self.blocks)
        )

    @cached_property
    def branches(self) -> flash.Branches | None:
        """The mask as flash attention takes it, or None if it cannot."""
        if not flash.has_flash(self.device) or not self.has_room_for_flash:
            return None
        if self.window is None or self._is_sliding_window(self.window):
            return flash.branches_of(self.tree, self.window, self.device)
        if self.tree.depth.max() < self.window:  # no path is long enough for the local rule to matter
            return flash.branches_of(self.tree, None, self.device)
        return None

    def split_queries(self, query: Tensor) -> tuple[Tensor, ...]:
        """Splits `[1, heads, nodes, head size]` along the nodes into each block's queries."""
        return query.split([len(block.queries) for block in self.blocks], dim=2)

    def split_keys(self, key: Tensor) -> tuple[Tensor, ...]:
        """Splits keys or values by block. With a single gather and split, the backward pass takes linear time."""
        sizes = [len(block.keys) for block in self.blocks]
        if self.tree.num_cached or sum(sizes) > key.shape[2]:
            key = key.index_select(2, self._gathered_keys.to(key.device))
        return key.split(sizes, dim=2)

    def visible(self, block: Block) -> NDArray[np.bool_]:
        return visible(self.tree, block)

    def bias(self, index: int, like: Tensor, num_sinks: int) -> Tensor:
        """Returns a block's additive mask, `[queries, sinks + keys]`, which is made once for all layers."""
        key = (index, like.dtype, num_sinks)
        if key not in self._biases:
            block = self.blocks[index]
            allowed = to_device(self.visible(block), self.device)
            if self.window is not None:
                query_depth = to_device(self.tree.depth[block.queries], self.device)
                key_depth = to_device(self.tree.depth[block.keys], self.device)
                first = torch.zeros((1, 1), dtype=torch.long, device=self.device)
                allowed = allowed & self.local_rule(first, first, query_depth[:, None], key_depth[None])
            bias = torch.full(allowed.shape, -torch.inf, dtype=like.dtype, device=self.device)
            self._biases[key] = F.pad(bias.masked_fill_(allowed, 0), (num_sinks, 0))
        return self._biases[key].to(like.device)

    def reversed_causal_bias(self, index: int, like: Tensor, num_sinks: int) -> Tensor | None:
        """Returns a causal mask that takes only linear memory, or None unless the block is large and on one path.

        The mask is for the queries in reverse order. Entry `[i, j]` then depends only on `i + j`, so the mask can be a
        view of one vector. Only the CPU's kernel accepts a mask with such strides.
        """
        block = self.blocks[index]
        queries = len(block.queries)
        keys = num_sinks + len(block.keys)
        is_plain = self.window is None or self.tree.depth[block.queries[-1]] < self.window
        is_large = queries * keys > _LARGEST_DENSE_MASK
        if not (is_large and has_cpu_kernels(like.device) and is_plain and is_one_path(self.tree, block)):
            return None
        vector = like.new_zeros(queries + keys - 1)
        vector[keys:] = -torch.inf
        return vector.as_strided((queries, keys), (1, 1))

    def _is_sliding_window(self, window: int) -> bool:
        """Whether `local_rule` is a plain sliding window. It is evaluated on the host, to avoid synchronising."""
        keys = torch.arange(max(int(self.tree.depth.max()), window) + 1, device="cpu")[None]
        queries = keys[0, [window - 1, window, -1], None]
        first = keys[:, :1]
        try:
            seen = self.local_rule(first, first, queries, keys)
        except RuntimeError:  # the rule holds tensors on the device, as the rule for chunked attention does
            return False
        return seen.is_cpu and torch.equal(seen, (keys <= queries) & (keys > queries - window))

    @cached_property
    def _gathered_keys(self) -> Tensor:
        return to_device(np.concatenate([block.keys for block in self.blocks]), self.device)


def obstacle_to_tree(model: nn.Module) -> str | None:
    """Returns why the model cannot take a prefix tree, among the reasons that a short probe might miss."""
    if has_unknown_mixers(model):
        return "some of its layers mix tokens in a way that cannot follow a prefix tree"
    if not compat.can_replace_attention(introspect.transformer_of(model)):
        return "its attention cannot be replaced"
    if getattr(introspect.text_config(model), "attn_temperature_tuning", False):
        return "it scales attention by a token's position in the batch"
    return None


@contextmanager
def tree_inputs(
    model: nn.Module, batch: Batch, kv_cache: KVCache, make_mask: Callable[..., TreeMask] = TreeMask
) -> Iterator[dict[str, Ints]]:
    """Temporarily makes attention and recurrent layers follow this batch's tree, and yields the model's inputs."""
    tree = batch.tree
    assert tree is not None
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, _make_mask)
    configs = introspect.configs_in(model)
    recurrence = TreeRecurrence(model, tree, kv_cache)

    @contextmanager
    def on_tree() -> Iterator[None]:
        with compat.attention_implementation(configs, _NAME), recurrence.patched():
            yield

    masks: list[TreeMask] = []

    def new_mask(*arguments: Any) -> TreeMask:
        masks.append(make_mask(tree, kv_cache, introspect.query_heads_per_key_head(model), *arguments))
        return masks[-1]

    with ExitStack() as stack:
        stack.enter_context(temporarily(_current, new_mask))
        stack.enter_context(patches.also_in_backward(model, on_tree))
        stack.enter_context(unsloth.allowing_length(model, batch.tokens.shape[1]))
        # Without a mask, transformers would synchronise with the device to see whether the position ids restart.
        positions = tree.depth[None, tree.num_cached :]
        yield {"input_ids": batch.tokens, "attention_mask": batch.mask, "position_ids": positions}
        recurrence.check_calls()
        flash.record_micro_batch(had_room=not any(mask.was_too_large_for_flash for mask in masks))


def _make_mask(
    *, mask_function: Callable[..., Tensor], device: torch.device, local_size: int | None = None, **_: Any
) -> TreeMask:
    return _current.get()(torch.device(device), local_size, mask_function)


def _attend(
    module: nn.Module,
    query: Tensor,  # [1, heads, nodes, head size]
    key: Tensor,  # [1, key heads, nodes, head size]
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # [heads], the logits of attention sinks
    **extras: Any,
) -> tuple[Tensor, None]:
    """Attends over the tree: by flash attention where it applies, and otherwise in masked blocks."""
    mask = attention_mask
    if not isinstance(mask, TreeMask | flash.Branches):
        raise Mismatch("its attention makes its own mask")
    if extras.get("position_bias") is not None or (s_aux is not None and softcap is not None):
        raise Mismatch("its attention has a position bias, or both sinks and a soft cap")
    is_plain = softcap is None and s_aux is None and not dropout
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if isinstance(mask, flash.Branches):  # in a compiled layer
        if not is_plain:
            raise Mismatch("flash attention has no soft cap, sinks or dropout")
        return flash.attend(query, key, value, mask, scale), None
    check_length(query.shape[2], len(mask.tree.depth) - mask.tree.num_cached, is_tree=True)
    key, value = mask.kv_cache.extend(mask.tree, (key, value), dim=2)
    # A model that is spread over several GPUs has its mask on the first.
    if is_plain and query.device == mask.device and flash.has_flash(mask.device) and flash.supports(query, key, value):
        if mask.branches is not None:
            return flash.attend(query, key, value, mask.branches, scale), None
        mask.was_too_large_for_flash = not mask.has_room_for_flash
    return _attend_in_blocks(query, key, value, mask, scale, dropout, softcap, s_aux), None


def _attend_in_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: TreeMask,
    scale: float,
    dropout: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    output_dtype = value.dtype
    dtype = _attention_dtype(value)
    num_sinks = 0 if sinks is None else 1
    query = query.to(dtype)
    key = key.to(dtype)
    value = value.to(dtype)
    parts = zip(mask.split_queries(query), mask.split_keys(key), mask.split_keys(value), strict=True)
    attend_block: Callable[..., Tensor] = block_attention.attend
    if softcap is not None:
        attend_block = partial(block_attention.attend_with_softcap, softcap=softcap)
    elif sinks is not None:
        attend_block = partial(block_attention.attend_with_sinks, sinks=sinks)
    outputs = []
    with torch.autocast(query.device.type, enabled=False), without_cudnn_attention(query.device):
        for index, (block_query, block_key, block_value) in enumerate(parts):
            attend = partial(attend_block, key=block_key, value=block_value, scale=scale, dropout=dropout)
            is_causal = mask.blocks[index].causal
            bias = None
            if not is_causal and softcap is None:
                bias = mask.reversed_causal_bias(index, query, num_sinks)
            if is_causal:
                output = attend(block_query, bias=None)
            elif bias is not None:
                output = attend(block_query.flip(2), bias=bias).flip(2)
            else:
                output = attend(block_query, bias=mask.bias(index, query, num_sinks))
            outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1).to(output_dtype)  # [1, nodes, heads, head size]


def _attention_dtype(value: Tensor) -> torch.dtype:
    """Returns at least fp32 on a CPU, where half-precision attention is slower, especially in the backward pass."""
    return torch.promote_types(value.dtype, torch.float32) if has_cpu_kernels(value.device) else value.dtype

"""Attention over a prefix forest, lent to a model for the length of one forward pass.

transformers asks a registered function for each kind of mask and hands the result to each layer's attention
function. Ours returns a `TreeMask`, which is no tensor: code that tries to use it as one fails loudly
instead of letting rows see each other.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from steelyard.batching.blocks import Block, attention_blocks, is_one_path, visible
from steelyard.batching.layouts import PrefixTree
from steelyard.devices import to_device, without_cudnn_attention
from steelyard.model.kernels import flash

_NAME = "steelyard_forest"
# Small blocks waste less on masked pairs; an accelerator would rather have few kernels to launch.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 128, 1024
_LARGEST_DENSE_MASK = 2**18
_CHECKPOINT_ATTRIBUTES = ("_gradient_checkpointing_func", "checkpoint_fn")  # transformers', torch's
_current: ContextVar[tuple[PrefixTree, "Carried"]] = ContextVar("tree")
# For each call of attention, in order, the keys and values that one forest leaves to the next.
Carried = deque[tuple[Tensor, Tensor]]


class TreeMask:
    """Who sees whom in one kind of layer. `local_rule` is the model's own rule for a window or a chunk."""

    def __init__(
        self,
        tree: PrefixTree,
        carried: Carried,
        device: torch.device,
        window: int | None,
        local_rule: Callable[..., Tensor],
    ) -> None:
        self.tree, self.device, self.window, self.local_rule = tree, device, window, local_rule
        self._carried = carried
        self._biases: dict[tuple[int, torch.dtype], Tensor] = {}

    def __getitem__(self, index: Any) -> "TreeMask":
        """Some models slice their mask even when they keep all of it."""
        if not isinstance(index, tuple) or any(part not in (slice(None), slice(0, None)) for part in index):
            raise NotImplementedError("it cuts its attention mask")
        return self

    @cached_property
    def blocks(self) -> list[Block]:
        size = _CPU_BLOCK if self.device.type == "cpu" else _ACCELERATOR_BLOCK
        return attention_blocks(self.tree, size, self.window)

    @cached_property
    def branches(self) -> flash.Branches | None:
        """The mask as flash attention takes it, if it does."""
        if not flash.has_flash(self.device):
            return None
        if self.window is None or self.tree.depth.max() < self.window:
            return flash.branches_of(self.tree, None, self.device)
        return flash.branches_of(self.tree, self.window, self.device) if self._slides(self.window) else None

    def with_carried(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Puts this layer's carried keys and values in front, and leaves those that the next forest needs."""
        if self.tree.carried:
            old_key, old_value = self._carried.popleft()
            key, value = torch.cat([old_key, key], dim=2), torch.cat([old_value, value], dim=2)
        if len(self.tree.kept):
            kept = to_device(self.tree.kept, key.device)
            self._carried.append((key.index_select(2, kept), value.index_select(2, kept)))
        return key, value

    def split_queries(self, query: Tensor) -> tuple[Tensor, ...]:
        """`[1, heads, nodes, width]`, cut along the nodes into the blocks' queries."""
        return query.split([len(block.queries) for block in self.blocks], dim=2)

    def split_keys(self, key: Tensor) -> tuple[Tensor, ...]:
        """The same for keys or values. One gather and one split keep the backward pass linear."""
        sizes = [len(block.keys) for block in self.blocks]
        if self.tree.carried or sum(sizes) > key.shape[2]:
            key = key.index_select(2, self._gathered_keys.to(key.device))
        return key.split(sizes, dim=2)

    def bias(self, index: int, like: Tensor) -> Tensor:
        """A block's additive mask, `[queries, keys]`, made once for all layers."""
        if (index, like.dtype) not in self._biases:
            block = self.blocks[index]
            allowed = to_device(visible(self.tree, block), self.device)
            if self.window is not None:
                depths = (to_device(self.tree.depth[n], self.device) for n in (block.queries, block.keys))
                first = torch.zeros((1, 1), dtype=torch.long, device=self.device)
                allowed = allowed & self.local_rule(first, first, next(depths)[:, None], next(depths)[None])
            bias = torch.full(allowed.shape, -torch.inf, dtype=like.dtype, device=self.device)
            self._biases[index, like.dtype] = bias.masked_fill_(allowed, 0)
        return self._biases[index, like.dtype].to(like.device)

    def reversed_causal_bias(self, index: int, like: Tensor) -> Tensor | None:
        """For a large block on one path: its mask for the queries in reverse order, in linear memory.

        Entry `[i, j]` then depends on `i + j` alone, so the mask is a view of one vector. Only the CPU's kernel reads
        a mask by its strides.
        """
        block = self.blocks[index]
        queries, keys = len(block.queries), len(block.keys)
        is_plain = self.window is None or self.tree.depth[block.queries[-1]] < self.window
        if queries * keys <= _LARGEST_DENSE_MASK or not (like.is_cpu and is_plain and is_one_path(self.tree, block)):
            return None
        vector = like.new_zeros(queries + keys - 1)
        vector[keys:] = -torch.inf
        return vector.as_strided((queries, keys), (1, 1))

    def _slides(self, window: int) -> bool:
        """Whether the model's rule is a plain sliding window. It is asked on the host, which needs no wait."""
        keys = torch.arange(int(self.tree.depth.max()) + 1, device="cpu")[None]
        queries, first = keys[0, [window - 1, window, -1], None], keys[:, :1]
        try:
            seen = self.local_rule(first, first, queries, keys)
        except RuntimeError:  # a rule that holds tensors on the device, as that for chunks does
            return False
        return seen.is_cpu and torch.equal(seen, (keys <= queries) & (keys > queries - window))

    @cached_property
    def _gathered_keys(self) -> Tensor:
        return to_device(np.concatenate([block.keys for block in self.blocks]), self.device)


@contextmanager
def tree_attention_on(model: nn.Module, tree: PrefixTree, carried: Carried) -> Iterator[None]:
    """Inside, `model` reads its one row as `tree`. Afterwards it is as it was."""
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, _make_mask)
    held = (vars(module).get("config") for module in model.modules())
    configs = list({id(config): config for config in held if isinstance(config, PreTrainedConfig)}.values())
    with ExitStack() as stack:
        stack.callback(_current.reset, _current.set((tree, carried)))
        stack.enter_context(_switched(configs))
        # A checkpointed layer runs again during the backward pass, when this context is long closed.
        for attributes in map(vars, model.modules()):
            for name in _CHECKPOINT_ATTRIBUTES:
                if name in attributes:
                    stack.callback(attributes.__setitem__, name, attributes[name])
                    attributes[name] = partial(_checkpoint_switched, attributes[name], configs)
        yield


@contextmanager
def _switched(configs: list[PreTrainedConfig]) -> Iterator[None]:
    # The public setter would also overwrite sub-configs that have another implementation.
    originals = [config._attn_implementation for config in configs]
    for config in configs:
        config._attn_implementation_internal = _NAME
    try:
        yield
    finally:
        for config, original in zip(configs, originals, strict=True):
            config._attn_implementation_internal = original


def _checkpoint_switched(
    checkpoint: Callable[..., Any],
    configs: list[PreTrainedConfig],
    layer: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    return checkpoint(_switched(configs)(layer), *args, **kwargs)


def _make_mask(
    *, mask_function: Callable[..., Tensor], device: torch.device, local_size: int | None = None, **_: Any
) -> TreeMask:
    return TreeMask(*_current.get(), torch.device(device), local_size, mask_function)


def _attend(
    module: nn.Module,
    query: Tensor,  # [1, heads, nodes, width]
    key: Tensor,  # [1, key heads, nodes, width]
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    mask = attention_mask
    if not isinstance(mask, TreeMask | flash.Branches):
        raise NotImplementedError("its attention makes a mask of its own")
    if any(extras.get(name) is not None for name in ("s_aux", "position_bias")):
        raise NotImplementedError("its attention has sinks or a position bias")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if isinstance(mask, flash.Branches):  # in a compiled layer
        if softcap is not None:
            raise NotImplementedError("flash attention has no soft cap")
        return flash.attend(query, key, value, mask, scale, dropout), None
    key, value = mask.with_carried(key, value)
    # A model that is spread over several GPUs has its mask on the first.
    branches = mask.branches if softcap is None and query.device == mask.device else None
    if branches is not None and flash.takes(query, key, value, dropout):
        return flash.attend(query, key, value, branches, scale, dropout), None
    return _attend_in_blocks(query, key, value, mask, scale, dropout, softcap), None


def _attend_in_blocks(
    query: Tensor, key: Tensor, value: Tensor, mask: TreeMask, scale: float, dropout: float, softcap: float | None
) -> Tensor:
    device, output_dtype = query.device.type, value.dtype
    # A CPU's half-precision attention is slower than its fp32 one, by far in the backward pass.
    dtype = torch.promote_types(output_dtype, torch.float32) if device == "cpu" else output_dtype
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    parts = zip(mask.split_queries(query), mask.split_keys(key), mask.split_keys(value), strict=True)
    outputs = []
    with torch.autocast(device, enabled=False), without_cudnn_attention(query.device):
        for index, (block_query, block_key, block_value) in enumerate(parts):
            attend = partial(
                _attend_block, key=block_key, value=block_value, scale=scale, dropout=dropout, softcap=softcap
            )
            if mask.blocks[index].causal and softcap is None:
                output = attend(block_query, bias=None)
            elif (bias := mask.reversed_causal_bias(index, query)) is not None:
                output = attend(block_query.flip(2), bias=bias).flip(2)
            else:
                output = attend(block_query, bias=mask.bias(index, query))
            outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1).to(output_dtype)  # [1, nodes, heads, width]


def _attend_block(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, dropout: float, softcap: float | None
) -> Tensor:
    groups = query.shape[1] // key.shape[1]
    # Accelerators' fast kernels take grouped heads only in some cases, and fall back to the slowest one.
    if groups > 1 and (softcap is not None or query.device.type != "cpu"):
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    if softcap is None:
        grouped = query.shape[1] != key.shape[1]
        return F.scaled_dot_product_attention(
            query, key, value, bias, dropout, is_causal=bias is None, scale=scale, enable_gqa=grouped
        )
    assert bias is not None
    scores = torch.tanh(query @ key.mT * (scale / softcap)) * softcap + bias
    attention = scores.softmax(dim=-1, dtype=torch.promote_types(scores.dtype, torch.float32))
    return F.dropout(attention.to(value.dtype), dropout) @ value

"""A prefix tree's attention as one call of PyTorch's variable-length flash kernel.

Each branch is a sequence. Its queries are its nodes, and its keys are the whole path from the root, so the kernel's
causal mask, which lines up the last query with the last key, is the tree's mask.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from steelyard import compat
from steelyard.batching.blocks import branch_offsets, branch_paths
from steelyard.batching.layouts import PrefixTree
from steelyard.devices import HALF_DTYPES, to_device
from steelyard.logging import cache_with_warnings
from steelyard.model.verify import KERNEL_TOLERANCE, assert_close, verify_kernel

# Many short branches on a long prefix would each need a copy of it. Past both limits, masked blocks are faster.
_MAX_KEYS, _MAX_KEYS_PER_NODE = 2**16, 4


class Branches(NamedTuple):
    """A prefix tree as the kernel takes it. It holds only tensors, so that one compiled layer serves every tree."""

    query_starts: Tensor  # [branches + 1], int32
    key_starts: Tensor  # [branches + 1], int32, into `keys`
    keys: Tensor  # the nodes of each branch's path, one path after another
    limits: Tensor  # on the host: the most queries and keys of a branch, and how far back a query sees or -1


def has_flash(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def branches_of(tree: PrefixTree, window: int | None, device: torch.device) -> Branches | None:
    """Returns the tree's branches, or None if there are too many. A `window` counts the query itself."""
    offsets = branch_offsets(tree)
    # A branch sees every node before its end, except those whose subtrees end before it starts.
    key_counts = offsets[1:] - np.searchsorted(np.sort(tree.subtree_end), offsets[:-1], side="right")
    if key_counts.sum() > max(_MAX_KEYS, _MAX_KEYS_PER_NODE * len(tree.depth)):
        return None
    # Told of one query at most, the kernel takes a path that is meant for decoding.
    limits = [max(np.diff(offsets).max(), 2), max(key_counts.max(), 2), -1 if window is None else window - 1]
    return Branches(
        to_device(offsets - tree.num_cached, device, torch.int32),
        to_device(np.cumsum([0, *key_counts]), device, torch.int32),
        to_device(np.concatenate(branch_paths(tree)), device),
        torch.tensor(limits, device="cpu"),
    )


def supports(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> bool:
    """Whether the kernel takes heads of this shape and dtype, and has been verified on them."""
    heads, head_size = query.shape[1], query.shape[3]
    if value.dtype not in HALF_DTYPES.values() or value.shape[3] != head_size or head_size % 8 or head_size > 256:
        return False
    return _verify(value.device, value.dtype, heads, key.shape[1], head_size, dropout > 0)


def attend(query: Tensor, key: Tensor, value: Tensor, branches: Branches, scale: float, dropout: float) -> Tensor:
    """Attends from `[1, heads, nodes, head size]` to `[1, nodes, heads, head size]`. Keys include cached nodes."""
    query, key, value = (part.squeeze(0).transpose(0, 1).to(value.dtype) for part in (query, key, value))
    return _forward(query, key, value, *branches, scale, dropout)[0].unsqueeze(0)


# A custom operator, because torch's `varlen_attn` has no dropout and would keep the gathered keys.
@torch.library.custom_op("steelyard::branch_attention", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def _forward(
    query: Tensor,  # [nodes, heads, head size]
    key: Tensor,
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    keys: Tensor,
    limits: Tensor,
    scale: float,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    max_queries, max_keys, window_left = limits.tolist()
    parts = (query.contiguous(), key.index_select(0, keys), value.index_select(0, keys))
    output, logsumexp, random_state, *_ = compat.flash_attention_forward(
        *parts, query_starts, key_starts, max_queries, max_keys, dropout, True, False, **_options(scale, window_left)
    )
    return output, logsumexp, random_state.view(torch.int64)


@torch.library.custom_op("steelyard::branch_attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    keys: Tensor,
    limits: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    random_state: Tensor,
    scale: float,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    max_queries, max_keys, window_left = limits.tolist()
    parts = (grad.contiguous(), query.contiguous(), key.index_select(0, keys), value.index_select(0, keys))
    layout = (query_starts, key_starts, max_queries, max_keys)
    state = (random_state.view(torch.uint64), random_state.new_empty((), dtype=torch.uint64))
    grad_query, *grad_copies = compat.flash_attention_backward(
        *parts, output, logsumexp, *layout, dropout, True, *state, **_options(scale, window_left)
    )
    # A shared key gets a term from each branch, too many to add up in half precision.
    grad_key, grad_value = (
        key.new_zeros(key.shape, dtype=torch.float32).index_add_(0, keys, copies.float()).to(key.dtype)
        for copies in grad_copies
    )
    return grad_query, grad_key, grad_value


def _options(scale: float, window_left: int) -> dict[str, Any]:
    return {"scale": scale, "window_size_left": window_left, "window_size_right": 0}


@_forward.register_fake
def _forward_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    logsumexp = query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)
    return query.new_empty(query.shape), logsumexp, query.new_empty(2, dtype=torch.int64)


@_backward.register_fake
def _backward_shapes(grad: Tensor, query: Tensor, key: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), key.new_empty(key.shape)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:-2], *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.numbers = inputs[-2:]


def _gradients(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    return *_backward(grad, *ctx.saved_tensors, *ctx.numbers), *[None] * 6


_forward.register_autograd(_gradients, setup_context=_save_for_backward)


@cache_with_warnings
def _verify(
    device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, head_size: int, dropout: bool
) -> bool:
    # A trunk of 140 nodes with branches of 150 and 3, then a tree of 7: longer and shorter than the kernel's tiles.
    depth = np.concatenate([np.arange(290), np.arange(140, 143), np.arange(7)])
    tree = PrefixTree(depth, np.repeat([293, 290, 293, 300], [140, 150, 3, 7]), [0, 290, 293], 0, depth[:0])

    def check_window(window: int | None) -> None:
        generator = torch.Generator().manual_seed(0)
        grad, *parts = (
            torch.randn(1, count, len(depth), head_size, generator=generator, device="cpu").to(device, dtype)
            for count in (heads, heads, key_heads, key_heads)
        )
        query, key, value = (part.requires_grad_() for part in parts)
        branches = branches_of(tree, window, device)
        assert branches is not None
        if dropout:  # its random mask cannot be compared, but some GPUs refuse it for wide heads
            attend(query, key, value, branches, 0.1, 0.5).sum().backward()
        actual = attend(query, key, value, branches, 0.1, 0.0).transpose(1, 2)
        expected = _dense(query, key, value, tree, window, 0.1)
        actual_grads = torch.autograd.grad(actual, parts, grad.to(actual))
        expected_grads = torch.autograd.grad(expected, parts, grad.to(expected))
        assert_close([actual, *actual_grads], [expected, *expected_grads], KERNEL_TOLERANCE[dtype])

    def check() -> None:
        check_window(None)
        check_window(5)

    with torch.autocast(device.type, enabled=False):
        return verify_kernel("flash attention", check, device)


def _dense(query: Tensor, key: Tensor, value: Tensor, tree: PrefixTree, window: int | None, scale: float) -> Tensor:
    nodes = np.arange(len(tree.depth))
    allowed = (nodes <= nodes[:, None]) & (nodes[:, None] < tree.subtree_end)
    allowed &= tree.depth[:, None] - tree.depth < (window or len(nodes))
    key, value = (part.float().repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
    scores = (query.float() @ key.mT * scale).masked_fill(~to_device(allowed, query.device), -torch.inf)
    return scores.softmax(dim=-1) @ value

"""A forest's attention as one call of PyTorch's variable-length flash kernel.

Each branch is a sequence. Its queries are its own nodes, and its keys are the whole path from the root, so the
kernel's causal mask, which lines up the last query with the last key, is the forest's mask.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from steelyard.batching.blocks import branch_borders, branch_paths
from steelyard.batching.layouts import PrefixTree
from steelyard.devices import HALF_DTYPES, to_device
from steelyard.logging import cache_with_warnings
from steelyard.model.verify import TOLERANCE, close, proves

# Many short branches on a long prefix would each read a copy of it. Past both limits, masked blocks are faster.
_MOST_KEYS, _MOST_KEYS_PER_NODE = 2**16, 4


class Branches(NamedTuple):
    """A forest as the kernel takes it. It holds only tensors, so that a compiled layer serves every forest."""

    query_starts: Tensor  # [branches + 1], int32
    key_starts: Tensor  # [branches + 1], int32, into `keys`
    keys: Tensor  # the nodes of each branch's path, one path after another
    limits: Tensor  # on the host: the most queries and keys of a branch, and how far back a query sees or -1


def has_flash(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def branches_of(tree: PrefixTree, window: int | None, device: torch.device) -> Branches | None:
    """None for a forest that is too bushy. With a `window`, a query sees that many keys, itself included."""
    borders = branch_borders(tree)
    # A branch sees every node before its end, except those whose subtrees end before it starts.
    key_counts = borders[1:] - np.searchsorted(np.sort(tree.reach), borders[:-1], side="right")
    if key_counts.sum() > max(_MOST_KEYS, _MOST_KEYS_PER_NODE * len(tree.depth)):
        return None
    # Told of one query at most, the kernel takes a path that is meant for decoding.
    limits = [max(np.diff(borders).max(), 2), max(key_counts.max(), 2), -1 if window is None else window - 1]
    return Branches(
        to_device(borders - tree.carried, device, torch.int32),
        to_device(np.cumsum([0, *key_counts]), device, torch.int32),
        to_device(np.concatenate(branch_paths(tree)), device),
        torch.tensor(limits, device="cpu"),
    )


def takes(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> bool:
    """Whether the kernel is made for such heads, and has proved itself on them."""
    heads, width = query.shape[1], query.shape[3]
    fits = value.dtype in HALF_DTYPES.values() and value.shape[3] == width and width % 8 == 0 and width <= 256
    return fits and _proven(value.device, value.dtype, heads, key.shape[1], width, dropout > 0)


def attend(query: Tensor, key: Tensor, value: Tensor, branches: Branches, scale: float, dropout: float) -> Tensor:
    """From `[1, heads, nodes, width]` to `[1, nodes, heads, width]`. Only keys and values include carried nodes."""
    query, key, value = (part.squeeze(0).transpose(0, 1).to(value.dtype) for part in (query, key, value))
    return _forward(query, key, value, *branches, scale, dropout)[0].unsqueeze(0)


# An operator of its own, because torch's `varlen_attn` has no dropout and would keep the gathered keys.
@torch.library.custom_op("steelyard::branch_attention", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def _forward(
    query: Tensor,  # [nodes, heads, width]
    key: Tensor,
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    keys: Tensor,
    limits: Tensor,
    scale: float,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    most_queries, most_keys, back = limits.tolist()
    parts = (query.contiguous(), key.index_select(0, keys), value.index_select(0, keys))
    output, log_sums, random_state, *_ = torch.ops.aten._flash_attention_forward(
        *parts, query_starts, key_starts, most_queries, most_keys, dropout, True, False, **_options(scale, back)
    )
    return output, log_sums, random_state.view(torch.int64)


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
    log_sums: Tensor,
    random_state: Tensor,
    scale: float,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    most_queries, most_keys, back = limits.tolist()
    parts = (grad.contiguous(), query.contiguous(), key.index_select(0, keys), value.index_select(0, keys))
    layout = (query_starts, key_starts, most_queries, most_keys)
    state = (random_state.view(torch.uint64), random_state.new_empty((), dtype=torch.uint64))
    grad_query, *grad_copies = torch.ops.aten._flash_attention_backward(
        *parts, output, log_sums, *layout, dropout, True, *state, **_options(scale, back)
    )
    # A shared key gets a term from each branch, too many to add up in half precision.
    grad_key, grad_value = (
        key.new_zeros(key.shape, dtype=torch.float32).index_add_(0, keys, copies.float()).to(key.dtype)
        for copies in grad_copies
    )
    return grad_query, grad_key, grad_value


def _options(scale: float, back: int) -> dict[str, Any]:
    return {"scale": scale, "window_size_left": back, "window_size_right": 0}


@_forward.register_fake
def _forward_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    log_sums = query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)
    return query.new_empty(query.shape), log_sums, query.new_empty(2, dtype=torch.int64)


@_backward.register_fake
def _backward_shapes(grad: Tensor, query: Tensor, key: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), key.new_empty(key.shape)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:-2], *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.numbers = inputs[-2:]


def _gradients(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    return *_backward(grad, *ctx.saved_tensors, *ctx.numbers), *[None] * 6


_forward.register_autograd(_gradients, setup_context=_keep)


@cache_with_warnings
def _proven(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, width: int, dropout: bool) -> bool:
    # A trunk of 140 nodes with branches of 150 and 3, then a tree of 7: longer and shorter than the kernel's tiles.
    depth = np.concatenate([np.arange(290), np.arange(140, 143), np.arange(7)])
    tree = PrefixTree(depth, np.repeat([293, 290, 293, 300], [140, 150, 3, 7]), [0, 290, 293], 0, depth[:0])

    def agrees(window: int | None) -> bool:
        draws = torch.Generator().manual_seed(0)
        grad, *parts = (
            torch.randn(1, count, len(depth), width, generator=draws, device="cpu").to(device, dtype).requires_grad_()
            for count in (heads, heads, key_heads, key_heads)
        )
        query, key, value = parts
        branches = branches_of(tree, window, device)
        assert branches is not None
        if dropout:  # its draws cannot be compared, but some GPUs refuse it for wide heads
            attend(query, key, value, branches, 0.1, 0.5).sum().backward()
        actual = attend(query, key, value, branches, 0.1, 0.0).transpose(1, 2)
        expected = _dense(query, key, value, tree, window, 0.1)
        results = ([output, *torch.autograd.grad(output, parts, grad.to(output))] for output in (actual, expected))
        return close(next(results), next(results), TOLERANCE[dtype])

    with torch.autocast(device.type, enabled=False):
        return proves("flash attention", lambda: agrees(None) and agrees(5), device)


def _dense(query: Tensor, key: Tensor, value: Tensor, tree: PrefixTree, window: int | None, scale: float) -> Tensor:
    nodes = np.arange(len(tree.depth))
    seen = (nodes <= nodes[:, None]) & (nodes[:, None] < tree.reach)
    seen &= tree.depth[:, None] - tree.depth < (window or len(nodes))
    key, value = (part.float().repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
    scores = (query.float() @ key.mT * scale).masked_fill(~to_device(seen, query.device), -torch.inf)
    return scores.softmax(dim=-1) @ value

"""A prefix tree's attention as one call of PyTorch's variable-length flash kernel, `varlen_attn`.

Each branch is a sequence. Its queries are its nodes, and its keys are the whole path from the root, so the kernel's
causal mask, which lines up the last query with the last key, is the tree's mask.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

from steelyard import compat
from steelyard.batching.blocks import branch_offsets, branch_paths
from steelyard.batching.layouts import PrefixTree
from steelyard.devices import HALF_DTYPES, to_device, without_cudnn_attention
from steelyard.example import Ints
from steelyard.logging import cache_with_warnings, temporarily, warn
from steelyard.model import introspect
from steelyard.model.forward.verify import KERNEL_TOLERANCE, assert_close, verify_kernel
from steelyard.settings.fast_paths import is_on

# Each branch needs a copy of the keys of its prefix. Without gradients, `_MAX_KEYS` keys are always allowed. With
# gradients, the copies of every layer are kept for the backward pass, so only the limit for each node applies.
_MAX_KEYS = 2**16
_MAX_KEYS_PER_NODE = 4
_MAX_HEAD_SIZE = 256
_had_room: ContextVar[Counter[bool] | None] = ContextVar("had_room", default=None)


class Branches(NamedTuple):
    """A prefix tree as the kernel takes it. What varies is in tensors, so that one compiled layer serves every tree."""

    query_starts: Tensor  # [branches + 1], int32
    key_starts: Tensor  # [branches + 1], int32, into `keys`
    keys: Tensor  # the nodes of each branch's path, one path after another
    # These two are empty. Each carries a number in its shape, which a compiled layer can treat as dynamic.
    most_queries: Tensor  # [the most queries of a branch, 0]
    most_keys: Tensor  # [the most keys of a branch, 0]
    window_left: int  # how far back a query sees, or -1


def has_flash(device: torch.device) -> bool:
    if not is_on("flash_attention") or device.type != "cuda":
        return False
    # Some builds of torch for Windows lack the kernel.
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


def suits(model: nn.Module) -> bool:
    """Whether the kernel can train this model. It supports no soft cap, attention sinks or attention dropout."""
    config = introspect.text_config(model)
    if any(getattr(config, name, 0) for name in ("attn_logit_softcapping", "attention_dropout", "attn_pdrop")):
        return False
    return not any(hasattr(module, "sinks") for module in model.modules())


def has_room(tree: PrefixTree, keys_in_blocks: Callable[[], int]) -> bool:
    """Whether the branches' copies of the keys are few, or no more than masked blocks would make in their place."""
    always_allowed = _MAX_KEYS_PER_NODE * len(tree.depth)
    if not torch.is_grad_enabled():
        always_allowed = max(always_allowed, _MAX_KEYS)
    keys = int(_key_counts(tree).sum())
    return keys <= always_allowed or keys <= keys_in_blocks()


def _key_counts(tree: PrefixTree) -> Ints:
    offsets = branch_offsets(tree)
    # A branch sees every node before its end, except those whose subtrees end before it starts.
    return offsets[1:] - np.searchsorted(np.sort(tree.subtree_end), offsets[:-1], side="right")


@contextmanager
def reporting_fallbacks() -> Iterator[None]:
    """Says at the end of a run how many of its micro-batches had too many branches for the kernel."""
    counts: Counter[bool] = Counter()
    with temporarily(_had_room, counts):
        yield
    if counts[False]:
        warn(
            f"{counts[False]:,} of {counts.total():,} micro-batches had too many branches for flash attention. They "
            "ran in masked blocks, which take less memory there and are never compiled."
        )


def record_micro_batch(*, had_room: bool) -> None:
    """Records for `reporting_fallbacks` whether a training micro-batch had few enough branches for the kernel."""
    counts = _had_room.get()
    if counts is not None and torch.is_grad_enabled():
        counts[had_room] += 1


def branches_of(tree: PrefixTree, window: int | None, device: torch.device) -> Branches:
    """Returns the tree's branches. A `window` counts the query itself."""
    offsets = branch_offsets(tree)
    key_counts = _key_counts(tree)
    return Branches(
        to_device(offsets - tree.num_cached, device, torch.int32),
        to_device(np.cumsum([0, *key_counts]), device, torch.int32),
        to_device(np.concatenate(branch_paths(tree)), device),
        # The counts are at least 2, because with a maximum of one query the kernel takes a path meant for decoding.
        torch.empty(max(np.diff(offsets).max(), 2), 0, device=device),
        torch.empty(max(key_counts.max(), 2), 0, device=device),
        -1 if window is None else window - 1,
    )


def supports(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the kernel takes heads of this shape and dtype, and has been verified on them."""
    _, heads, _, head_size = query.shape
    is_supported_size = value.shape[3] == head_size and head_size % 8 == 0 and head_size <= _MAX_HEAD_SIZE
    if value.dtype not in HALF_DTYPES.values() or not is_supported_size:
        return False
    return compat.is_fake(value) or _verify(value.device, value.dtype, heads, key.shape[1], head_size)


def attend(query: Tensor, key: Tensor, value: Tensor, branches: Branches, scale: float) -> Tensor:
    """Attends from `[1, heads, nodes, head size]` to `[1, nodes, heads, head size]`. Keys include cached nodes."""
    dtype = value.dtype
    query = query.squeeze(0).transpose(0, 1)
    key = key.squeeze(0).transpose(0, 1)
    value = value.squeeze(0).transpose(0, 1)
    # A shared key's gradient gets a term from each branch, which is too many to add up in half precision.
    key = key.float().index_select(0, branches.keys).to(dtype)
    value = value.float().index_select(0, branches.keys).to(dtype)
    # A compiled graph cannot turn cuDNN off. It runs only in training steps, which have turned it off already.
    with nullcontext() if torch.compiler.is_compiling() else without_cudnn_attention(query.device):
        output = varlen_attn(
            query.to(dtype).contiguous(),
            key,
            value,
            branches.query_starts,
            branches.key_starts,
            len(branches.most_queries),
            len(branches.most_keys),
            scale=scale,
            window_size=(branches.window_left, 0),
            **compat.VARLEN_GQA,
        )
    assert isinstance(output, Tensor)
    return output.unsqueeze(0)


@cache_with_warnings
def _verify(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, head_size: int) -> bool:
    # A trunk of 140 nodes with branches of 150 and 3, then a tree of 7: longer and shorter than the kernel's tiles.
    depth = np.concatenate([np.arange(290), np.arange(140, 143), np.arange(7)])
    tree = PrefixTree(depth, np.repeat([293, 290, 293, 300], [140, 150, 3, 7]), [0, 290, 293], 0, depth[:0])

    def check_window(window: int | None) -> None:
        generator = torch.Generator().manual_seed(0)

        def random(num_heads: int) -> Tensor:
            return torch.randn(1, num_heads, len(depth), head_size, generator=generator, device="cpu").to(device, dtype)

        grad = random(heads)
        query = random(heads).requires_grad_()
        key = random(key_heads).requires_grad_()
        value = random(key_heads).requires_grad_()
        parts = (query, key, value)
        branches = branches_of(tree, window, device)
        actual = attend(query, key, value, branches, 0.1).transpose(1, 2)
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
    groups = query.shape[1] // key.shape[1]
    key = key.float().repeat_interleave(groups, dim=1)
    value = value.float().repeat_interleave(groups, dim=1)
    scores = (query.float() @ key.mT * scale).masked_fill(~to_device(allowed, query.device), -torch.inf)
    return scores.softmax(dim=-1) @ value

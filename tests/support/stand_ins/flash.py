"""A dense stand-in for PyTorch's flash attention kernel, which has no CPU version, and a record of its calls."""

from contextlib import contextmanager
from itertools import pairwise
from unittest.mock import patch

import torch

from steelyard.model.kernels import flash


def attention_weights(query, key, query_starts, key_starts, scale, window_size_left, window_size_right, **_):
    """`[heads, queries, keys]`. In each sequence the last query lines up with the last key."""
    seen = torch.zeros(len(query), len(key), dtype=torch.bool)
    for (q0, q1), (k0, k1) in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        ahead = torch.arange(k0 - k1, 0) - torch.arange(q0 - q1, 0)[:, None]
        seen[q0:q1, k0:k1] = (ahead <= window_size_right) & ((window_size_left < 0) | (-ahead <= window_size_left))
    return (torch.einsum("qhw,khw->hqk", query, key) * scale).masked_fill(~seen, -torch.inf).softmax(-1)


def upcast(query, key, value):
    return query.float(), *(part.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))


@contextmanager
def dense_flash_kernel():
    """Gives the CPU the kernel, and yields the number of queries of each call."""
    calls = []

    def forward(query, key, value, query_starts, key_starts, max_queries, max_keys, *_, **options):
        assert query_starts.diff().max() <= max_queries
        assert key_starts.diff().max() <= max_keys
        calls.append(len(query))
        q, k, v = upcast(query, key, value)
        with torch.autocast("cpu", enabled=False):
            output = torch.einsum("hqk,khw->qhw", attention_weights(q, k, query_starts, key_starts, **options), v)
        state = torch.zeros(2, dtype=torch.uint64)
        return output.to(query.dtype).contiguous(), q.new_zeros(q.shape[1], len(q)), state, state, state

    def backward(grad, query, key, value, output, logsumexp, query_starts, key_starts, *_, **options):
        (q, k, v), grad = upcast(query, key, value), grad.float()
        p = attention_weights(q, k, query_starts, key_starts, **options)
        dp = torch.einsum("qhw,khw->hqk", grad, v)
        ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * options["scale"]
        dk, dv = (
            torch.einsum("hqk,qhw->khw", *x).unflatten(1, (key.shape[1], -1)).sum(2) for x in ((ds, q), (p, grad))
        )
        return tuple(x.to(query.dtype).contiguous() for x in (torch.einsum("hqk,khw->qhw", ds, k), dk, dv))

    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
    try:
        yield calls
    finally:
        library._destroy()
        flash._verify.cache_clear()


@contextmanager
def real_flash_kernel():
    """Leaves a GPU its own kernel, and yields the shape of the queries of each call."""
    calls = []
    attend = flash.attend

    def recording(query, *rest):
        calls.append(query.shape)
        return attend(query, *rest)

    with patch.object(flash, "attend", recording):
        yield calls

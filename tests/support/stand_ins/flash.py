"""A dense stand-in for PyTorch's flash attention kernel, which has no CPU version, and a record of its calls."""

from contextlib import contextmanager
from itertools import pairwise
from unittest.mock import patch

import torch

from steelyard.model.kernels import flash


def attention_weights(query, key, query_starts, key_starts, scale, window_size_left, window_size_right, **_):
    """Returns `[heads, queries, keys]`. In each sequence the last query lines up with the last key."""
    visible = torch.zeros(len(query), len(key), dtype=torch.bool)
    query_spans = pairwise(query_starts.tolist())
    key_spans = pairwise(key_starts.tolist())
    for (query_start, query_end), (key_start, key_end) in zip(query_spans, key_spans, strict=True):
        # How far each key is ahead of each query: [queries, keys]
        ahead = torch.arange(key_start - key_end, 0) - torch.arange(query_start - query_end, 0)[:, None]
        in_window = ahead <= window_size_right
        if window_size_left >= 0:
            in_window &= -ahead <= window_size_left
        visible[query_start:query_end, key_start:key_end] = in_window
    scores = torch.einsum("qhw,khw->hqk", query, key) * scale
    return scores.masked_fill(~visible, -torch.inf).softmax(-1)


def upcast(query, key, value):
    """Converts to fp32, and repeats the key and value heads so that each query head has its own."""
    group_size = query.shape[1] // key.shape[1]
    key = key.float().repeat_interleave(group_size, 1)
    value = value.float().repeat_interleave(group_size, 1)
    return query.float(), key, value


@contextmanager
def dense_flash_kernel():
    """Registers the stand-in for the CPU, and yields a list that gets the number of queries of each call."""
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
        q, k, v = upcast(query, key, value)
        grad = grad.float()
        weights = attention_weights(q, k, query_starts, key_starts, **options)
        grad_weights = torch.einsum("qhw,khw->hqk", grad, v)
        grad_scores = weights * (grad_weights - (weights * grad_weights).sum(-1, keepdim=True)) * options["scale"]
        grad_query = torch.einsum("hqk,khw->qhw", grad_scores, k)
        # A key or value head gets the sum over the query heads that share it.
        groups = (key.shape[1], -1)
        grad_key = torch.einsum("hqk,qhw->khw", grad_scores, q).unflatten(1, groups).sum(2)
        grad_value = torch.einsum("hqk,qhw->khw", weights, grad).unflatten(1, groups).sum(2)
        return tuple(part.to(query.dtype).contiguous() for part in (grad_query, grad_key, grad_value))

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
    """Uses the GPU's real kernel, and yields a list that gets the shape of the queries of each call."""
    calls = []
    attend = flash.attend

    def recording(query, *rest):
        calls.append(query.shape)
        return attend(query, *rest)

    with patch.object(flash, "attend", recording):
        yield calls

"""Attention for one block of a prefix tree: plain, with a soft cap, or with sinks.

Queries are `[1, heads, queries, head size]`, and keys and values `[1, key heads, keys, head size]`. The last keys are
those of the queries themselves. `bias` is an additive mask, `[queries, keys]`, or None for a plain causal block.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from steelyard.devices import checkpoint_options, has_cpu_kernels
from steelyard.model.unsloth import torch_checkpoint

# How many attention scores exist at once under a soft cap. An accelerator is faster with fewer kernel launches.
_CPU_SCORES = 2**20
_ACCELERATOR_SCORES = 2**25


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, dropout: float) -> Tensor:
    groups = query.shape[1] // key.shape[1]
    # A CPU's backward pass gives whole key heads to each thread, so it needs a multiple of the number of threads.
    leaves_threads_idle = query.requires_grad and key.shape[1] % torch.get_num_threads() != 0
    # An accelerator's fast kernels take grouped heads only in some cases. Otherwise the slowest kernel would run.
    if groups > 1 and (leaves_threads_idle or not has_cpu_kernels(query.device)):
        key = key.repeat_interleave(groups, dim=1)
        value = value.repeat_interleave(groups, dim=1)
    grouped = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(
        query, key, value, bias, dropout, is_causal=bias is None, scale=scale, enable_gqa=grouped
    )


def attend_with_softcap(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, dropout: float, softcap: float
) -> Tensor:
    """Attends with capped scores, which no fused kernel of PyTorch's computes.

    The queries go in chunks, and the backward pass computes each chunk's scores again, so that memory stays linear.
    """
    _, heads, num_queries, _ = query.shape
    num_keys = key.shape[2]
    max_scores = _CPU_SCORES if has_cpu_kernels(query.device) else _ACCELERATOR_SCORES
    size = max(max_scores // (heads * num_keys), 1)
    attend_chunk = partial(_capped_attention, scale=scale, dropout=dropout, softcap=softcap)
    if torch.is_grad_enabled():
        options = checkpoint_options(query.device)
        attend_chunk = partial(torch_checkpoint(), attend_chunk, preserve_rng_state=dropout > 0, **options)
    outputs = []
    for start, chunk in zip(range(0, num_queries, size), query.split(size, dim=2), strict=True):
        stop = start + chunk.shape[2]
        seen = num_keys - num_queries + stop  # no query sees a key after its own
        chunk_bias = None if bias is None else bias[start:stop, :seen]
        outputs.append(attend_chunk(chunk, key[:, :, :seen], value[:, :, :seen], chunk_bias))
    return torch.cat(outputs, dim=2)


def _capped_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *, scale: float, dropout: float, softcap: float
) -> Tensor:
    groups = query.shape[1] // key.shape[1]
    key = key.repeat_interleave(groups, dim=1)
    value = value.repeat_interleave(groups, dim=1)
    if bias is None:
        num_queries = query.shape[2]
        num_keys = key.shape[2]
        bias = query.new_full((num_queries, num_keys), -torch.inf).triu(num_keys - num_queries + 1)
    scores = torch.tanh(query @ key.mT * (scale / softcap)) * softcap + bias
    attention = scores.softmax(dim=-1, dtype=torch.promote_types(scores.dtype, torch.float32))
    return F.dropout(attention.to(value.dtype), dropout) @ value


def attend_with_sinks(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, dropout: float, sinks: Tensor
) -> Tensor:
    """Attends with each head's sink as a first key whose value is 0.

    An extra dimension of each head carries the sink's logit. If the logit were in the mask, the mask would need a
    gradient, which only the slowest kernel computes.
    """
    size = value.shape[-1]
    num_queries = query.shape[2]
    extra = 8  # one dimension would do, but kernels need a head size that is a multiple of 8
    sink_logits = F.pad((sinks / scale).to(query)[None, :, None, None], (0, extra - 1))
    query = torch.cat([query, sink_logits.expand(-1, -1, num_queries, -1)], dim=-1)
    key = F.pad(key, (0, extra, 1, 0))
    value = F.pad(value, (0, extra, 1, 0))
    key[:, :, 0, -extra] = 1
    if bias is None:  # a causal mask needs a query for each key
        query = F.pad(query, (0, 0, 1, 0))
    return attend(query, key, value, bias, scale, dropout)[:, :, -num_queries:, :size]

# mypy: ignore-errors
"""The LM head's softmax and its gradient as one Triton kernel. Importing this needs Triton.

The kernel is written by hand, because `torch.compile` would add many seconds to the first call of `sy.loss`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 8192
_WARPS = 16


def softmax_in_place(
    logits: Tensor,  # [targets, columns], contiguous; columns past `vocab_size` are padding
    bias: Tensor | None,
    targets: Tensor,
    vocab_size: int,
    scale: float,
    cap: float | None,
    grad_scale: float | None,
) -> tuple[Tensor, Tensor]:
    """Returns the log-odds and `is_argmax`. With a `grad_scale`, overwrites `logits` with their scaled gradient."""
    log_odds = logits.new_empty(len(logits), dtype=torch.float32)
    is_argmax = logits.new_empty(len(logits), dtype=torch.bool)
    tensors = (logits, None if bias is None else bias.contiguous(), targets.contiguous(), log_odds, is_argmax)
    numbers = (logits.shape[1], vocab_size, float(scale), None if cap is None else float(cap), grad_scale)
    with torch.cuda.device_of(logits):
        _row[(len(logits),)](*tensors, *numbers, block=_BLOCK, num_warps=_WARPS)
    return log_odds, is_argmax


@triton.jit
def _scores(
    logits: tl.tensor, bias: tl.tensor, at: tl.tensor, vocab_size: tl.tensor, scale: tl.tensor, cap: tl.tensor
) -> tl.tensor:
    scores = logits.to(tl.float32)
    if bias is not None:
        scores += tl.load(bias + at, at < vocab_size, 0.0).to(tl.float32)
    scores *= scale
    if cap is not None:
        scores = cap * (2 * tl.sigmoid(scores * (2 / cap)) - 1)  # cap * tanh(scores / cap)
    return scores


@triton.jit(do_not_specialize_on_alignment=["targets"])
def _row(
    logits: tl.tensor,
    bias: tl.tensor,
    targets: tl.tensor,
    log_odds: tl.tensor,
    is_argmax: tl.tensor,
    columns: tl.tensor,
    vocab_size: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    grad_scale: tl.tensor,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * columns
    target = tl.load(targets + row).to(tl.int32)
    target_logit = _scores(
        tl.load(logits + target, target < vocab_size, float("nan")), bias, target, vocab_size, scale, cap
    )
    best, total = -3e38, 0.0  # finite, so that a block of forbidden tokens gives no NaN
    for start in range(0, columns, block):
        at = start + tl.arange(0, block)
        scores = _scores(tl.load(logits + at, at < columns, 0.0), bias, at, vocab_size, scale, cap)
        others = tl.where((at < vocab_size) & (at != target), scores, float("-inf"))
        higher = tl.maximum(best, tl.max(others))
        total = total * tl.exp(best - higher) + tl.sum(tl.exp(others - higher))
        best = higher
    tl.store(log_odds + row, target_logit - best - tl.log(total))
    tl.store(is_argmax + row, target_logit >= best)
    if grad_scale is not None:
        tl.debug_barrier()  # every thread has loaded the target's logit
        blocks = tl.cdiv(columns, block)
        for index in range(blocks):
            at = (blocks - 1 - index) * block + tl.arange(0, block)  # backwards: the end is still in the cache
            scores = _scores(tl.load(logits + at, at < columns, 0.0), bias, at, vocab_size, scale, cap)
            slope = tl.where(at == target, 1.0, tl.exp(scores - best) * (-1 / total)) * (grad_scale * scale)
            if cap is not None:
                slope *= 1 - (scores / cap) * (scores / cap)
            tl.store(logits + at, tl.where(at < vocab_size, slope, 0.0), at < columns)

"""The chunked LM head: from hidden states to each target's log-odds, never holding `[tokens, vocabulary]` logits.

The log-odds `s = z[target] - logsumexp(the other logits)` give both the cross-entropy, `-log p = -logsigmoid(s)`, and
the unlikelihood, `-log(1 - p) = -logsigmoid(-s)`, exactly, however sure the model is.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from steelyard import compat
from steelyard.devices import fp32_matmul_dtype, has_cpu_kernels
from steelyard.logging import cache_with_warnings
from steelyard.model.forward.verify import KERNEL_TOLERANCE, assert_close, verify_kernel
from steelyard.model.head.soft_targets import SoftTargets, soft_cross_entropy_in_place
from steelyard.model.unsloth import torch_checkpoint
from steelyard.settings.fast_paths import is_on, switched

# The summed loss of the unique targets in a range, given their log-odds.
TargetLoss = Callable[[Tensor, slice], Tensor]
ChunkReadout = Callable[[Tensor, slice], dict[str, Tensor]]

_CPU_CHUNK_BYTES = 2**27
_ACCELERATOR_CHUNK_BYTES = 2**29
# The softmax takes several passes, so it works through a chunk in parts that stay in a CPU's cache.
_CPU_PART_BYTES = 2**21
# The fused softmax makes no copies of a chunk, which can therefore be larger.
_FUSED_CHUNK_BYTES = 2**30
_FUSED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# A GPU's fastest matmuls need rows that start at aligned addresses, which an odd vocabulary would spoil.
_ALIGNMENT = 16
# Scales probabilities near 1 / vocabulary out of fp16's subnormal range.
_FP16_GRAD_SCALE = 2.0**10


class HeadOutput(NamedTuple):
    log_odds: Tensor  # [targets], fp32 or wider
    is_argmax: Tensor  # [targets], whether no other token is more likely than the target
    loss: Tensor | None = None
    extras: Mapping[str, Tensor] = {}  # what else has been asked for, by name


@dataclass(frozen=True)
class LogitTransform:
    """The scale and soft cap that a model applies after its head: `cap * tanh(scale * logits[:vocab_size] / cap)`."""

    vocab_size: int
    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits[..., : self.vocab_size]
        if self.cap is not None:
            return torch.tanh(logits * (self.scale / self.cap)) * self.cap
        return logits if self.scale == 1 else logits * self.scale


def score_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def linear_head(
    hidden: Tensor,  # [targets, hidden size], in the dtype of the matmuls
    weight: Tensor,  # [vocabulary, hidden size]
    bias: Tensor | None,
    targets: Tensor,  # [targets]
    transform: LogitTransform,
    target_loss: TargetLoss | None,
) -> HeadOutput:
    """Runs a plain linear head. Only `loss` is differentiable. It costs three matmuls, or two if `weight` is frozen."""
    weight, bias = _without_padding(weight, bias, transform)
    with torch.autocast(hidden.device.type, enabled=False):
        use_triton = uses_triton(hidden.device, hidden.dtype, bias is not None, transform.cap is not None)
        loss, log_odds, is_argmax = _LinearHead.apply(
            hidden, weight, bias, targets, transform, target_loss, torch.is_grad_enabled(), use_triton
        )
    return HeadOutput(log_odds, is_argmax, loss if target_loss else None)


def soft_linear_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, soft: SoftTargets, transform: LogitTransform, factors: Tensor
) -> tuple[Tensor, Tensor]:
    """Like `linear_head`, for soft targets. Returns the sum of `factors` times their cross-entropy, and log-odds."""
    weight, bias = _without_padding(weight, bias, transform)

    def weighted(cross_entropy: Tensor, span: slice) -> Tensor:
        return (cross_entropy * factors[span]).sum()

    with torch.autocast(hidden.device.type, enabled=False):
        loss, _, log_odds = _LinearHead.apply(
            hidden, weight, bias, soft, transform, weighted, torch.is_grad_enabled(), False
        )
    return loss, log_odds


def _without_padding(weight: Tensor, bias: Tensor | None, transform: LogitTransform) -> tuple[Tensor, Tensor | None]:
    if len(weight) <= transform.vocab_size:
        return weight, bias
    weight = weight[: transform.vocab_size]
    if bias is not None:
        bias = bias[: transform.vocab_size]
    return weight, bias


def uses_triton(device: torch.device, dtype: torch.dtype, biased: bool, capped: bool) -> bool:
    """Whether a linear head's softmax is the Triton kernel: it is switched on, and verified for such a head."""
    is_possible = is_on("triton_softmax") and device.type == "cuda" and dtype in _FUSED_DTYPES
    return is_possible and _verify_fused_softmax(device, dtype, biased, capped, fp32_matmul_dtype(device))


def two_pass_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
) -> HeadOutput:
    """Runs a plain linear head with differentiable log-odds, for a loss that needs whole examples.

    The backward pass recomputes the logits, which is a fourth matmul.
    """
    return HeadOutput(*_TwoPassHead.apply(hidden, weight, bias, targets, transform))


def checkpointed_head(
    logits_of: Callable[[Tensor], Tensor],
    hidden: Tensor,  # [targets, hidden size]
    targets: Tensor,
    vocabulary: int,
    target_loss: TargetLoss | None,
    readout: ChunkReadout | None = None,
) -> HeadOutput:
    """Runs any function as the head. All results are differentiable; the backward pass recomputes each chunk.

    `readout` takes a chunk's logits and its range, and its results are joined as the output's `extras`.
    """

    def run_chunk(hidden: Tensor, span: slice) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        logits = logits_of(hidden)
        logits = logits.to(score_dtype(logits.dtype))
        # With a `device_map`, a tied head is on the first GPU and its input on the last.
        chunk_targets = targets[span, None].to(logits.device)
        target_logit = logits.gather(1, chunk_targets)[:, 0]
        others = logits.scatter(1, chunk_targets, -torch.inf)
        is_argmax = target_logit >= others.detach().amax(dim=1)
        log_odds = target_logit - others.logsumexp(dim=1)
        extras = readout(logits, span) if readout else {}
        return log_odds, is_argmax, extras

    # Autograd holds about four copies of a chunk's logits.
    size = _positions_in(_chunk_bytes(hidden.device) // 4, vocabulary, score_dtype(hidden.dtype))
    run: Callable[[Tensor, slice], tuple[Tensor, Tensor, dict[str, Tensor]]] = run_chunk
    if torch.is_grad_enabled():
        run = partial(torch_checkpoint(), run_chunk, use_reentrant=False)
    chunks = [run(chunk, slice(number * size, (number + 1) * size)) for number, chunk in enumerate(hidden.split(size))]
    chunk_log_odds, chunk_is_argmax, chunk_extras = zip(*chunks, strict=True)
    log_odds = torch.cat(chunk_log_odds)
    is_argmax = torch.cat(chunk_is_argmax)
    extras = {name: torch.cat([each[name] for each in chunk_extras]) for name in chunk_extras[0]}
    loss = target_loss(log_odds, slice(None)) if target_loss else None
    return HeadOutput(log_odds, is_argmax, loss, extras)


class _LinearHead(torch.autograd.Function):
    """Computes the gradients during the forward pass, while each chunk's logits are at hand.

    It returns the loss, the log-odds and `is_argmax`. With soft targets, it returns the loss, the cross-entropy and the
    log-odds instead. The variable `log_odds` then holds the cross-entropy, and `is_argmax` holds the log-odds.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor | SoftTargets,
        transform: LogitTransform,
        target_loss: TargetLoss | None,
        grad_enabled: bool,
        use_triton: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        needs_grad = [grad_enabled and target_loss is not None and need for need in ctx.needs_input_grad[:3]]
        hidden_needs_grad, weight_needs_grad, bias_needs_grad = needs_grad
        full_dtype = score_dtype(hidden.dtype)
        vocabulary = len(weight)
        weight = weight.to(hidden.dtype)
        if use_triton and vocabulary % _ALIGNMENT:
            weight = F.pad(weight, (0, 0, 0, -vocabulary % _ALIGNMENT))
        grad_hidden = torch.empty_like(hidden, dtype=full_dtype) if hidden_needs_grad else None
        grad_weight = grad_bias = None
        grad_scale = _FP16_GRAD_SCALE if hidden.dtype == torch.float16 else 1.0
        loss = hidden.new_zeros((), dtype=full_dtype)
        log_odds = hidden.new_empty(len(hidden), dtype=full_dtype)
        is_soft = isinstance(targets, SoftTargets)
        is_argmax = hidden.new_empty(len(hidden), dtype=full_dtype if is_soft else torch.bool)

        softmax: Callable[..., tuple[Tensor, Tensor]] = _softmax_in_place
        max_size = _positions_in(_chunk_bytes(hidden.device), len(weight), full_dtype)
        if use_triton:
            softmax = _fused_softmax_in_place
            max_size = _positions_in(_FUSED_CHUNK_BYTES, len(weight), hidden.dtype)
        size = _even_chunk(len(hidden), max_size)
        buffer = hidden.new_empty(size, len(weight))
        transform = replace(transform, vocab_size=vocabulary)
        softmax_grad_scale = grad_scale if any(needs_grad) else None

        for start in range(0, len(hidden), size):
            span = slice(start, start + size)
            chunk = hidden[span]
            logits = torch.mm(chunk, weight.T, out=buffer[: len(chunk)])
            chunk_targets = _targets_in(targets, span)
            log_odds[span], is_argmax[span] = softmax(logits, bias, chunk_targets, transform, softmax_grad_scale)
            if target_loss is None:
                continue
            with torch.enable_grad():
                leaf = log_odds[span].clone().requires_grad_()
                chunk_loss = target_loss(leaf, span)
                (grad_log_odds,) = torch.autograd.grad(chunk_loss, leaf)
            loss += chunk_loss.detach()
            grad_logits = logits  # the softmax has overwritten them with grad_scale * d(log-odds) / d(logits)
            # d(loss) / d(log-odds) may be tiny, so it is applied in full precision, outside the matmuls.
            grad_log_odds = grad_log_odds[:, None] / grad_scale
            if grad_hidden is not None:
                grad_hidden[span] = (grad_logits @ weight).to(full_dtype) * grad_log_odds
            if weight_needs_grad:
                grad_weight = _add_matmul(grad_weight, grad_logits.T, chunk * grad_log_odds, in_one_kernel=use_triton)
            if bias_needs_grad:
                grad_bias = _add_matmul(grad_bias, grad_logits.T[:vocabulary], grad_log_odds)

        if grad_weight is not None and len(grad_weight) > vocabulary:
            grad_weight = grad_weight[:vocabulary]
        if grad_bias is not None:
            grad_bias = grad_bias[:, 0]
        ctx.save_for_backward(grad_hidden, grad_weight, grad_bias)
        ctx.mark_non_differentiable(log_odds, is_argmax)
        return loss, log_odds, is_argmax

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        # The weight's gradient is the largest tensor here, so it is copied only for a graph that is used again.
        multiply = Tensor.mul if compat.backward_retains_graph() else Tensor.mul_
        grads = [None if grad is None else multiply(grad, grad_loss) for grad in ctx.saved_tensors]
        return (*grads, None, None, None, None, None)


def _targets_in(targets: Tensor | SoftTargets, span: slice) -> Tensor | SoftTargets:
    return targets.at(span) if isinstance(targets, SoftTargets) else targets[span]


def _softmax_in_place(
    logits: Tensor,
    bias: Tensor | None,
    targets: Tensor | SoftTargets,
    transform: LogitTransform,
    grad_scale: float | None,
) -> tuple[Tensor, Tensor]:
    """Returns the log-odds and `is_argmax`. With a `grad_scale`, overwrites `logits` with their scaled gradient."""
    full_dtype = score_dtype(logits.dtype)
    size = len(logits)
    if has_cpu_kernels(logits.device):
        size = _positions_in(_CPU_PART_BYTES, logits.shape[1], full_dtype)
    factor = None if grad_scale is None else grad_scale * transform.scale
    results = []
    for number, part in enumerate(logits.split(size)):
        scores = transform(part.to(full_dtype) if bias is None else part.to(full_dtype).add_(bias))
        cap_slope = None
        if transform.cap is not None and grad_scale is not None:
            cap_slope = 1 - (scores / transform.cap) ** 2  # the derivative of tanh
        part_targets = _targets_in(targets, slice(number * size, (number + 1) * size))
        if isinstance(part_targets, SoftTargets):
            results.append(soft_cross_entropy_in_place(scores, part_targets, factor))
        else:
            results.append(_log_odds_in_place(scores, part_targets[:, None], factor))
        if grad_scale is not None:
            part.copy_(scores if cap_slope is None else scores.mul_(cap_slope))
    first, second = zip(*results, strict=True)
    return torch.cat(first), torch.cat(second)


def _log_odds_in_place(logits: Tensor, target: Tensor, grad_scale: float | None) -> tuple[Tensor, Tensor]:
    target_logit = logits.gather(1, target)
    best = logits.scatter_(1, target, -torch.inf).amax(dim=1, keepdim=True)
    total = logits.sub_(best).exp_().sum(dim=1, keepdim=True)
    if grad_scale is not None:
        # The derivative is 1 at the target, and minus the softmax over the others elsewhere.
        logits.mul_(-grad_scale / total).scatter_(1, target, grad_scale)
    return (target_logit - best - total.log())[:, 0], (target_logit >= best)[:, 0]


def _fused_softmax_in_place(
    logits: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform, grad_scale: float | None
) -> tuple[Tensor, Tensor]:
    from steelyard.model.kernels.triton_softmax import softmax_in_place

    return softmax_in_place(logits, bias, targets, transform.vocab_size, transform.scale, transform.cap, grad_scale)


@cache_with_warnings
def _verify_fused_softmax(
    device: torch.device, dtype: torch.dtype, biased: bool, capped: bool, fp32_matmuls: torch.dtype = torch.float32
) -> bool:
    """Verifies the Triton softmax, on a vocabulary that has an odd size and spans several of the kernel's blocks."""

    def results(use_triton: bool) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)

        def random(*shape: int) -> Tensor:
            return (torch.randn(shape, generator=generator, device="cpu") / 2).to(device, dtype).requires_grad_()

        def target_loss(log_odds: Tensor, _: slice) -> Tensor:
            return log_odds.square().mean()

        hidden = random(8, 16)
        weight = random(20_001, 16)
        bias = random(20_001) if biased else None
        targets = torch.arange(8, device=device) * 2857  # spread over the whole vocabulary
        transform = LogitTransform(len(weight), scale=1.5, cap=4.0 if capped else None)
        loss, log_odds, _ = _LinearHead.apply(hidden, weight, bias, targets, transform, target_loss, True, use_triton)
        inputs = [tensor for tensor in (hidden, weight, bias) if tensor is not None]
        return [log_odds, *torch.autograd.grad(loss, inputs)]

    def check() -> None:
        tolerance = KERNEL_TOLERANCE[fp32_matmuls if dtype == torch.float32 else dtype]
        assert_close(results(use_triton=True), results(use_triton=False), tolerance)

    return verify_kernel("the fused softmax", check, device)


def _add_matmul(total: Tensor | None, left: Tensor, right: Tensor, *, in_one_kernel: bool = False) -> Tensor:
    """Computes `total += left @ right`, multiplying in the dtype of `left`. The other two are in full precision."""
    if left.dtype == right.dtype:
        return left @ right if total is None else total.addmm_(left, right)
    if total is None:
        total = right.new_zeros(len(left), right.shape[1])
    if in_one_kernel and left.dtype == torch.bfloat16 and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.addmm(total, left, right.to(left.dtype), out_dtype=total.dtype, out=total)
    # Dividing by the largest column sum keeps an fp16 result within the size of `left`'s entries.
    norm = right.abs().sum(dim=0).amax().clamp_min(torch.finfo(right.dtype).tiny)
    return total.addcmul_(left @ (right / norm).to(left.dtype), norm)


def _chunk_bytes(device: torch.device) -> int:
    return _CPU_CHUNK_BYTES if has_cpu_kernels(device) else _ACCELERATOR_CHUNK_BYTES


def _positions_in(budget: int, vocabulary: int, dtype: torch.dtype) -> int:
    """Returns how many positions' logits fit into `budget` bytes."""
    return max(1, budget // (vocabulary * dtype.itemsize))


def _even_chunk(length: int, max_size: int) -> int:
    """Returns a chunk size that leaves no small last chunk, whose matmuls would be slow."""
    num_chunks = math.ceil(length / max_size)
    return math.ceil(length / num_chunks)


class _TwoPassHead(torch.autograd.Function):
    """Computes the log-odds in the forward pass, and runs the head again for the gradients in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
    ) -> tuple[Tensor, Tensor]:
        log_odds, is_argmax, *_ = linear_head(hidden, weight, bias, targets, transform, None)
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.mark_non_differentiable(is_argmax)
        ctx.transform = transform
        ctx.triton = is_on("triton_softmax")  # the backward pass may run in another thread, which lacks this setting
        return log_odds, is_argmax

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_log_odds: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        hidden = hidden.detach().requires_grad_(ctx.needs_input_grad[0])
        weight = weight.detach().requires_grad_(ctx.needs_input_grad[1])
        if bias is not None:
            bias = bias.detach().requires_grad_(ctx.needs_input_grad[2])

        def target_loss(log_odds: Tensor, span: slice) -> Tensor:
            return log_odds @ grad_log_odds[span]

        with torch.enable_grad(), switched({"triton_softmax": ctx.triton}):
            loss = linear_head(hidden, weight, bias, targets, ctx.transform, target_loss).loss
        assert loss is not None
        loss.backward()
        return hidden.grad, weight.grad, None if bias is None else bias.grad, None, None

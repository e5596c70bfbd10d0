"""The chunked head: hidden states to each target's log-odds, never holding tokens x vocabulary.

The log-odds `s = z[target] - logsumexp(the other logits)` give both `log p = logsigmoid(s)` and
`log(1 - p) = logsigmoid(-s)`, exactly, however sure the model is.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from steelyard.logging import cache_with_warnings
from steelyard.model.verify import TOLERANCE, close, proves

# The summed loss of the slots in a range, given their log-odds.
TargetLoss = Callable[[Tensor, slice], Tensor]

_CPU_CHUNK_BYTES, _ACCELERATOR_CHUNK_BYTES = 2**27, 2**29
# The softmax takes several passes, so it works through a chunk in parts that stay in a CPU's cache.
_CPU_PART_BYTES = 2**21
# The fused softmax makes no copies of a chunk, which can therefore be larger.
_FUSED_CHUNK_BYTES = 2**30
# A GPU's fastest products need rows that start at aligned addresses, which an odd vocabulary would spoil.
_ALIGNMENT = 16
# Lifts probabilities near 1 / vocabulary out of fp16's subnormal range.
_FP16_LIFT = 2.0**10


class HeadOutput(NamedTuple):
    log_odds: Tensor  # [slots], fp32 or wider
    is_greedy: Tensor  # [slots], whether no other token is more likely than the target
    loss: Tensor | None = None


@dataclass(frozen=True)
class LogitTransform:
    """What a model does after its head: `cap * tanh(scale * logits[:width] / cap)`."""

    width: int
    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits[..., : self.width]
        if self.cap is not None:
            return torch.tanh(logits * (self.scale / self.cap)) * self.cap
        return logits if self.scale == 1 else logits * self.scale


def score_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def linear_head(
    hidden: Tensor,  # [slots, width], in the dtype of the products
    weight: Tensor,  # [vocabulary, width]
    bias: Tensor | None,
    targets: Tensor,  # [slots]
    transform: LogitTransform,
    target_loss: TargetLoss | None,
) -> HeadOutput:
    """A plain linear head. Only `loss` is differentiable; it costs three products, two if `weight` is frozen."""
    if len(weight) > transform.width:
        weight, bias = weight[: transform.width], None if bias is None else bias[: transform.width]
    with torch.autocast(hidden.device.type, enabled=False):
        kind = (hidden.device, hidden.dtype, bias is not None, transform.cap is not None)
        fused = hidden.is_cuda and hidden.dtype in TOLERANCE and _fusing_is_proven(*kind)
        loss, log_odds, is_greedy = _LinearHead.apply(
            hidden, weight, bias, targets, transform, target_loss, torch.is_grad_enabled(), fused
        )
    return HeadOutput(log_odds, is_greedy, loss if target_loss else None)


def any_head(
    logits_of: Callable[[Tensor], Tensor],
    hidden: Tensor,  # [slots, width]
    targets: Tensor,
    vocabulary: int,
    target_loss: TargetLoss | None,
) -> HeadOutput:
    """Any function as the head. The log-odds are differentiable; the backward pass makes each chunk again."""

    def read(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = logits_of(hidden)
        logits = logits.to(score_dtype(logits.dtype))
        own = logits.gather(1, targets[:, None])[:, 0]
        others = logits.scatter(1, targets[:, None], -torch.inf)
        return own - others.logsumexp(dim=1), own >= others.detach().amax(dim=1)

    # Autograd holds about four copies of a chunk's logits.
    size = _rows_in(_chunk_bytes(hidden.device) // 4, vocabulary, score_dtype(hidden.dtype))
    chunks = [
        checkpoint(read, *chunk, use_reentrant=False) if torch.is_grad_enabled() else read(*chunk)
        for chunk in zip(hidden.split(size), targets.split(size), strict=True)
    ]
    log_odds, is_greedy = (torch.cat(parts) for parts in zip(*chunks, strict=True))
    return HeadOutput(log_odds, is_greedy, target_loss(log_odds, slice(None)) if target_loss else None)


class _LinearHead(torch.autograd.Function):
    """Makes the gradients during the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        target_loss: TargetLoss | None,
        grad_enabled: bool,
        fused: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        wanted = [grad_enabled and target_loss is not None and need for need in ctx.needs_input_grad[:3]]
        exact, vocabulary = score_dtype(hidden.dtype), len(weight)
        weight = weight.to(hidden.dtype)
        if fused and vocabulary % _ALIGNMENT:
            weight = F.pad(weight, (0, 0, 0, -vocabulary % _ALIGNMENT))
        grad_hidden = torch.empty_like(hidden, dtype=exact) if wanted[0] else None
        grad_weight = grad_bias = None
        lift = _FP16_LIFT if hidden.dtype == torch.float16 else 1.0
        loss = hidden.new_zeros((), dtype=exact)
        log_odds = hidden.new_empty(len(hidden), dtype=exact)
        is_greedy = hidden.new_empty(len(hidden), dtype=torch.bool)
        budget, counted_in = (_FUSED_CHUNK_BYTES, hidden.dtype) if fused else (_chunk_bytes(hidden.device), exact)
        size = _even_chunk(len(hidden), _rows_in(budget, len(weight), counted_in))
        buffer = hidden.new_empty(size, len(weight))

        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            chunk = hidden[rows]
            logits = torch.mm(chunk, weight.T, out=buffer[: len(chunk)])
            log_odds[rows], is_greedy[rows] = (_fused_softmax_in_place if fused else _softmax_in_place)(
                logits, bias, targets[rows], replace(transform, width=vocabulary), lift if any(wanted) else None
            )
            if target_loss is None:
                continue
            with torch.enable_grad():
                leaf = log_odds[rows].clone().requires_grad_()
                chunk_loss = target_loss(leaf, rows)
                (slope,) = torch.autograd.grad(chunk_loss, leaf)
            loss += chunk_loss.detach()
            # `logits` now holds lift * d(log-odds) / d(logits). The loss's slope may be tiny, so it is
            # applied in full precision, outside the products.
            slope = slope[:, None] / lift
            if grad_hidden is not None:
                grad_hidden[rows] = (logits @ weight).to(exact) * slope
            if wanted[1]:
                grad_weight = _plus_product(grad_weight, logits.T, chunk * slope, in_one_kernel=fused)
            if wanted[2]:
                grad_bias = _plus_product(grad_bias, logits.T[:vocabulary], slope)

        if grad_weight is not None and len(grad_weight) > vocabulary:
            grad_weight = grad_weight[:vocabulary]
        ctx.save_for_backward(grad_hidden, grad_weight, None if grad_bias is None else grad_bias[:, 0])
        ctx.mark_non_differentiable(log_odds, is_greedy)
        return loss, log_odds, is_greedy

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        # The weight's gradient is the largest tensor here, so it is copied only for a graph that is used again.
        times = Tensor.mul if torch._C._autograd._get_current_graph_task_keep_graph() else Tensor.mul_
        grads = [None if grad is None else times(grad, grad_loss) for grad in ctx.saved_tensors]
        return (*grads, None, None, None, None, None)


def _softmax_in_place(
    logits: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform, lift: float | None
) -> tuple[Tensor, Tensor]:
    """The log-odds and `is_greedy`. With a `lift`, leaves `lift * d(log-odds) / d(logits)` in `logits`."""
    exact = score_dtype(logits.dtype)
    size = _rows_in(_CPU_PART_BYTES, logits.shape[1], exact) if logits.is_cpu else len(logits)
    log_odds, is_greedy = [], []
    for part, target in zip(logits.split(size), targets[:, None].split(size), strict=True):
        scores = transform(part.to(exact) if bias is None else part.to(exact).add_(bias))
        cap_slope = None if transform.cap is None or lift is None else 1 - (scores / transform.cap) ** 2
        own = scores.gather(1, target)
        best = scores.scatter_(1, target, -torch.inf).amax(dim=1, keepdim=True)
        total = scores.sub_(best).exp_().sum(dim=1, keepdim=True)
        log_odds.append(own - best - total.log())
        is_greedy.append(own >= best)
        if lift is not None:
            # The derivative is 1 at the target, and minus the softmax over the others elsewhere.
            factor = lift * transform.scale
            scores.mul_(-factor / total).scatter_(1, target, factor)
            part.copy_(scores if cap_slope is None else scores.mul_(cap_slope))
    return torch.cat(log_odds)[:, 0], torch.cat(is_greedy)[:, 0]


def _fused_softmax_in_place(
    logits: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform, lift: float | None
) -> tuple[Tensor, Tensor]:
    from steelyard.model.kernels.triton_softmax import softmax_in_place

    return softmax_in_place(logits, bias, targets, transform.width, transform.scale, transform.cap, lift)


@cache_with_warnings
def _fusing_is_proven(device: torch.device, dtype: torch.dtype, biased: bool, capped: bool) -> bool:
    """Holds the fused head against the plain one, on a vocabulary that is odd and takes the kernel several blocks."""

    def results(fused: bool) -> list[Tensor]:
        draws = torch.Generator().manual_seed(0)
        hidden, weight, bias = (
            (torch.randn(shape, generator=draws, device="cpu") / 2).to(device, dtype).requires_grad_()
            for shape in ((8, 16), (20_001, 16), (20_001,))
        )
        targets = torch.arange(8, device=device) * 2857
        transform = LogitTransform(len(weight), 1.5, 4.0 if capped else None)
        loss, log_odds, _ = _LinearHead.apply(
            hidden, weight, bias if biased else None, targets, transform, lambda s, _: s.square().mean(), True, fused
        )
        return [log_odds, *torch.autograd.grad(loss, (hidden, weight, bias)[: 2 + biased])]

    return proves("the fused softmax", lambda: close(results(True), results(False), TOLERANCE[dtype]), device)


def _plus_product(total: Tensor | None, left: Tensor, right: Tensor, *, in_one_kernel: bool = False) -> Tensor:
    """`total += left @ right`, multiplied in the dtype of `left`. The other two are in full precision."""
    if left.dtype == right.dtype:
        return left @ right if total is None else total.addmm_(left, right)
    total = right.new_zeros(len(left), right.shape[1]) if total is None else total
    if in_one_kernel and left.dtype == torch.bfloat16 and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.addmm(total, left, right.to(left.dtype), out_dtype=total.dtype, out=total)
    # Dividing by the largest column sum keeps an fp16 result within the size of `left`'s entries.
    norm = right.abs().sum(dim=0).amax().clamp_min(torch.finfo(right.dtype).tiny)
    return total.addcmul_(left @ (right / norm).to(left.dtype), norm)


def _chunk_bytes(device: torch.device) -> int:
    return _CPU_CHUNK_BYTES if device.type == "cpu" else _ACCELERATOR_CHUNK_BYTES


def _rows_in(budget: int, vocabulary: int, dtype: torch.dtype) -> int:
    return max(1, budget // (vocabulary * dtype.itemsize))


def _even_chunk(rows: int, most: int) -> int:
    """A size that leaves no small last chunk, whose products would be slow."""
    chunks = -(-rows // most)
    return -(-rows // chunks)


def two_pass_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
) -> HeadOutput:
    """As `linear_head`. The backward pass makes the logits again, which is a fourth product."""
    return HeadOutput(*_TwoPasses.apply(hidden, weight, bias, targets, transform))


class _TwoPasses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
    ) -> tuple[Tensor, Tensor]:
        log_odds, is_greedy, _ = linear_head(hidden, weight, bias, targets, transform, None)
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.mark_non_differentiable(is_greedy)
        ctx.transform = transform
        return log_odds, is_greedy

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, slope: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, targets = ctx.saved_tensors
        hidden, weight, bias = (
            tensor if tensor is None else tensor.detach().requires_grad_(wanted)
            for tensor, wanted in zip(inputs, ctx.needs_input_grad, strict=False)
        )
        assert hidden is not None
        assert weight is not None
        with torch.enable_grad():
            loss = linear_head(hidden, weight, bias, targets, ctx.transform, lambda odds, own: odds @ slope[own]).loss
        assert loss is not None
        loss.backward()
        return hidden.grad, weight.grad, None if bias is None else bias.grad, None, None

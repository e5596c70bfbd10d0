"""The head and the loss alone on a GPU, and the card's best rate of matmuls."""

import statistics
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gpu.work import Work
from steelyard.model.head.lm_head import LogitTransform, linear_head
from steelyard.settings.fast_paths import switched

TOKENS = 8192
WARMUP_CALLS = 2


class HeadResult(NamedTuple):
    milliseconds: list[float]  # of each forward and backward pass
    added_gb: float  # at the peak
    loss: float


def milliseconds(call: Callable[[], object], repeats: int, pause: float = 0.0) -> list[float]:
    """Returns the time of each of `repeats` calls, after a warm-up."""
    times = []
    for _ in range(WARMUP_CALLS + repeats):
        torch.cuda.synchronize()
        time.sleep(pause)
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return times[WARMUP_CALLS:]


def peak_flops(size: int = 8192) -> tuple[float, float]:
    """Returns the FLOP/s of bf16 matmuls in short bursts, and under a sustained load that meets the power limit."""
    left, right = torch.randn(2, size, size, device="cuda", dtype=torch.bfloat16)

    def rate(count: int, repeats: int, pause: float) -> float:
        times = milliseconds(lambda: [(left @ right).shape for _ in range(count)], repeats, pause)
        return count * 2 * size**3 / statistics.median(times) * 1e3

    return rate(count=10, repeats=7, pause=0.1), rate(count=200, repeats=5, pause=0.0)


def liger_loss(hidden: Tensor, weight: Tensor, targets: Tensor, reduction: str = "mean", **_: Any) -> Tensor:
    """Liger's fused loss at its fastest: no ignored token, one cast of the weight, and chunks as large as ours."""
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction as Fused

    kept = (targets != -100).nonzero()[:, 0]
    # `apply` takes no keywords, so every option is given by position.
    options = (None, None, -100, 0.0, 0.0, reduction, None, False, torch.float32, False, False, False, None, None, 32)
    return Fused.apply(hidden[kept].bfloat16(), weight.bfloat16(), targets[kept], *options)[0]


def heads(work: Work) -> dict[str, HeadResult]:
    """Measures each contestant's LM head and loss on the same random hidden states."""
    torch.manual_seed(0)
    hidden = torch.randn(TOKENS, work.width, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weight = (0.02 * torch.randn(work.vocabulary, work.width, device="cuda")).requires_grad_()
    targets = torch.randint(work.vocabulary, (TOKENS,), device="cuda")
    shares = torch.full((TOKENS,), 1 / TOKENS, device="cuda")

    def weighted(log_odds: Tensor, unique: slice) -> Tensor:
        return -(shares[unique] * F.logsigmoid(log_odds)).sum()

    def steelyard(triton: bool) -> Any:
        with switched({"triton_softmax": triton}):
            return linear_head(hidden, weight, None, targets, LogitTransform(len(weight)), weighted).loss

    losses: dict[str, Callable[[], Any]] = {
        "Steelyard": lambda: steelyard(triton=False),
        "Steelyard, Triton softmax": lambda: steelyard(triton=True),
        "All logits at once": lambda: F.cross_entropy(F.linear(hidden, weight).float(), targets),
    }
    if find_spec("liger_kernel"):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        losses["Liger, tuned"] = lambda: liger_loss(hidden, weight, targets)
        losses["Liger, as it comes"] = lambda: LigerFusedLinearCrossEntropyLoss()(weight, hidden, targets)

    def measure(loss_of: Callable[[], Tensor]) -> HeadResult:
        def step() -> Tensor:
            with torch.autocast("cuda", torch.bfloat16):
                loss = loss_of()
            torch.autograd.grad(loss, (hidden, weight))
            return loss.detach()

        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        times = milliseconds(step, repeats=15)
        added_bytes = torch.cuda.max_memory_allocated() - before
        return HeadResult(times, added_bytes / 1e9, step().item())

    return {name: measure(loss_of) for name, loss_of in losses.items()}

"""The head and the loss alone, forward and backward: 4,096 tokens, a width of 512, a vocabulary of 128,256."""

import time

import torch
import torch.nn.functional as F

from benchmarks.harness import memory_mb, reset_peak_memory
from steelyard.model.lm_head import LogitTransform, linear_head

TOKENS, WIDTH, VOCABULARY = 4096, 512, 128_256
FLOP = 6 * TOKENS * WIDTH * VOCABULARY


def measure(kind: str) -> tuple[float, float, float]:
    """Seconds, MB added, and the loss."""
    torch.manual_seed(0)
    hidden, weight = torch.randn(TOKENS, WIDTH).requires_grad_(), (torch.randn(VOCABULARY, WIDTH) / 30).requires_grad_()
    targets = torch.randint(VOCABULARY, (TOKENS,))
    reset_peak_memory()
    before, start = memory_mb("VmRSS"), time.perf_counter()
    if kind == "dense":
        loss = F.cross_entropy(hidden @ weight.T, targets)
    elif kind == "linear_cross_entropy":
        loss = F.linear_cross_entropy(hidden, weight, targets, options=torch.nn.LinearCrossEntropyOptions())
    else:
        loss = linear_head(
            hidden,
            weight,
            None,
            targets,
            LogitTransform(VOCABULARY),
            lambda odds, _: -F.logsigmoid(odds).sum() / TOKENS,
        ).loss
    loss.backward()
    return time.perf_counter() - start, memory_mb() - before, loss.item()

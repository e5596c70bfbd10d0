"""A readout is a small function of a chunk's logits. It serves callers that need more than the target's log-odds."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from steelyard.batching.targets import Targets
from steelyard.devices import to_device
from steelyard.example import Floats, Ints

# Takes `[chunk, vocabulary]` logits, a batch's targets and the chunk's range in them. Each result is `[chunk, ...]`.
Readout = Callable[[Tensor, Targets, slice], dict[str, Tensor]]
NUMBER = "number"  # a column that numbers the weighted tokens of a whole set
_STRIDE = 1_000_003  # a prime, so that neighbouring positions get unrelated noise


def entropy(logits: Tensor, targets: Targets, span: slice) -> dict[str, Tensor]:
    logprobs = logits.log_softmax(dim=1).clamp_min(torch.finfo(logits.dtype).min)
    return {"entropy": -(logprobs.exp() * logprobs).sum(dim=1)}


def top_tokens(count: int, vocabulary: int | None = None) -> Readout:
    """Reads the likeliest tokens, and the target's log-probability. Only the first `vocabulary` tokens count."""

    def read(logits: Tensor, targets: Targets, span: slice) -> dict[str, Tensor]:
        logprobs = logits[:, :vocabulary].log_softmax(dim=1)
        top = logprobs.topk(min(count, logprobs.shape[1]), dim=1)
        own = logprobs.gather(1, to_device(targets.target[span, None], logits.device))
        return {"tokens": top.indices.int(), "logprobs": top.values.float(), "own": own.float()}

    return read


def sampled_tokens(count: int, vocabulary: int) -> Readout:
    """Draws `count` distinct tokens by priority sampling (Duffield et al. 2007). It needs the column `NUMBER`.

    With the weights `exp(max(logprob, threshold))`, a sum over these tokens is an unbiased estimate of the mean over
    the whole distribution. Tokens above the threshold are always drawn, and count with their exact probability.
    """

    def read(logits: Tensor, targets: Targets, span: slice) -> dict[str, Tensor]:
        logprobs = logits[:, :vocabulary].log_softmax(dim=1)
        size = logprobs.shape[1]
        noise = to_device(_noise(size), logits.device, logits.dtype).unfold(0, size, 1)
        shifts = to_device(targets.columns[NUMBER][span] * _STRIDE % size, logits.device)
        # One more priority, of minus infinity, serves as the threshold if the whole vocabulary is drawn.
        priorities = torch.nn.functional.pad(logprobs + noise[shifts], (0, 1), value=-torch.inf)
        top = priorities.topk(min(count, size) + 1, dim=1)
        tokens = top.indices[:, :-1].clamp_max(size - 1)
        drawn = logprobs.gather(1, tokens)
        return {"tokens": tokens.int(), "logprobs": drawn.float(), "threshold": top.values[:, -1].float()}

    return read


def logprobs_of(tokens: Ints) -> Readout:
    """Reads the log-probabilities of `tokens`, which has a row for each value of the column `NUMBER`."""

    def read(logits: Tensor, targets: Targets, span: slice) -> dict[str, Tensor]:
        wanted = to_device(tokens[targets.columns[NUMBER][span]], logits.device, torch.int64)
        return {"logprobs": logits.gather(1, wanted) - logits.logsumexp(dim=1, keepdim=True)}

    return read


def together(*readouts: Readout) -> Readout:
    def read(logits: Tensor, targets: Targets, span: slice) -> dict[str, Tensor]:
        results = {}
        for readout in readouts:
            results.update(readout(logits, targets, span))
        return results

    return read


@lru_cache(maxsize=1)
def _noise(size: int) -> Floats:
    """Returns `-log u` for `size` evenly spaced values of `u`, in a fixed random order.

    The values are then repeated, so that any span of `size` entries holds each of them once.
    """
    uniform = (np.random.RandomState(0).permutation(size) + 0.5) / size
    return np.tile(-np.log(uniform), 2)

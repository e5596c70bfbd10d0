"""The cross-entropy against several weighted tokens at each position, and a weight for all other tokens together."""

from typing import NamedTuple

import torch
from torch import Tensor

# It stands for minus infinity, whose product with a weight of 0 would be NaN.
_NO_LOGIT = -1e30


class SoftTargets(NamedTuple):
    tokens: Tensor  # [positions, entries], each once. The first is the example's own token, and -1 is an unused entry
    weights: Tensor  # [positions, entries + 1]; the last is that of the remaining vocabulary

    def at(self, span: slice) -> "SoftTargets":
        return SoftTargets(self.tokens[span], self.weights[span])


def soft_cross_entropy(logits: Tensor, soft: SoftTargets) -> tuple[Tensor, Tensor]:
    """Returns `-sum(weight * log p)` and the log-odds of the first entry, each `[positions]`."""
    tokens, picked = _entry_logits(logits, soft)
    rest = logits.scatter(1, tokens, _NO_LOGIT).logsumexp(dim=1, keepdim=True)
    return _results(torch.cat([picked, rest], dim=1), soft)


def soft_cross_entropy_in_place(logits: Tensor, soft: SoftTargets, grad_scale: float | None) -> tuple[Tensor, Tensor]:
    """Like `soft_cross_entropy`, but overwrites `logits`. With a `grad_scale`, they become their scaled gradient."""
    tokens, picked = _entry_logits(logits, soft)
    best = logits.scatter_(1, tokens, _NO_LOGIT).amax(dim=1, keepdim=True)
    total = logits.sub_(best).exp_().sum(dim=1, keepdim=True)
    entry_logits = torch.cat([picked, best + total.log()], dim=1)
    if grad_scale is not None:
        weights = soft.weights.to(logits.dtype)
        gradient = (entry_logits.softmax(dim=1) * weights.sum(dim=1, keepdim=True) - weights) * grad_scale
        # The remaining tokens share the gradient of their sum, each by its probability.
        logits.mul_(gradient[:, -1:] / total).scatter_add_(1, tokens, gradient[:, :-1])
    return _results(entry_logits, soft)


def _entry_logits(logits: Tensor, soft: SoftTargets) -> tuple[Tensor, Tensor]:
    """Returns a valid token for each entry, and the entries' logits."""
    is_unused = soft.tokens < 0
    tokens = torch.where(is_unused, soft.tokens[:, :1], soft.tokens)
    return tokens, logits.gather(1, tokens).clamp_min(_NO_LOGIT).masked_fill(is_unused, _NO_LOGIT)


def _results(entry_logits: Tensor, soft: SoftTargets) -> tuple[Tensor, Tensor]:
    cross_entropy = -(soft.weights.to(entry_logits.dtype) * entry_logits.log_softmax(dim=1)).sum(dim=1)
    return cross_entropy, entry_logits[:, 0] - entry_logits[:, 1:].logsumexp(dim=1)

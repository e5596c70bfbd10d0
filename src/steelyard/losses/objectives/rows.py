"""`negatives: rows`: cross-entropy on positive tokens, and unlikelihood on an example's negative tokens as a whole."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from steelyard.batching.layouts import padded
from steelyard.batching.targets import Targets
from steelyard.devices import to_device
from steelyard.example import Floats
from steelyard.losses.base import Denominators, Objective
from steelyard.losses.terms import cross_entropy, tensor_like

# Beyond these limits, simpler formulas are exact to the last bit of a float64.
_MAX_LOG_ODDS = 40.0  # for a larger s, log(softplus(-s)) is -s
_TINY_LOG = -40.0  # for a smaller log(x), log(1 - exp(-x)) is log(x)


class RowUnlikelihood(Objective):
    def loss(self, targets: Targets, log_odds: Tensor, denominators: Denominators) -> Tensor:
        weights = self.normalised_weights(targets, denominators)
        loss = cross_entropy(log_odds, np.maximum(weights, 0))
        return add_example_unlikelihood(loss, targets, log_odds, weights)

    def fused_weights(self, targets: Targets, denominators: Denominators) -> Floats | None:
        weights = self.normalised_weights(targets, denominators)
        return None if (weights < 0).any() else weights


def add_example_unlikelihood(loss: Tensor, targets: Targets, log_odds: Tensor, weights: Floats) -> Tensor:
    """Adds `W * -log(1 - exp(m))` to `loss` for each example that has negative weights.

    `W` is the sum of the absolute weights of the example's negative tokens, and `m` is their weighted mean `log p`.
    `log_odds` and `weights` are `[targets]`.
    """
    negatives = [span.start + np.flatnonzero(weights[span] < 0) for _, span in targets.by_example()]
    negatives = [indices for indices in negatives if len(indices)]
    if not negatives:
        return loss
    index, mask = padded(negatives)  # [examples, longest]
    token_weights = np.maximum(-weights, 0)[index] * mask
    example_weights = token_weights.sum(axis=1)
    odds = log_odds[to_device(index, log_odds.device)]
    # The mean is computed as log(-m), which keeps a gradient however sure the model is.
    nll = F.softplus(-odds.clamp_max(_MAX_LOG_ODDS), threshold=_MAX_LOG_ODDS)
    log_nll = torch.where(odds > _MAX_LOG_ODDS, -odds, nll.log())
    log_mean = (log_nll + tensor_like(token_weights / example_weights[:, None], odds).log()).logsumexp(dim=1)
    one_minus_p = -torch.expm1(-log_mean.clamp_min(_TINY_LOG).exp())
    log_one_minus_p = torch.where(log_mean < _TINY_LOG, log_mean, one_minus_p.log())
    return loss - (tensor_like(example_weights, odds) * log_one_minus_p).sum()


OBJECTIVE = RowUnlikelihood

"""The terms of a loss, as functions of log-odds `s = log(p / (1 - p))`. docs/weights.md has the formulas."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from steelyard.batching.layouts import padded
from steelyard.batching.targets import Floats, Ints, Targets
from steelyard.devices import to_device
from steelyard.model.lm_head import TargetLoss

# Beyond these, log(softplus(-s)) is -s and log(1 - exp(-x)) is log(x), to the last bit of a float64.
_SURE, _TINY_LOG = 40.0, -40.0


def token_losses(log_odds: Floats, weights: Floats) -> Floats:
    """Each read's `l`, on the host."""
    return np.logaddexp(0, -np.sign(weights) * log_odds)


def by_token(targets: Targets, weight: Floats) -> TargetLoss:
    """`sum(|weight| * l)`, with one signed weight for each read."""
    strengths = np.stack([np.bincount(targets.unique[1], np.maximum(sign * weight, 0)) for sign in (1, -1)])

    def target_loss(log_odds: Tensor, unique: slice) -> Tensor:
        toward, away = to_device(strengths[:, unique], log_odds.device, log_odds.dtype)
        return -(toward * F.logsigmoid(log_odds) + away * F.logsigmoid(-log_odds)).sum()

    return target_loss


def likelihood(log_odds: Tensor, weight: Floats) -> Tensor:
    """`sum(weight * -log p)`."""
    return -(_like(weight, log_odds) * F.logsigmoid(log_odds)).sum()


def row_unlikelihood(log_odds: Tensor, rows: Sequence[Ints], weight: Floats) -> Tensor:
    """`sum(W * -log(1 - exp(m)))` over `rows` of reads: `m` is a row's mean `log p`, and `W` its `sum(weight)`."""
    index, mask = padded(rows)
    weights = weight[index] * mask
    odds, totals = log_odds[to_device(index, log_odds.device)], weights.sum(axis=1)
    # By way of log(-m), which keeps a gradient however sure the model is.
    log_nats = torch.where(odds > _SURE, -odds, F.softplus(-odds.clamp_max(_SURE), threshold=_SURE).log())
    log_mean = (log_nats + _like(weights / totals[:, None], odds).log()).logsumexp(dim=1)
    log_rest = torch.where(log_mean < _TINY_LOG, log_mean, (-torch.expm1(-log_mean.clamp_min(_TINY_LOG).exp())).log())
    return -(_like(totals, odds) * log_rest).sum()


def contrast(log_odds: Tensor, answers: Sequence[Ints], rivalry: Floats, weight: Floats) -> Tensor:
    """`sum(weight[i] * log(1 + sum(rivalry[i, j] * exp(S[j] - S[i]))))`, where `S` is an answer's `sum(log p)`."""
    index, mask = padded(answers)
    scores = (F.logsigmoid(log_odds)[to_device(index, log_odds.device)] * _like(mask, log_odds)).sum(dim=1)
    margins = scores[None] - scores[:, None] + _like(rivalry + np.eye(len(answers)), scores).log()
    return (_like(weight, scores) * margins.logsumexp(dim=1)).sum()


def _like(array: Floats | Ints, tensor: Tensor) -> Tensor:
    return to_device(array, tensor.device, tensor.dtype)

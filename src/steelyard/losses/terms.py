"""Per-token losses as functions of the log-odds, `log(p / (1 - p))`, which keep both `p` and `1 - p` exact.

Log-odds and weights are `[targets]`. docs/reference/weights.md has the formulas.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from steelyard.batching.layouts import padded
from steelyard.batching.targets import Targets
from steelyard.devices import to_device
from steelyard.example import Floats, Ints
from steelyard.losses.base import REFERENCE_LOGPROBS, Objective
from steelyard.model.head.lm_head import TargetLoss

PositiveLoss = Callable[[Tensor], Tensor]


def cross_entropy(log_odds: Tensor, weights: Floats) -> Tensor:
    """Returns `sum(w * -log p)`."""
    return -(tensor_like(weights, log_odds) * F.logsigmoid(log_odds)).sum()


def token_loss(log_odds: Tensor, weights: Floats, positive_loss: PositiveLoss = Objective.positive_loss) -> Tensor:
    """Returns `sum(|w| * l)`. `l` is `positive_loss` for a positive weight, and `-log(1 - p)` for a negative one."""
    of_positives = (tensor_like(np.maximum(weights, 0), log_odds) * positive_loss(log_odds)).sum()
    return of_positives + cross_entropy(-log_odds, np.maximum(-weights, 0))


def fused_token_loss(targets: Targets, weights: Floats, positive_loss: PositiveLoss) -> TargetLoss:
    """Returns `token_loss` as the LM head takes it: a function of one chunk of the unique targets."""
    _, unique_of_target = targets.unique
    positive_weights = np.bincount(unique_of_target, np.maximum(weights, 0))
    negative_weights = np.bincount(unique_of_target, np.maximum(-weights, 0))
    by_sign = np.stack([positive_weights, negative_weights])  # [2, unique targets]

    def target_loss(log_odds: Tensor, chunk: slice) -> Tensor:
        positive, negative = tensor_like(by_sign[:, chunk], log_odds)
        return (positive * positive_loss(log_odds) - negative * F.logsigmoid(-log_odds)).sum()

    return target_loss


def token_losses(log_odds: Floats, weights: Floats) -> Floats:
    """Returns each target's `l`, on the host."""
    return np.logaddexp(0, -np.sign(weights) * log_odds)


def log_ratios(targets: Targets, log_odds: Tensor) -> Tensor:
    """Returns `log p - log p_ref`."""
    return F.logsigmoid(log_odds) - tensor_like(targets.columns[REFERENCE_LOGPROBS], log_odds)


def host_logprobs(log_odds: Floats) -> Floats:
    return -np.logaddexp(0, -log_odds)


def host_log_ratios(targets: Targets, log_odds: Floats) -> Floats:
    return host_logprobs(log_odds) - targets.columns[REFERENCE_LOGPROBS]


def sums_at(values: Tensor, groups: Sequence[Ints]) -> Tensor:
    """Sums `values` at the indices in each of `groups`. Unlike `index_add`, this is deterministic on a GPU."""
    index, mask = padded(groups)  # [groups, longest]
    return (values[to_device(index, values.device)] * tensor_like(mask, values)).sum(dim=1)


def tensor_like(array: Floats | Ints, tensor: Tensor) -> Tensor:
    """Converts an array to the device and dtype of `tensor`."""
    return to_device(array, tensor.device, tensor.dtype)

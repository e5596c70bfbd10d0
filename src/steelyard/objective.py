"""Log-probabilities and weights to a loss."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steelyard.batching.layouts import Batch
from steelyard.batching.micro_batches import micro_batches
from steelyard.batching.reads import Floats, Reads, Shifted, summed_weight
from steelyard.errors import SteelyardError
from steelyard.example import Example
from steelyard.model.anatomy import has_encoder
from steelyard.model.devices import input_device, to_device
from steelyard.model.forward import Route, read, read_rows
from steelyard.model.head import SlotLoss, score_dtype
from steelyard.model.limits import check_rows, micro_batch_tokens
from steelyard.model.selfcheck import route_for
from steelyard.notices import notice_once


class BatchLoss(NamedTuple):
    loss: Tensor  # this batch's part of the step's loss
    log_odds: Tensor  # [reads], detached


def loss(model: nn.Module, examples: Iterable[Example], *, total_weight: float | None = None) -> Tensor:
    """`sum(|w| * l) / sum(|w|)` as a differentiable scalar.

    `l` is `-log p` for a token with a positive weight and `-log(1 - p)` for one with a negative weight.
    The head's memory is bounded; the backbone's grows with the examples.

    Args:
        total_weight: The denominator. A loop that accumulates gradients passes `sum(|w|)` of the whole
            step to each call, and then adds the results up without dividing again.
    """
    route = route_for(model)
    rows = shifted_rows(model, examples, route)
    weight = summed_weight(rows)
    if total_weight is None and not weight:
        raise SteelyardError("No example has a weighted token after its first, so there is no loss.")
    denominator = weight if total_weight is None else float(total_weight)
    if not 0 < denominator < math.inf:
        raise SteelyardError(f"total_weight is {denominator}. Pass the step's sum of absolute weights.")
    if not weight:
        # Other ranks may have weight and be waiting, so there is still a forward and a backward pass.
        return 0 * loss(model, [filler(model)])
    batches = micro_batches(rows, route.packing, _tokens_per_pass(model))
    return torch.stack([batch_loss(model, batch, route, denominator).loss for batch in batches]).sum()


def logprobs(model: nn.Module, examples: Iterable[Example]) -> list[Tensor]:
    """For each example, the log-probabilities of its weighted tokens, in order.

    They are differentiable. Under `torch.no_grad()` any number of examples fits in memory.
    """
    route = route_for(model)
    rows = shifted_rows(model, examples, route)
    dtype = score_dtype(next(model.parameters()).dtype)
    results = [torch.zeros(0, dtype=dtype, device=input_device(model))] * len(rows)
    for batch, readout in read_rows(model, rows, route, _tokens_per_pass(model)):
        values = F.logsigmoid(readout.log_odds)
        for owner, span in batch.reads.by_owner():
            results[owner] = values[span]
    return results


def batch_loss(
    model: nn.Module, batch: Batch, route: Route, total_weight: float, denominator: float | None = None
) -> BatchLoss:
    """`total_weight` is the whole step's `sum(|w|)`, which is also the default denominator."""
    readout = read(model, batch, route, _weighted_loss(batch.reads, denominator or total_weight))
    assert readout.loss is not None
    if readout.auxiliary_loss is None:
        return BatchLoss(readout.loss, readout.log_odds.detach())
    weight_share = float(np.abs(batch.reads.weight).sum()) / total_weight
    auxiliary = weight_share * readout.auxiliary_loss.to(readout.loss)
    return BatchLoss(readout.loss + auxiliary, readout.log_odds.detach())


def token_losses(log_odds: Floats, weights: Floats) -> Floats:
    """Each read's `l`, on the host."""
    return np.logaddexp(0, -np.sign(weights) * log_odds)


def shifted_rows(model: nn.Module, examples: Iterable[Example], route: Route) -> list[Shifted]:
    """The examples as `model` meets them, checked against its limits. A row's owner is its index."""
    if isinstance(examples, Example | str | dict):
        raise SteelyardError("Pass a list of examples, as sy.encode returns it.")
    rows = []
    for index, example in enumerate(examples):
        if not isinstance(example, Example):
            raise SteelyardError(
                f"Example {index} is a {type(example).__name__}, not an sy.Example. Pass rows through sy.encode."
            )
        if example.source is None and example.weights and example.weights[0]:
            notice_once("Nothing predicts an example's first token, so its weight counts as 0.")
        rows.append(route.packing.shift(example, index))
    check_rows(model, rows)
    return rows


def filler(model: nn.Module) -> Example:
    """The least that makes a forward and a backward pass."""
    return Example([0, 0], [0.0, 1.0], [0, 0] if has_encoder(model) else None)


def _weighted_loss(reads: Reads, denominator: float) -> SlotLoss:
    # Dividing on the host, in float64, makes the scale of the weights irrelevant.
    weight, slot_of_read = reads.weight / denominator, reads.slots[1]
    strengths = np.stack([np.bincount(slot_of_read, np.maximum(sign * weight, 0)) for sign in (1, -1)])

    def slot_loss(log_odds: Tensor, slots: slice) -> Tensor:
        toward, away = to_device(strengths[:, slots], log_odds.device, log_odds.dtype)
        return -(toward * F.logsigmoid(log_odds) + away * F.logsigmoid(-log_odds)).sum()

    return slot_loss


def _tokens_per_pass(model: nn.Module) -> float:
    """Splitting saves no memory while activations are kept, and FSDP wants one forward pass on each rank."""
    return math.inf if torch.is_grad_enabled() else micro_batch_tokens(model, training=False)

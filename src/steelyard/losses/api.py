"""`loss` and `logprobs`."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steelyard.devices import input_device
from steelyard.errors import SteelyardError
from steelyard.example import Example
from steelyard.losses.step import StepLoss, idle_loss, listed, shifted_rows
from steelyard.model.fast_paths import fast_paths_for
from steelyard.model.forward import forward_examples
from steelyard.model.lm_head import score_dtype
from steelyard.model.memory import micro_batch_tokens
from steelyard.settings.base import parse
from steelyard.settings.training import ObjectiveSettings


def loss(
    model: nn.Module,
    examples: Iterable[Example],
    *,
    total_weight: float | None = None,
    negatives: str = "tokens",
    negative_strength: float = 1.0,
) -> Tensor:
    """`sum(|w| * l) / sum(|w|)` as a differentiable scalar.

    `l` is `-log p` for a token with a positive weight and `-log(1 - p)` for one with a negative weight.
    The head's memory is bounded; the backbone's grows with the examples.

    Args:
        total_weight: The denominator. A loop that accumulates gradients passes `sum(|w|)` of the whole
            step to each call, and then adds the results up without dividing again.
        negatives: `tokens`, `rows` or `contrast`, as in docs/weights.md.
        negative_strength: Multiplies the terms of the negatives.
    """
    step = StepLoss(
        model, examples, parse(ObjectiveSettings, {"negatives": negatives, "negative_strength": negative_strength})
    )
    totals = step.totals
    if total_weight is not None:
        if negatives == "contrast":
            raise SteelyardError("A contrast has a second denominator. Pass the whole step, without total_weight.")
        if not 0 < float(total_weight) < math.inf:
            raise SteelyardError(f"total_weight is {float(total_weight)}. Pass the step's sum of absolute weights.")
        totals = totals._replace(weight=float(total_weight))
    if not totals.weight:
        raise SteelyardError("No example has a weighted token after its first, so there is no loss.")
    losses = [step(part, totals).loss for part in step.parts(_tokens_per_pass(model))]
    return torch.stack(losses).sum() if losses else idle_loss(model)


def logprobs(model: nn.Module, examples: Iterable[Example]) -> list[Tensor]:
    """For each example, the log-probabilities of its weighted tokens, in order.

    They are differentiable. Under `torch.no_grad()` any number of examples fits in memory.
    """
    paths = fast_paths_for(model)
    rows = shifted_rows(model, listed(examples), paths)
    dtype = score_dtype(next(model.parameters()).dtype)
    results = [torch.zeros(0, dtype=dtype, device=input_device(model))] * len(rows)
    for batch, output in forward_examples(model, rows, paths, _tokens_per_pass(model)):
        values = F.logsigmoid(output.log_odds)
        for owner, span in batch.targets.by_example():
            results[owner] = values[span]
    return results


def _tokens_per_pass(model: nn.Module) -> float:
    """Splitting saves no memory while activations are kept, and FSDP wants one forward pass on each rank."""
    return math.inf if torch.is_grad_enabled() else micro_batch_tokens(model, training=False)

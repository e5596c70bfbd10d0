"""`loss` and `logprobs`, for use in the user's own training loop."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steelyard.devices import input_device
from steelyard.errors import SteelyardError
from steelyard.example import Example
from steelyard.losses.step import StepLoss, checked_examples, dummy_loss, grouped_examples, shifted_examples
from steelyard.model.forward.fast_paths import fast_paths_for
from steelyard.model.forward.loss_scale import warn_if_unscaled
from steelyard.model.forward.passes import forward_examples
from steelyard.model.head.lm_head import score_dtype
from steelyard.model.memory import micro_batch_tokens
from steelyard.model.structure import fixed_structure
from steelyard.settings.base import parse
from steelyard.settings.training import ObjectiveSettings


@fixed_structure()
def loss(
    model: nn.Module,
    examples: Iterable[Example],
    *,
    total_weight: float | None = None,
    negatives: str = "auto",
    negative_strength: float = 1.0,
) -> Tensor:
    """Returns the weighted cross-entropy, `sum(|w| * l) / sum(|w|)`, as a differentiable scalar.

    `l` is `-log p` for a token with a positive weight and `-log(1 - p)` for one with a negative weight.
    By default, the tokens of an answer that is bad as a whole share one `p`, their geometric mean.
    The memory for the logits is bounded, but the memory for the other activations grows with the examples.

    Args:
        examples: A list of `Example`, or what `encode` returns.
        total_weight: The denominator. For gradient accumulation, pass `sum(|w|)` of the whole step to each call,
            and add up the results without dividing again.
        negatives: `auto`, `tokens`, `rows` or `contrast`, as in docs/reference/weights.md.
        negative_strength: Multiplies the loss on tokens with a negative weight.
    """
    settings = parse(ObjectiveSettings, {"negatives": negatives, "negative_strength": negative_strength})
    step = StepLoss(model, grouped_examples(examples, settings), settings)
    denominators = step.denominators
    if total_weight is not None:
        if denominators.keys() - {"weight", "tokens"}:
            raise SteelyardError(
                f"total_weight cannot be used with negatives={negatives!r}. Pass the whole step without it."
            )
        if not 0 < float(total_weight) < math.inf:
            raise SteelyardError(f"total_weight is {float(total_weight)}. Pass the step's sum of absolute weights.")
        denominators = denominators | {"weight": float(total_weight)}
    if not denominators["weight"]:
        raise SteelyardError("No example has a weighted token after its first, so there is no loss.")
    losses = [step(micro_batch, denominators).loss for micro_batch in step.micro_batches(_max_tokens(model))]
    if not losses:
        return dummy_loss(model)
    total = torch.stack(losses).sum()
    warn_if_unscaled(model, total, max(denominators["tokens"], total_weight or 0))
    return total


@fixed_structure()
def logprobs(model: nn.Module, examples: Iterable[Example]) -> list[Tensor]:
    """Returns a differentiable tensor for each example: the log-probabilities of its tokens whose weight is not 0.

    Args:
        examples: A list of `Example`, or what `encode` returns. Under `torch.no_grad()` any number fits in memory.
    """
    paths = fast_paths_for(model)
    shifted = shifted_examples(model, checked_examples(examples), paths)
    dtype = score_dtype(next(model.parameters()).dtype)
    results = [torch.zeros(0, dtype=dtype, device=input_device(model))] * len(shifted)
    for batch, output in forward_examples(model, shifted, paths, _max_tokens(model)):
        values = F.logsigmoid(output.log_odds)
        for index, span in batch.targets.by_example():
            results[index] = values[span]
    return results


def _max_tokens(model: nn.Module) -> float:
    """Returns a micro-batch's token limit. With gradients there is none: splitting saves no memory and breaks FSDP."""
    return math.inf if torch.is_grad_enabled() else micro_batch_tokens(model, training=False)

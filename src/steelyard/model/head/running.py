"""Computes what a caller requests from the LM head, in the fastest way that the model allows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from steelyard.batching.targets import Targets
from steelyard.devices import to_device
from steelyard.distributed import fsdp
from steelyard.example import Floats, Ints
from steelyard.model.head.lm_head import (
    ChunkReadout,
    HeadOutput,
    LogitTransform,
    TargetLoss,
    checkpointed_head,
    linear_head,
    score_dtype,
    soft_linear_head,
    two_pass_head,
)
from steelyard.model.head.readouts import Readout
from steelyard.model.head.soft_targets import SoftTargets, soft_cross_entropy


class SoftLoss(NamedTuple):
    """Asks for the sum of `factors` times the cross-entropy against `SoftTargets`, with a row for each target."""

    tokens: Ints
    weights: Floats
    factors: Floats


@dataclass(frozen=True)
class HeadRequest:
    """What to compute besides the log-odds.

    Attributes:
        target_loss: A loss of the unique targets. With it, the log-odds are not differentiable.
        soft_losses: The value of each is returned in `extras`, under the same name.
        readout: Its results for each target are returned in `extras`. It cannot be combined with `target_loss`.
        is_soft_only: Whether the log-odds need no gradient, so that a soft loss can give them at no cost.
    """

    target_loss: TargetLoss | None = None
    soft_losses: Mapping[str, SoftLoss] = field(default_factory=dict)
    readout: Readout | None = None
    is_soft_only: bool = False


@dataclass(frozen=True)
class Head:
    """A model's LM head. Without a `module`, the states that it is given are logits already."""

    module: nn.Module | None = None
    transform: LogitTransform | None = None
    is_linear: bool = False
    final_bias: Tensor | None = None  # BART's, `[1, vocabulary]`
    autocast_dtype: torch.dtype | None = None

    def __call__(self, states: Tensor, targets: Targets, request: HeadRequest) -> HeadOutput:
        """Takes `[positions, width]`, and returns the results for each target."""
        every_target = slice(None)

        def at(chosen: Ints | slice) -> tuple[Tensor, Tensor]:
            """Returns the states and the tokens of the chosen targets."""
            positions = to_device(targets.position[chosen], states.device)
            return states.index_select(0, positions), to_device(targets.target[chosen], states.device)

        extras = {}
        for name, soft_loss in request.soft_losses.items():
            extras[name], log_odds = self._soft_loss(at(every_target)[0], soft_loss)
        if request.is_soft_only:
            return HeadOutput(log_odds.detach(), torch.zeros_like(log_odds, dtype=torch.bool), None, extras)
        if readout := request.readout:
            output = self._checkpointed(*at(every_target), None, lambda logits, span: readout(logits, targets, span))
            return output._replace(extras={**output.extras, **extras})
        first_of_unique, unique_of_target = targets.unique
        output = self._log_odds(*at(first_of_unique), request.target_loss)
        unique = to_device(unique_of_target, output.log_odds.device)
        return HeadOutput(output.log_odds[unique], output.is_argmax[unique], output.loss, extras)

    def _log_odds(self, states: Tensor, tokens: Tensor, target_loss: TargetLoss | None) -> HeadOutput:
        if not self.is_linear:
            return self._checkpointed(states, tokens, target_loss, None)
        assert self.transform is not None
        if target_loss is None and torch.is_grad_enabled():
            return two_pass_head(*self._linear_inputs(states), tokens, self.transform)
        return linear_head(*self._linear_inputs(states), tokens, self.transform, target_loss)

    def _soft_loss(self, states: Tensor, wanted: SoftLoss) -> tuple[Tensor, Tensor]:
        """Returns the loss, and the log-odds of the targets."""
        dtype = score_dtype(states.dtype)
        tokens = to_device(wanted.tokens.astype(np.int64), states.device)
        soft = SoftTargets(tokens, to_device(wanted.weights, states.device, dtype))
        factors = to_device(wanted.factors, states.device, dtype)
        if self.is_linear:
            assert self.transform is not None
            return soft_linear_head(*self._linear_inputs(states), soft, self.transform, factors)

        def read(logits: Tensor, span: slice) -> dict[str, Tensor]:
            chunk = soft.at(span)
            chunk = SoftTargets(chunk.tokens.to(logits.device), chunk.weights.to(logits.device))
            return {"cross_entropy": soft_cross_entropy(logits, chunk)[0]}

        output = self._checkpointed(states, tokens[:, 0], None, read)
        cross_entropy = output.extras["cross_entropy"]
        return (cross_entropy * factors.to(cross_entropy)).sum(), output.log_odds

    def _linear_inputs(self, states: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the hidden states in the dtype of the matmuls, the weight and the bias."""
        assert isinstance(self.module, nn.Linear)
        bias: Tensor | None = self.module.bias
        if self.final_bias is not None:
            bias = self.final_bias[0] if bias is None else bias + self.final_bias[0]
        return states.to(self.autocast_dtype or self.module.weight.dtype), self.module.weight, bias

    def _checkpointed(
        self, states: Tensor, tokens: Tensor, target_loss: TargetLoss | None, read: ChunkReadout | None
    ) -> HeadOutput:
        module = self.module
        transform = self.transform
        if module is None or transform is None:
            return checkpointed_head(lambda logits: logits, states, tokens, states.shape[-1], target_loss, read)

        def logits_of(hidden: Tensor) -> Tensor:
            # Calling `forward` skips the hooks. FSDP's have already run, and a plain linear head has none.
            call = module.forward if self.is_linear or fsdp.is_sharded(module) else module
            logits = call(hidden[None])[0]
            return transform(logits if self.final_bias is None else logits + self.final_bias)

        if self.is_linear:
            states = self._linear_inputs(states)[0]
        with torch.autocast(states.device.type, self.autocast_dtype, enabled=self.autocast_dtype is not None):
            return checkpointed_head(logits_of, states, tokens, transform.vocab_size, target_loss, read)

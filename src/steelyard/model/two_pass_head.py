"""A plain linear head whose log-odds are differentiable, for losses that need a whole row before any gradient."""

from typing import Any

import torch
from torch import Tensor

from steelyard.model.lm_head import HeadOutput, LogitTransform, linear_head


def two_pass_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
) -> HeadOutput:
    """As `linear_head`. The backward pass makes the logits again, which is a fourth product."""
    return HeadOutput(*_TwoPasses.apply(hidden, weight, bias, targets, transform))


class _TwoPasses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
    ) -> tuple[Tensor, Tensor]:
        log_odds, on_top, _ = linear_head(hidden, weight, bias, targets, transform, None)
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.mark_non_differentiable(on_top)
        ctx.transform = transform
        return log_odds, on_top

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, slope: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, targets = ctx.saved_tensors
        hidden, weight, bias = (
            tensor if tensor is None else tensor.detach().requires_grad_(wanted)
            for tensor, wanted in zip(inputs, ctx.needs_input_grad, strict=False)
        )
        assert hidden is not None
        assert weight is not None
        with torch.enable_grad():
            loss = linear_head(hidden, weight, bias, targets, ctx.transform, lambda odds, own: odds @ slope[own]).loss
        assert loss is not None
        loss.backward()
        return hidden.grad, weight.grad, None if bias is None else bias.grad, None, None

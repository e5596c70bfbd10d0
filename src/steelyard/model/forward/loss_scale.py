"""Guards against fp16 gradients that underflow where the caller has no loss scaler.

A token's gradient is about `1 / tokens`. Unscaled, it is 6% off in a step of 4,000 tokens, and 31% at 32,000.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from steelyard import compat
from steelyard.logging import warn
from steelyard.model.forward.verify import cached
from steelyard.model.memory import power_of_two

# A scale makes a step's gradients as large as those of this many tokens, which neither underflow nor overflow.
_SAFE_TOKENS = 16
_MAX_SCALE = 256
_MAX_UNSCALED_TOKENS = 256


def static_loss_scale(model: nn.Module, tokens: float) -> int:
    """Returns the loss scale for a step of `tokens` weighted tokens.

    It is above 1 only if some frozen weights are in fp16 and no trained weights are.
    """
    frozen = {parameter.dtype for parameter in model.parameters() if not parameter.requires_grad}
    trained = {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}
    if torch.float16 not in frozen or torch.float16 in trained:
        return 1
    return min(power_of_two(max(tokens / _SAFE_TOKENS, 1)), _MAX_SCALE)


@contextmanager
def scaled_gradients(model: nn.Module, scale: int) -> Iterator[None]:
    """Multiplies the gradients by `scale` while those of a scaled loss are added, and divides them again afterwards.

    No precision is lost if `scale` is a power of two.
    """

    def multiply(factor: float) -> None:
        gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
        if gradients:
            compat.scale_in_place(gradients, factor)

    multiply(scale)
    try:
        yield
    finally:
        multiply(1 / scale)


def warn_if_unscaled(model: nn.Module, loss: Tensor, tokens: float) -> None:
    """Warns in the backward pass, if an fp16 model's loss over many tokens has not been scaled up."""
    is_fp16 = next(model.parameters()).dtype == torch.float16
    if torch.is_autocast_enabled(loss.device.type):
        is_fp16 = torch.get_autocast_dtype(loss.device.type) == torch.float16
    if not (is_fp16 and loss.requires_grad and tokens > _MAX_UNSCALED_TOKENS):
        return

    def check(gradient: Tensor) -> None:
        if gradient.abs() <= 1:
            warn(
                "The model computes in fp16 and the loss is not scaled, so small gradients are lost. Call "
                "scaler.scale(loss).backward() with a torch.amp.GradScaler, or load the model with precision='fp32'."
            )

    # Reading the gradient waits for the GPU, so each model is checked only once.
    loss.register_hook(lambda gradient: cached(model, __name__, lambda: check(gradient)))

"""The precision of a Trainer's passes, and fp32 for the weights that a weighted trainer trains."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from steelyard.devices import HALF_DTYPES, has_native_bf16
from steelyard.model import patches

# An attribute of a trainer that has no mixed precision, but whose model came in half precision. It names that dtype.
_AUTOCAST = "steelyard_autocast"


def precision_of(trainer: Any) -> str:
    """Returns the trainer's mixed precision, or `auto`, which runs the model as it is."""
    accelerator = trainer.accelerator
    if accelerator.native_amp and accelerator.mixed_precision in HALF_DTYPES:
        return str(accelerator.mixed_precision)
    return vars(trainer).get(_AUTOCAST, "auto")


@contextmanager
def training_in_fp32(trainer: Any) -> Iterator[None]:
    """Holds the trained weights in fp32 during `train`.

    They are cast before the optimizer is made, and before a checkpoint is read into them.
    """
    with ExitStack() as stack:
        if trainer.model_init is None:
            _hold_in_fp32(trainer, trainer.model, stack)
        else:
            make = trainer.call_model_init

            def call_model_init(*args: Any, **kwargs: Any) -> nn.Module:
                model = make(*args, **kwargs)
                _hold_in_fp32(trainer, model, stack)
                return model

            stack.enter_context(patches.replaced_attribute(trainer, "call_model_init", call_model_init))
        yield


def _hold_in_fp32(trainer: Any, model: nn.Module, stack: ExitStack) -> None:
    half = [weight for weight in model.parameters() if weight.dtype in HALF_DTYPES.values()]
    trained = [weight for weight in half if weight.requires_grad]
    if not trained:
        return
    if trainer.is_fsdp_enabled and trainer.accelerator.mixed_precision != "no":
        return  # Accelerate casts them as it shards them
    dtype = trained[0].dtype
    # A few frozen weights, such as a table of positions, are cast too, so that the model can stay in fp32 afterwards.
    is_mostly_trained = 2 * _size(trained) >= _size(half)
    casts_all = trainer.is_fsdp_enabled or is_mostly_trained
    # DDP outlives `train`, and its gradient hooks would stop firing for a weight whose dtype has changed.
    is_permanent = trainer.args.world_size > 1
    stack.enter_context(patches.fp32_masters(model, "fp32" if casts_all else "auto", permanent=is_permanent))
    device = trainer.args.device
    is_faster = dtype == torch.bfloat16 and device.type != "cpu" and has_native_bf16(device)
    if not casts_all or (is_faster and not trainer.is_fsdp_enabled):
        vars(trainer)[_AUTOCAST] = next(name for name, each in HALF_DTYPES.items() if each == dtype)


def _size(weights: list[nn.Parameter]) -> int:
    return sum(weight.numel() for weight in weights)

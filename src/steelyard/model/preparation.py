"""Readies a model for training."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from steelyard.devices import HALF_DTYPES
from steelyard.errors import SteelyardError
from steelyard.logging import warn
from steelyard.model import introspect
from steelyard.model.lora import has_adapter, remark_on_frozen_stacks
from steelyard.model.quantisation import is_repacked, quantisation_of


def check_trainable(model: nn.Module, quantize: str | None) -> None:
    if quantize and quantisation_of(model) != quantize:
        raise SteelyardError(
            f"quantize: the model is already loaded. Load it with sy.load(..., quantize={quantize!r})."
        )
    if quantisation_of(model) and not has_adapter(model):
        raise SteelyardError("Quantised weights cannot be trained. Set lora to a rank, such as 16.")
    if is_repacked(model):
        raise SteelyardError(
            "bitsandbytes has repacked this model's 4-bit weights for inference, which spoils their gradients. "
            "Load it again, with sy.load."
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise SteelyardError("Every parameter of the model is frozen. Unfreeze some, or set lora.")
    remark_on_frozen_stacks(model)


@contextmanager
def fp32_masters(model: nn.Module, precision: str, *, for_good: bool = False) -> Iterator[None]:
    """Small updates vanish in half-precision weights. In an fp32 run the frozen weights are widened too.

    They stay wide afterwards if `for_good`, or if that does not leave two dtypes that cannot run together.
    """
    half = [p for p in model.parameters() if p.dtype in HALF_DTYPES.values() and type(p) is nn.Parameter]
    widened = [(p, p.dtype) for p in half if p.requires_grad or precision == "fp32"]
    for parameter, _ in widened:
        parameter.grad, parameter.data = None, parameter.data.float()
    try:
        yield
    finally:
        for parameter, dtype in widened if len(widened) < len(half) and not for_good else ():
            parameter.grad, parameter.data = None, parameter.data.to(dtype)


@contextmanager
def activation_checkpointing(model: nn.Module, enabled: bool) -> Iterator[None]:
    """Turns checkpointing on inside, unless the user already has."""
    transformer = introspect.transformer_of(model)
    if not enabled or introspect.is_checkpointed(model):
        yield
        return
    if not transformer.supports_gradient_checkpointing:
        raise SteelyardError(f"activation_checkpointing: {type(transformer).__name__} has none. Turn it off.")
    # The methods were renamed between the supported versions of transformers.
    kind = "activation" if hasattr(transformer, "activation_checkpointing_enable") else "gradient"
    getattr(transformer, f"{kind}_checkpointing_enable")({"use_reentrant": False})
    try:
        yield
    finally:
        getattr(transformer, f"{kind}_checkpointing_disable")()
        transformer.disable_input_require_grads()


def stop_on(model: nn.Module, tokenizer: Any, stop_tokens: Sequence[int]) -> None:
    """Makes generation stop on the end markers that training teaches."""
    generation = getattr(introspect.transformer_of(model), "generation_config", None)
    if generation is None:
        return
    known = generation.eos_token_id
    known = [] if known is None else [known] if isinstance(known, int) else list(known)
    if not (new := [token for token in stop_tokens if token not in known]):
        return
    generation.eos_token_id = known + new
    head = introspect.lm_head_of(model)
    if head is not None and not any(parameter.requires_grad for parameter in head.parameters()):
        warn(
            f"The data ends its answers with {tokenizer.decode(new)!r}, which this model does not stop on, and "
            "its head is frozen. It may never learn to: add the head to lora_targets, or start from a chat model."
        )

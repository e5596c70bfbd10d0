"""Cheaper ways to the same numbers, lent to a model while Steelyard runs it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from steelyard.devices import HALF_DTYPES
from steelyard.errors import SteelyardError
from steelyard.model import introspect
from steelyard.model.quantisation import keep_trainable_through


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Train or eval mode inside; afterwards each module is in the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    keep_trainable_through(model)
    model.train(training)
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


@contextmanager
def replaced_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Inside, each of these modules runs the function that it maps to."""
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, forward in forwards.items():
            if vars(module).get("forward") is forward:  # a change of mode lets hub kernels remove or replace it
                del vars(module)["forward"]


@contextmanager
def without_accelerate_autocast(model: nn.Module) -> Iterator[None]:
    """Inside, the model's forward is without the autocast that Accelerate puts into it.

    The self-check cannot turn that one off, and would take its rounding for a fault in every shortcut.
    """
    attributes = vars(introspect.unwrap(model))
    if "_original_forward" not in attributes:
        yield
        return
    wrapped, attributes["forward"] = attributes["forward"], attributes["_original_forward"]
    try:
        yield
    finally:
        attributes["forward"] = wrapped


@contextmanager
def fp32_masters(model: nn.Module, precision: str, *, permanent: bool = False) -> Iterator[None]:
    """Small updates vanish in half-precision weights. In an fp32 run the frozen weights are widened too.

    They stay wide afterwards if `permanent`, or if that does not leave two dtypes that cannot run together.
    """
    half = [p for p in model.parameters() if p.dtype in HALF_DTYPES.values() and type(p) is nn.Parameter]
    widened = [(p, p.dtype) for p in half if p.requires_grad or precision == "fp32"]
    for parameter, _ in widened:
        parameter.grad, parameter.data = None, parameter.data.float()
    try:
        yield
    finally:
        for parameter, dtype in widened if len(widened) < len(half) and not permanent else ():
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

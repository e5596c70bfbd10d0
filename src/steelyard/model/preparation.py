"""Readies a model for training, and saves it afterwards."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from steelyard.errors import SteelyardError
from steelyard.model import anatomy
from steelyard.model.adapters import has_adapter
from steelyard.notices import notice


def keep_fp32_masters(model: nn.Module, precision: str) -> None:
    """Small updates vanish in half-precision weights. In an fp32 run the frozen weights are widened too."""
    for parameter in model.parameters():
        half = parameter.dtype in (torch.float16, torch.bfloat16) and type(parameter) is nn.Parameter
        if half and (parameter.requires_grad or precision == "fp32"):
            parameter.grad = None
            parameter.data = parameter.data.float()


@contextmanager
def activation_checkpointing(model: nn.Module, enabled: bool) -> Iterator[None]:
    """Turns checkpointing on inside, unless the user already has."""
    transformer = anatomy.transformer_of(model)
    if not enabled or any(getattr(module, "gradient_checkpointing", False) for module in model.modules()):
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
    generation = getattr(anatomy.transformer_of(model), "generation_config", None)
    if generation is None:
        return
    known = generation.eos_token_id
    known = [] if known is None else [known] if isinstance(known, int) else list(known)
    if not (new := [token for token in stop_tokens if token not in known]):
        return
    generation.eos_token_id = known + new
    head = anatomy.head_of(model)
    if head is not None and not any(parameter.requires_grad for parameter in head.parameters()):
        notice(
            f"The data ends its answers with {tokenizer.decode(new)!r}, which this model does not stop on, and "
            "its head is frozen. It may never learn to: add the head to lora_targets, or start from a chat model."
        )


def save(model: Any, tokenizer: Any, folder: Path, chat_template: str | None) -> None:
    """Writes a model or an adapter as plain transformers or PEFT load it."""
    model.save_pretrained(folder)
    if chat_template is not None:
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    if has_adapter(model) and (generation := anatomy.transformer_of(model).generation_config):
        generation.save_pretrained(folder)

"""Readies a loaded model for training: its checks, its dtypes and its stop tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from steelyard.errors import SteelyardError
from steelyard.logging import warn
from steelyard.model import introspect
from steelyard.model.loading import quantisation
from steelyard.model.loading.lora import has_adapter, warn_of_unadapted_stacks
from steelyard.model.loading.saving import warn_if_text_only


def cast_frozen_to_fp16(model: nn.Module) -> None:
    """Casts bf16 weights to fp16 permanently. Autocast would keep a second copy of each for the backward pass."""
    weights = [p for p in model.parameters() if p.dtype == torch.bfloat16 and type(p) is nn.Parameter]
    if any(not weight.requires_grad for weight in weights):
        warn("The model's frozen weights are in bf16 and the run is in fp16, so they are cast to fp16 and stay so.")
        for weight in weights:
            weight.grad = None
            weight.data = weight.data.half()
    quantisation.set_compute_dtype(model, torch.float16)


def check_trainable(model: nn.Module, quantize: str | None) -> None:
    """Refuses a model that cannot be trained as it is."""
    if quantize and quantisation.quantisation_of(model) != quantize:
        raise SteelyardError(
            f"quantize: the model is already loaded. Load it with sy.load(..., quantize={quantize!r})."
        )
    if quantisation.quantisation_of(model) and not has_adapter(model):
        raise SteelyardError(quantisation.QUANTISED_NEEDS_LORA)
    if quantisation.is_repacked(model):
        raise SteelyardError(
            "bitsandbytes has repacked this model's 4-bit weights for inference, which spoils their gradients. "
            "Load it again, with sy.load."
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise SteelyardError("Every parameter of the model is frozen. Unfreeze some, or set lora.")
    warn_of_unadapted_stacks(model)
    warn_if_text_only(model)


def stop_on(model: nn.Module, tokens: Sequence[int]) -> None:
    """Adds tokens to those that end the model's generation."""
    generation = getattr(introspect.transformer_of(model), "generation_config", None)
    if generation is not None and tokens:
        generation.eos_token_id = list(dict.fromkeys([*as_token_list(generation.eos_token_id), *tokens]))


def add_stop_tokens(model: nn.Module, tokenizer: Any, stop_tokens: Sequence[int]) -> None:
    """Makes generation stop on the end markers that training teaches."""
    generation = getattr(introspect.transformer_of(model), "generation_config", None)
    if generation is None:
        return
    known = as_token_list(generation.eos_token_id)
    new = [token for token in stop_tokens if token not in known]
    if not new:
        return
    generation.eos_token_id = known + new
    head = introspect.lm_head_of(model)
    if head is not None and not any(parameter.requires_grad for parameter in head.parameters()):
        warn(
            f"The data ends its answers with {tokenizer.decode(new)!r}, which this model does not stop on, and "
            "its head is frozen, so it may never learn to stop. Add the head to lora_targets, or start from a chat "
            "model."
        )


def as_token_list(ids: int | Sequence[int] | None) -> list[int]:
    """Returns a config's `eos_token_id`, which may be one id, several or None, as a list."""
    if ids is None:
        return []
    return [ids] if isinstance(ids, int) else list(ids)

"""What can be told about a model without running it."""

import math
from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from steelyard.errors import SteelyardError

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DDP and `torch.compile`. A PEFT model stays one."""
    if isinstance(model, DataParallel):
        raise SteelyardError("DataParallel cannot split a packed batch. Use one GPU for each process.")
    if isinstance(model, DistributedDataParallel):
        return unwrap(model.module)
    return unwrap(model._modules["_orig_mod"]) if "_orig_mod" in model._modules else model  # type: ignore[arg-type]


def transformer_of(model: nn.Module) -> PreTrainedModel:
    """The transformers model under every wrapper."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    for module in modules:
        if isinstance(module, PreTrainedModel):
            return module
    raise SteelyardError(f"Expected a transformers model, not {type(model).__name__}. Load one with sy.load.")


def text_config(model: nn.Module) -> Any:
    config = transformer_of(model).config
    # For an encoder-decoder with one flat config, transformers would make a copy at each call.
    flat = config.is_encoder_decoder and not config.sub_configs
    return config if flat else config.get_text_config(decoder=True)


def has_encoder(model: nn.Module) -> bool:
    return bool(transformer_of(model).config.is_encoder_decoder)


def misplaced_generation_settings(model: nn.Module) -> dict[str, Any]:
    """Those that a user has set on the model's config, as older recipes do. transformers no longer takes them."""
    config = transformer_of(model).config
    return {name: getattr(config, name) for name in config._get_generation_parameters()}


def lm_head_of(model: nn.Module) -> nn.Module | None:
    return transformer_of(model).get_output_embeddings()


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    decoder = transformer_of(model).get_decoder()
    return [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]


def is_checkpointed(model: nn.Module) -> bool:
    """Whether layers run again in the backward pass, by transformers' means or by torch's."""
    return any(getattr(m, "gradient_checkpointing", False) or "checkpoint_fn" in vars(m) for m in model.modules())


def is_hooked(module: nn.Module) -> bool:
    return any((module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks))


def is_untouched(module: nn.Module) -> bool:
    """Whether calling `module` runs its class's `forward` and nothing else."""
    return "forward" not in vars(module) and not is_hooked(module)


def is_plain_linear(head: nn.Module) -> bool:
    """Whether calling `head` does nothing but multiply by its weight and add its bias."""
    plain_weight = type(head) is nn.Linear and type(head.weight).__name__ in ("Parameter", "DTensor")  # FSDP's
    return plain_weight and is_untouched(head)


def auxiliary_coefficient(model: nn.Module) -> float:
    """The factor of a mixture-of-experts model's balancing loss; 0 unless its config enables that."""
    config = text_config(model)
    if not getattr(config, "output_router_logits", False):
        return 0.0
    owners, names = (transformer_of(model), config), ("router_aux_loss_coef", "aux_loss_coef")
    return next((getattr(owner, name) for owner in owners for name in names if hasattr(owner, name)), 0.0)


def stable_length(model: nn.Module) -> float:
    """The length past which a row's results depend on the length of its batch, as with some kinds of RoPE."""
    config = text_config(model)
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    limit = getattr(config, "keep_window_size", None) or math.inf  # Doge attends to the top keys of the whole row
    for rope in by_layer_type or [parameters]:
        if "dynamic" in rope.get("rope_type", ""):
            # At exactly this length it keeps the frequencies of an earlier, longer batch.
            limit = min(limit, config.max_position_embeddings - 1)
        elif rope.get("rope_type") == "longrope":
            limit = min(limit, rope.get("original_max_position_embeddings", config.max_position_embeddings))
    return limit


def obstacle_to_tree(model: nn.Module) -> str | None:
    """Why the model cannot take a forest, among the reasons that a short probe might miss."""
    transformer, config = transformer_of(model), text_config(model)
    other_layers = set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS
    decoder_modules = transformer.get_decoder().modules()
    if other_layers or any(isinstance(module, nn.Conv1d) for module in decoder_modules):
        return "some of its layers mix tokens without attention"
    if not transformer._can_set_attn_implementation():
        return "its attention cannot be replaced"
    if getattr(config, "attn_temperature_tuning", False):
        return "it scales attention by a token's place in the batch"
    return None

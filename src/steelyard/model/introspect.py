"""Finds a model's parts and properties without running it."""

import math
import re
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from steelyard import compat
from steelyard.data.tokens.limits import config_of
from steelyard.distributed import fsdp
from steelyard.errors import SteelyardError
from steelyard.model.structure import found_once

_TOWER_NAME = re.compile("vision|visual|audio|image|video|speech|multi_?modal|projector|connector|perceiver")
# The classes of weights that are not quantised. FSDP's are DTensors, and those of a memory estimate are fake.
_PLAIN_WEIGHTS = {"Parameter", "DTensor", "FakeTensor"}


def unwrap(model: nn.Module) -> nn.Module:
    """Returns the model inside DDP and `torch.compile`. A PEFT model stays one."""
    if isinstance(model, DataParallel):
        raise SteelyardError("DataParallel cannot split a packed batch. Use one GPU for each rank.")
    if isinstance(model, DistributedDataParallel):
        return unwrap(model.module)
    inner = compat.uncompiled(model)
    return model if inner is model else unwrap(inner)


def transformer_of(model: nn.Module) -> PreTrainedModel:
    """Returns the transformers model under every wrapper."""
    transformer = _first_transformer(model) if isinstance(model, nn.Module) else None
    if transformer is None:
        raise SteelyardError(f"Expected a transformers model, not {type(model).__name__}. Load one with sy.load.")
    return transformer


@found_once
def _first_transformer(model: nn.Module) -> PreTrainedModel | None:
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def text_config(model: nn.Module) -> Any:
    """Returns the config of the model's text decoder."""
    config = transformer_of(model).config
    # For an encoder-decoder with one flat config, transformers would make a copy at each call.
    if config.is_encoder_decoder and not config.sub_configs:
        return config
    return config.get_text_config(decoder=True)


def data_config(model: nn.Module) -> Any:
    """Returns the config from which the model's length limits are read when data is encoded."""
    return config_of(transformer_of(model))


def query_heads_per_key_head(model: nn.Module) -> int:
    """Returns how many query heads share a key head, which is above 1 with grouped-query attention."""
    config = text_config(model)
    query_heads = getattr(config, "num_attention_heads", 1)
    return query_heads // (getattr(config, "num_key_value_heads", None) or query_heads)


def has_encoder(model: nn.Module) -> bool:
    return bool(transformer_of(model).config.is_encoder_decoder)


def lm_head_of(model: nn.Module) -> nn.Module | None:
    return transformer_of(model).get_output_embeddings()


@found_once
def layers_of(stack: nn.Module) -> list[nn.Module]:
    """Returns the transformer layers of an encoder or a decoder."""
    return [module for module in stack.modules() if isinstance(module, GradientCheckpointingLayer)]


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    return layers_of(transformer_of(model).get_decoder())


def can_checkpoint(model: nn.Module) -> bool:
    return bool(transformer_of(model).supports_gradient_checkpointing)


@found_once
def checkpointable_modules(model: nn.Module) -> list[nn.Module]:
    """Returns the modules that transformers can checkpoint, and those that are in torch's checkpoint wrapper."""
    return [
        module
        for module in model.modules()
        if hasattr(module, "gradient_checkpointing") or compat.TORCH_CHECKPOINT_FUNCTION in vars(module)
    ]


def is_checkpointed(model: nn.Module) -> bool:
    """Whether activation checkpointing is on, through transformers or through torch."""
    return any(
        getattr(module, "gradient_checkpointing", False) or compat.TORCH_CHECKPOINT_FUNCTION in vars(module)
        for module in checkpointable_modules(model)
    )


@found_once
def attention_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__.endswith("Attention")]


@found_once
def lora_layers(model: nn.Module) -> list[nn.Module]:
    """Returns PEFT's LoRA layers. They are recognised by an attribute, because importing PEFT is slow."""
    return [module for module in model.modules() if compat.child(module, "lora_A") is not None]


def is_untouched(module: nn.Module) -> bool:
    """Whether calling `module` runs its class's `forward` and nothing else."""
    return "forward" not in vars(module) and not compat.has_hooks(module)


def is_plain_linear(head: nn.Module) -> bool:
    """Whether calling `head` does nothing but multiply by its weight and add its bias."""
    if fsdp.is_sharded(head):  # FSDP adds its own hooks and makes a subclass
        return type(head).__bases__[-1] is nn.Linear and "forward" not in vars(head)
    plain_weight = type(head) is nn.Linear and type(head.weight).__name__ in _PLAIN_WEIGHTS
    return plain_weight and is_untouched(head)


def auxiliary_coefficient(model: nn.Module) -> float:
    """Returns the coefficient of a mixture-of-experts model's load-balancing loss, or 0 if that loss is off."""
    config = text_config(model)
    if not getattr(config, "output_router_logits", False):
        return 0.0
    for holder in (transformer_of(model), config):
        for name in ("router_aux_loss_coef", "aux_loss_coef"):
            if hasattr(holder, name):
                return getattr(holder, name)
    return 0.0


def stable_length(model: nn.Module) -> float:
    """Returns the length past which an example's results depend on its batch's length, as with some kinds of RoPE."""
    config = text_config(model)
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    limit = getattr(config, "keep_window_size", None) or math.inf  # Doge picks its top keys from the whole input
    for rope in by_layer_type or [parameters]:
        if "dynamic" in rope.get("rope_type", ""):
            # At exactly this length it keeps the frequencies of an earlier, longer batch.
            limit = min(limit, config.max_position_embeddings - 1)
        elif rope.get("rope_type") == "longrope":
            limit = min(limit, rope.get("original_max_position_embeddings", config.max_position_embeddings))
    return limit


def has_position_embeddings(model: nn.Module) -> bool:
    """Whether the decoder has rotary or learned positions. In some hybrids the recurrent layers stand in for them."""
    modules = transformer_of(model).get_decoder().named_modules()
    return any(re.search("rotary|rope|position", f"{name} {type(module).__name__}".lower()) for name, module in modules)


def towers_of(model: nn.Module) -> list[str]:
    """Returns the paths of the vision and audio towers and their projectors, which text never reaches."""
    transformer = transformer_of(model)
    text_parts = {transformer.get_decoder(), transformer.get_output_embeddings()}
    towers: list[str] = []
    for path, module in transformer.named_modules():
        has_tower_name = _TOWER_NAME.search(path.rpartition(".")[2])
        if has_tower_name and not is_within(path, towers) and text_parts.isdisjoint(module.modules()):
            towers.append(path)
    return towers


def is_within(path: str, parents: Iterable[str]) -> bool:
    """Whether the path of a module or a parameter lies at or under one of `parents`."""
    return any(f"{path}.".startswith(f"{parent}.") for parent in parents)


def text_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the parameters outside the towers, by their names in `model`."""
    transformer = transformer_of(model)
    in_towers: set[nn.Parameter] = set()
    for tower in towers_of(model):
        in_towers.update(transformer.get_submodule(tower).parameters())
    return {name: parameter for name, parameter in model.named_parameters() if parameter not in in_towers}


def has_experts(model: nn.Module) -> bool:
    names = (f"{path} {type(module).__name__}".lower() for path, module in model.named_modules())
    return any(re.search("expert|router|gating", name) for name in names)


def fused_experts_of(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the routed experts' fused weights, `[experts, features, features]`, by their paths."""
    found = {}
    for path, module in transformer_of(model).named_modules():
        if "expert" not in f"{path} {type(module).__name__}".lower():
            continue
        for name, weight in module.named_parameters(path, recurse=False):
            if weight.ndim == 3:
                found[name.replace(".base_layer", "")] = weight
    return found


def text_only_prefixes(model: nn.Module) -> tuple[str, str] | None:
    """Returns the decoder's path in the family's text-only class and in this model, if the two differ."""
    transformer = transformer_of(model)
    decoder = transformer.get_decoder()
    path = next((path for path, module in transformer.named_modules() if module is decoder), "")
    return ("model.", f"{path}.") if "language_model" in path else None


@found_once
def configs_in(model: nn.Module) -> list[PreTrainedConfig]:
    """Returns the distinct configs that the model's modules hold."""
    configs = {}
    for module in model.modules():
        config = vars(module).get("config")
        if isinstance(config, PreTrainedConfig):
            configs[id(config)] = config
    return list(configs.values())

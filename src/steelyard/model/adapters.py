"""LoRA through PEFT, which is imported only where it is needed."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers.pytorch_utils import Conv1D

from steelyard.errors import SteelyardError, did_you_mean, first_line
from steelyard.settings.groups import ModelSettings

_EMBEDDING = re.compile(r"(embed_tokens|wte|word_embeddings|embed_in|lm_head)(\.base_layer)?\.weight$")


def has_adapter(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def lora_settings(model: Any) -> dict[str, Any]:
    """The settings that give a model's LoRA adapter; empty if it has none."""
    config = next(iter(getattr(model, "peft_config", {}).values()), None)
    if not hasattr(config, "lora_alpha"):
        return {}
    assert config is not None
    targets = {name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "lora_A")}
    described = {"lora_alpha": float(config.lora_alpha), "lora_dropout": float(config.lora_dropout)}
    return {"lora": config.r, **described, "lora_targets": sorted(targets)}


def adapter_base(name: str) -> str | None:
    """The base model's name, if `name` is the folder of an adapter."""
    path = Path(name) / "adapter_config.json"
    if not path.is_file():
        return None
    try:
        base = json.loads(path.read_text(encoding="utf-8"))["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError):
        base = None
    if not base:
        raise SteelyardError(f"{path} names no base model. Set base_model_name_or_path in it.")
    return base


def adapter_vocabulary(folder: str) -> int | None:
    """The size of the embedding that was saved with an adapter, as it is after tokens were added."""
    path = Path(folder) / "adapter_model.safetensors"
    if not path.is_file():
        return None
    with safe_open(path, "pt") as weights:
        names = [name for name in weights.keys() if _EMBEDDING.search(name)]  # noqa: SIM118
        return weights.get_slice(names[0]).get_shape()[0] if names else None


def load_adapter(model: Any, folder: str) -> Any:
    from peft import PeftModel

    if (size := adapter_vocabulary(folder)) and size != model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(size, mean_resizing=False)
    return PeftModel.from_pretrained(model, folder, is_trainable=True)


def add_lora(model: Any, settings: ModelSettings) -> Any:
    """`model` inside a PEFT model with a new adapter."""
    from peft import LoraConfig, get_peft_model

    assert settings.lora is not None
    if has_adapter(model):
        raise SteelyardError("lora: the model already has an adapter. Leave lora out to go on training that.")
    _check_targets(model, settings.lora_targets or [])
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora,
        lora_alpha=settings.lora_alpha or 2 * settings.lora,
        lora_dropout=settings.lora_dropout,
        target_modules=settings.lora_targets or "all-linear",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise SteelyardError(f"lora_targets: {first_line(error)[:300]}. Name linear layers.") from error


def _check_targets(model: Any, targets: list[str]) -> None:
    """PEFT complains only when no name matches at all."""
    names = [name for name, _ in model.named_modules()]
    matrices = (name for name, weight in model.named_parameters(remove_duplicate=False) if weight.ndim == 2)
    layers = sorted({name.removesuffix(".weight").rpartition(".")[2] for name in matrices})
    for target in targets:
        if not any(name == target or name.endswith(f".{target}") for name in names):
            raise SteelyardError(
                f"lora_targets: no layer is named {target!r}.{did_you_mean(target, layers)} "
                f"The model has: {', '.join(layers)}."
            )

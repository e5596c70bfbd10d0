"""LoRA through PEFT, which is imported only where it is needed."""

import json
from pathlib import Path
from typing import Any

from transformers.pytorch_utils import Conv1D

from steelyard.errors import SteelyardError, did_you_mean, first_line
from steelyard.settings.groups import ModelSettings


def has_adapter(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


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


def load_adapter(model: Any, folder: str) -> Any:
    from peft import PeftModel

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

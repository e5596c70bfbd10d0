"""LoRA through PEFT, which is imported only where it is needed."""

import json
import re
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from safetensors import safe_open
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D

from steelyard.errors import SteelyardError, did_you_mean, first_line
from steelyard.model import anatomy
from steelyard.model.vocabulary import resize_embeddings
from steelyard.notices import notice_once
from steelyard.settings.model import ModelSettings

_EMBEDDING = re.compile(
    r"(embed_tokens|wte|word_embeddings|embed_in|shared|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$"
)
# So that an adapter which comes later trains them.
_added_tokens: WeakKeyDictionary[Any, list[int]] = WeakKeyDictionary()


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
        resize_embeddings(model, size, mean_resizing=False)
    if (Path(folder) / "generation_config.json").is_file():  # it knows the end markers that were trained
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return PeftModel.from_pretrained(model, folder, is_trainable=True)


def adapted(model: Any, new_tokens: list[int], settings: ModelSettings) -> Any:
    """The model with embeddings for the new tokens, inside a PEFT model if `lora` is set."""
    known = _added_tokens.get(model, [])
    if has_adapter(model) and not set(new_tokens) <= {*known, *_trainable_tokens(model)}:
        raise SteelyardError(
            "add_tokens: the model's adapter cannot train new tokens. Give add_tokens together with lora."
        )
    if new_tokens and max(new_tokens) >= anatomy.text_config(model).vocab_size:
        resize_embeddings(model, max(new_tokens) + 1, mean_resizing=True)
    _added_tokens[model] = list(dict.fromkeys([*known, *new_tokens]))
    return _add_lora(model, _added_tokens[model], settings) if settings.lora else model


def _trainable_tokens(model: Any) -> list[int]:
    rows = getattr(next(iter(model.peft_config.values())), "trainable_token_indices", None) or []
    return next(iter(rows.values())) if isinstance(rows, dict) else rows


def _add_lora(model: Any, new_tokens: list[int], settings: ModelSettings) -> Any:
    from peft import LoraConfig, get_peft_model

    assert settings.lora is not None
    if has_adapter(model):
        raise SteelyardError("lora: the model already has an adapter. Leave lora out to go on training that.")
    _check_targets(model, settings.lora_targets or [])
    if new_tokens and any(_EMBEDDING.search(f"{target}.weight") for target in settings.lora_targets or ()):
        raise SteelyardError("add_tokens trains rows of the embeddings and the head. Take those out of lora_targets.")
    config = LoraConfig(
        task_type="SEQ_2_SEQ_LM" if anatomy.has_encoder(model) else "CAUSAL_LM",
        r=settings.lora,
        lora_alpha=settings.lora_alpha or 2 * settings.lora,
        lora_dropout=settings.lora_dropout,
        target_modules=settings.lora_targets or "all-linear",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        trainable_token_indices=_token_rows(model, new_tokens),
    )
    try:
        model = get_peft_model(model, config)
    except ValueError as error:
        raise SteelyardError(f"lora_targets: {first_line(error)[:300]}. Name linear layers.") from error
    remark_on_frozen_stacks(model)
    return model


def _token_rows(model: Any, tokens: list[int]) -> Any:
    """PEFT follows the input embedding's ties by itself. A head of its own has to be named."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not tokens or head is None or head.weight is embedding.weight:
        return tokens or None
    return {name: tokens for name, module in model.named_modules() if module is embedding or module is head}


def remark_on_frozen_stacks(model: Any) -> None:
    """Names that suit a decoder may miss the whole encoder, as `q_proj` does in LED."""
    if not has_adapter(model) or not anatomy.has_encoder(model):
        return
    transformer = anatomy.transformer_of(model)
    for name, stack in (("encoder", transformer.get_encoder()), ("decoder", transformer.get_decoder())):
        if not any(hasattr(module, "lora_A") for module in stack.modules()) and lora_settings(model):
            layers = {
                path.rpartition(".")[2] for path, module in stack.named_modules() if hasattr(module, "in_features")
            }
            notice_once(
                f"The adapter misses the whole {name}, whose linear layers are {', '.join(sorted(layers))}. "
                "Add them to lora_targets, or leave that out to adapt every one."
            )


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

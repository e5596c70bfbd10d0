"""Saves a model or an adapter with all that its checkpoint came with, also what transformers does not load."""

import copy
import json
import math
import re
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig

from steelyard import compat
from steelyard.logging import warn_once
from steelyard.model import introspect
from steelyard.model.loading.lora import has_adapter, save_pretrained

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ONLY_SHARD, _EXTRA_SHARD = "model-00001-of-00001.safetensors", "model-extra.safetensors"
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)
_SENTENCEPIECE_FILE = "tokenizer.model"  # transformers no longer writes it, and llama.cpp's converter reads it
# Multi-token-prediction layers have a name of their own, or follow the last layer.
_MTP_NAME = re.compile(r"(^|[._])(mtp|nextn)")
_LAYER_NUMBER = re.compile(r"^(?:model\.|language_model\.|backbone\.)+layers\.(\d+)\.")


def save(model: Any, tokenizer: Any, folder: Path, chat_template: str | None = None, weights: Any = None) -> None:
    """Saves a model or an adapter so that plain transformers or PEFT load it. `weights` stand in for sharded ones."""
    transformer = introspect.transformer_of(model)
    compat.drop_mxfp4_unpacking(transformer)
    generation = getattr(transformer, "generation_config", None)
    # transformers loads generation settings that it refuses to save, which must not cost the weights.
    legacy = compat.legacy_generation_settings(transformer.config)
    transformer.generation_config = GenerationConfig()
    for name in legacy:
        delattr(transformer.config, name)
    try:
        save_pretrained(model, folder, state_dict=weights)
    finally:
        transformer.generation_config = generation
        vars(transformer.config).update(legacy)
    if generation is not None:
        generation = copy.copy(generation)
        vars(generation).update(legacy)
        generation.to_json_file(folder / "generation_config.json")
    if chat_template is not None:
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    _copy_side_files(transformer, folder, has_new_template=chat_template is not None)
    if not has_adapter(model):
        _copy_unloaded_tensors(transformer, folder)


def saved_names(model: Any) -> set[str]:
    """Names the tensors that `save` needs. For an adapter, those are not the frozen base's."""
    state = model.state_dict(keep_vars=True)
    if not hasattr(model, "get_base_model"):
        return set(state)
    from peft import get_peft_model_state_dict

    empty = {name: torch.empty(tensor.shape, device="meta") for name, tensor in state.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # saving gives them again
        picked = {
            id(tensor)
            for adapter in model.peft_config
            for tensor in get_peft_model_state_dict(model, dict(empty), adapter).values()
        }
    return {name for name, tensor in state.items() if tensor.requires_grad or id(empty[name]) in picked}


def warn_if_text_only(model: Any) -> None:
    """Warns of a model that was loaded without the towers of its checkpoint, as `AutoModelForCausalLM` loads some."""
    transformer = introspect.transformer_of(model)
    published = _source_config(transformer)
    if "text_config" in published and published.get("model_type") != transformer.config.model_type:
        warn_once(
            f"The model is the text-only part of {transformer.name_or_path}, so what is saved will not fit the class "
            "in which that is published, which vLLM loads. To keep the checkpoint whole, load it with sy.load."
        )


def _copy_side_files(transformer: Any, folder: Path, *, has_new_template: bool) -> None:
    names = [_SENTENCEPIECE_FILE, *(_PROCESSOR_FILES if introspect.towers_of(transformer) else ())]
    for name in names:
        is_outdated = has_new_template and name == "chat_template.json"
        if is_outdated or (folder / name).exists():
            continue
        if source := _source_file(transformer, name, download=True):
            shutil.copyfile(source, folder / name)


def _copy_unloaded_tensors(transformer: Any, folder: Path) -> None:
    """Adds the checkpoint's multi-token-prediction tensors, for which the model's class has no modules."""
    if _source_config(transformer).get("model_type") != transformer.config.model_type:
        return
    index = _source_file(transformer, _INDEX)
    shards = sorted(set(_read_json(index)["weight_map"].values())) if index else [_WEIGHTS]
    saved = _weight_map(folder)
    tensors: dict[str, Tensor] = {}
    for path in filter(None, (_source_file(transformer, name) for name in shards)):
        with safe_open(path, "pt") as file:
            names = [name for name in file.keys() if name not in saved and _is_mtp(name, transformer)]  # noqa: SIM118
            tensors |= {name: file.get_tensor(name) for name in names}
    if not tensors:
        return
    save_file(tensors, folder / _EXTRA_SHARD, {"format": "pt"})
    if (folder / _WEIGHTS).exists():  # which would be loaded in place of the index
        (folder / _WEIGHTS).rename(folder / _ONLY_SHARD)
        saved = dict.fromkeys(saved, _ONLY_SHARD)
    weight_map = saved | dict.fromkeys(tensors, _EXTRA_SHARD)
    size = sum((folder / name).stat().st_size for name in set(weight_map.values()))
    (folder / _INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2))


def _is_mtp(name: str, transformer: Any) -> bool:
    config, layer = introspect.text_config(transformer), _LAYER_NUMBER.match(name)
    if layer and int(layer[1]) >= getattr(config, "num_hidden_layers", math.inf):
        return bool(getattr(config, "num_nextn_predict_layers", 0))
    return bool(_MTP_NAME.search(name))


def _weight_map(folder: Path) -> dict[str, str]:
    """Returns the file of each tensor that `save_pretrained` wrote."""
    if (folder / _INDEX).exists():
        return _read_json(folder / _INDEX)["weight_map"]
    with safe_open(folder / _WEIGHTS, "pt") as file:
        return dict.fromkeys(file.keys(), _WEIGHTS)


def _source_config(transformer: Any) -> dict[str, Any]:
    path = _source_file(transformer, "config.json")
    return _read_json(path) if path else {}


def _source_file(transformer: Any, name: str, *, download: bool = False) -> Path | None:
    """Finds a file of the folder or the hub repository that the model was loaded from."""
    source = transformer.name_or_path
    if not source:
        return None
    if Path(source).is_dir():
        return Path(source, name) if Path(source, name).is_file() else None
    if Path(source).is_absolute():
        warn_once(f"{source} is gone, so any processor files and multi-token-prediction tensors in it are not saved.")
        return None
    try:
        revision = compat.commit_hash(transformer.config)
        return Path(hf_hub_download(source, name, revision=revision, local_files_only=not download))
    except Exception:  # the repository has no such file; and no failure of the network may cost the weights
        return None


def _read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))

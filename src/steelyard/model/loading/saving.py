"""Saves a model or an adapter with everything that its checkpoint had, including what transformers does not load."""

import copy
import json
import math
import re
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import GenerationConfig

from steelyard import compat
from steelyard.logging import warn_once
from steelyard.model import introspect
from steelyard.model.loading import bases
from steelyard.model.loading.lora import has_adapter, save_pretrained
from steelyard.model.loading.pretrained_files import INDEX, WEIGHTS, PretrainedFiles, read_json

_ONLY_SHARD = "model-00001-of-00001.safetensors"
_EXTRA_SHARD = "model-extra.safetensors"
PROCESSOR_TEMPLATE = "chat_template.json"
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    PROCESSOR_TEMPLATE,
)
_SENTENCEPIECE_FILE = "tokenizer.model"  # transformers no longer writes it, and llama.cpp's converter reads it
# Multi-token-prediction layers have a name of their own, or follow the last layer.
_MTP_NAME = re.compile(r"(^|[._])(mtp|nextn)")
_LAYER_NUMBER = re.compile(r"^(?:model\.|language_model\.|backbone\.)+layers\.(\d+)\.")
_TEXT_TENSOR = re.compile("language_model|lm_head")
# transformers reads these in the outer config, and not in `text_config`.
_OUTER_CONFIG_KEYS = ("dtype", "tie_word_embeddings", "quantization_config")


def save(model: Any, tokenizer: Any, folder: Path, chat_template: str | None = None, weights: Any = None) -> None:
    """Saves a model or an adapter for plain transformers or PEFT. `weights` are a sharded model's gathered tensors."""
    _save_model(model, folder, weights)
    if chat_template is not None:
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)

    transformer = introspect.transformer_of(model)
    files = PretrainedFiles.of(transformer)
    if files.is_gone:
        warn_once(
            f"{files.name} is gone, so any processor files and multi-token-prediction tensors in it are not saved."
        )
    has_towers = bool(introspect.towers_of(transformer))
    if has_adapter(model):
        _record_base(model, folder, files)
    elif _is_text_only(transformer):
        has_towers = _make_whole(transformer, folder, files)
    elif files.config().get("model_type") == transformer.config.model_type:
        _copy_unloaded_tensors(files, folder, lambda name: _is_mtp(name, transformer))
    _copy_side_files(files, folder, has_towers=has_towers, has_new_template=chat_template is not None)


def _save_model(model: Any, folder: Path, weights: Any) -> None:
    """Writes the weights, the config and the generation config."""
    transformer = introspect.transformer_of(model)
    compat.drop_mxfp4_unpacking(transformer)
    generation = getattr(transformer, "generation_config", None)
    # transformers loads some generation settings that it then refuses to save, and the weights would be lost.
    # So they are taken off the model while it is saved, and written separately.
    legacy = compat.legacy_generation_settings(transformer.config)
    transformer.generation_config = GenerationConfig()
    for name in legacy:
        delattr(transformer.config, name)
    try:
        with warnings.catch_warnings():
            # PEFT looks for the base's config to see whether tokens were added. A run's own copy has them already.
            warnings.filterwarnings("ignore", "Could not find a config file in .*base - ")
            save_pretrained(model, folder, state_dict=weights)
    finally:
        transformer.generation_config = generation
        vars(transformer.config).update(legacy)
    if generation is not None:
        generation = copy.copy(generation)
        vars(generation).update(legacy)
        generation.to_json_file(folder / "generation_config.json")


def saved_names(model: Any) -> set[str]:
    """Returns the names of the tensors that `save` needs. An adapter does not need those of its frozen base."""
    state = model.state_dict(keep_vars=True)
    if not hasattr(model, "get_base_model"):
        return set(state)
    from peft import get_peft_model_state_dict

    empty = {name: torch.empty(tensor.shape, device="meta") for name, tensor in state.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # saving gives the same warnings again
        picked: set[int] = set()
        for adapter in model.peft_config:
            adapter_state = get_peft_model_state_dict(model, dict(empty), adapter)
            picked.update(map(id, adapter_state.values()))
    return {name for name, tensor in state.items() if tensor.requires_grad or id(empty[name]) in picked}


def warn_if_text_only(model: Any) -> None:
    """Warns if an adapter is on a text-only class, which `AutoModelForCausalLM` loads for some multimodal models."""
    transformer = introspect.transformer_of(model)
    if has_adapter(model) and _is_text_only(transformer):
        warn_once(
            f"The model is the text-only part of {transformer.name_or_path}, so its adapter has that class's names. "
            "For the published class, which vLLM loads, export the adapter, or load the model with sy.load."
        )


def _is_text_only(transformer: Any) -> bool:
    published = PretrainedFiles.of(transformer).config()
    return "text_config" in published and published.get("model_type") != transformer.config.model_type


def _record_base(model: Any, folder: Path, files: PretrainedFiles) -> None:
    record = bases.write_record(model, folder)
    if record.is_changed and files.name and not files.is_gone:
        warn_once(
            f"The model has changed since it was loaded from {files.name}, so its adapter does not work on that model. "
            "Save the merged model too."
        )


def _make_whole(transformer: Any, folder: Path, files: PretrainedFiles) -> bool:
    """Turns a saved text-only model into the class that its checkpoint has. Returns whether that was possible."""
    # transformers saves under the names that it has loaded from. A tied head may be in only one of the two.
    published = {name for name, _ in files.tensors()}
    unknown = sorted(name for name in _weight_map(folder) if name not in published and "lm_head" not in name)
    if unknown:
        warn_once(
            f"The model is saved as the text-only part of {files.name}, which has no tensor {unknown[0]}. To keep "
            "the checkpoint whole, load it with sy.load."
        )
        return False
    _copy_unloaded_tensors(files, folder, lambda name: _is_mtp(name, transformer) or not _TEXT_TENSOR.search(name))
    text_config = read_json(folder / "config.json")
    config = files.config()
    text_config.pop("architectures", None)
    config.pop("quantization_config", None)
    config |= {name: text_config[name] for name in _OUTER_CONFIG_KEYS if name in text_config}
    config["text_config"] = text_config
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    return True


def _copy_side_files(files: PretrainedFiles, folder: Path, *, has_towers: bool, has_new_template: bool) -> None:
    names = [_SENTENCEPIECE_FILE]
    if has_towers:
        names += _PROCESSOR_FILES
    for name in names:
        is_outdated = has_new_template and name == PROCESSOR_TEMPLATE
        if is_outdated or (folder / name).exists():
            continue
        if path := files.file(name, download=True):
            shutil.copyfile(path, folder / name)


def _copy_unloaded_tensors(files: PretrainedFiles, folder: Path, is_wanted: Callable[[str], bool]) -> None:
    """Copies the checkpoint's tensors for which the model's class has no modules into an extra shard."""
    saved = _weight_map(folder)
    tensors = {name: tensor.clone() for name, tensor in files.tensors() if name not in saved and is_wanted(name)}
    if not tensors:
        return
    save_file(tensors, folder / _EXTRA_SHARD, {"format": "pt"})
    if (folder / WEIGHTS).exists():  # transformers would load this file and ignore the index
        (folder / WEIGHTS).rename(folder / _ONLY_SHARD)
        saved = dict.fromkeys(saved, _ONLY_SHARD)
    weight_map = saved | dict.fromkeys(tensors, _EXTRA_SHARD)
    size = sum((folder / name).stat().st_size for name in set(weight_map.values()))
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2))


def _is_mtp(name: str, transformer: Any) -> bool:
    """Whether a tensor belongs to a multi-token-prediction layer."""
    config = introspect.text_config(transformer)
    layer = _LAYER_NUMBER.match(name)
    if layer and int(layer[1]) >= getattr(config, "num_hidden_layers", math.inf):
        return bool(getattr(config, "num_nextn_predict_layers", 0))
    return bool(_MTP_NAME.search(name))


def _weight_map(folder: Path) -> dict[str, str]:
    """Returns the file of each tensor that `save_pretrained` wrote."""
    if (folder / INDEX).exists():
        return read_json(folder / INDEX)["weight_map"]
    with safe_open(folder / WEIGHTS, "pt") as file:
        return dict.fromkeys(file.keys(), WEIGHTS)

"""Saves a model or an adapter with all that its checkpoint came with, also what transformers does not load."""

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

_ONLY_SHARD, _EXTRA_SHARD = "model-00001-of-00001.safetensors", "model-extra.safetensors"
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
_OF_TEXT = re.compile("language_model|lm_head")
_OF_THE_WHOLE = ("dtype", "tie_word_embeddings", "quantization_config")  # transformers reads them in the outer config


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
    if chat_template is not None:
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)

    source = PretrainedFiles.of(transformer)
    if source.is_gone:
        warn_once(
            f"{source.name} is gone, so any processor files and multi-token-prediction tensors in it are not saved."
        )
    has_towers = bool(introspect.towers_of(transformer))
    if has_adapter(model):
        _record_base(model, folder, source)
    elif _is_text_only(transformer):
        has_towers = _make_whole(transformer, folder, source)
    elif source.config().get("model_type") == transformer.config.model_type:
        _copy_unloaded_tensors(source, folder, lambda name: _is_mtp(name, transformer))
    _copy_side_files(source, folder, has_towers=has_towers, has_new_template=chat_template is not None)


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
    """Warns of an adapter on a model without the towers of its checkpoint, as `AutoModelForCausalLM` loads some."""
    transformer = introspect.transformer_of(model)
    if has_adapter(model) and _is_text_only(transformer):
        warn_once(
            f"The model is the text-only part of {transformer.name_or_path}, so its adapter has that class's names. "
            "For the published class, which vLLM loads, export the adapter, or load the model with sy.load."
        )


def _is_text_only(transformer: Any) -> bool:
    published = PretrainedFiles.of(transformer).config()
    return "text_config" in published and published.get("model_type") != transformer.config.model_type


def _record_base(model: Any, folder: Path, source: PretrainedFiles) -> None:
    if bases.write_record(model, folder).is_changed and source.name and not source.is_gone:
        warn_once(
            f"The model has changed since it was loaded from {source.name}, so its adapter does not work on that. "
            "Save the merged model too."
        )


def _make_whole(transformer: Any, folder: Path, source: PretrainedFiles) -> bool:
    """Turns a saved text-only model into the class that its checkpoint has. Returns whether that was possible."""
    # transformers saves under the names that it has loaded from. A tied head may be saved on one side alone.
    published = {name for name, _ in source.tensors()}
    if strangers := sorted(name for name in _weight_map(folder) if name not in published and "lm_head" not in name):
        warn_once(
            f"The model is saved as the text-only part of {source.name}, which has no tensor {strangers[0]}. To keep "
            "the checkpoint whole, load it with sy.load."
        )
        return False
    _copy_unloaded_tensors(source, folder, lambda name: _is_mtp(name, transformer) or not _OF_TEXT.search(name))
    text_config = read_json(folder / "config.json")
    config = source.config()
    text_config.pop("architectures", None)
    config.pop("quantization_config", None)
    config |= {name: text_config[name] for name in _OF_THE_WHOLE if name in text_config}
    config["text_config"] = text_config
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    return True


def _copy_side_files(source: PretrainedFiles, folder: Path, *, has_towers: bool, has_new_template: bool) -> None:
    for name in (_SENTENCEPIECE_FILE, *(_PROCESSOR_FILES if has_towers else ())):
        is_outdated = has_new_template and name == PROCESSOR_TEMPLATE
        if is_outdated or (folder / name).exists():
            continue
        if path := source.file(name, download=True):
            shutil.copyfile(path, folder / name)


def _copy_unloaded_tensors(source: PretrainedFiles, folder: Path, is_wanted: Callable[[str], bool]) -> None:
    """Adds those of the checkpoint's tensors for which the model's class has no modules."""
    saved = _weight_map(folder)
    tensors = {name: tensor.clone() for name, tensor in source.tensors() if name not in saved and is_wanted(name)}
    if not tensors:
        return
    save_file(tensors, folder / _EXTRA_SHARD, {"format": "pt"})
    if (folder / WEIGHTS).exists():  # which would be loaded in place of the index
        (folder / WEIGHTS).rename(folder / _ONLY_SHARD)
        saved = dict.fromkeys(saved, _ONLY_SHARD)
    weight_map = saved | dict.fromkeys(tensors, _EXTRA_SHARD)
    size = sum((folder / name).stat().st_size for name in set(weight_map.values()))
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2))


def _is_mtp(name: str, transformer: Any) -> bool:
    config, layer = introspect.text_config(transformer), _LAYER_NUMBER.match(name)
    if layer and int(layer[1]) >= getattr(config, "num_hidden_layers", math.inf):
        return bool(getattr(config, "num_nextn_predict_layers", 0))
    return bool(_MTP_NAME.search(name))


def _weight_map(folder: Path) -> dict[str, str]:
    """Returns the file of each tensor that `save_pretrained` wrote."""
    if (folder / INDEX).exists():
        return read_json(folder / INDEX)["weight_map"]
    with safe_open(folder / WEIGHTS, "pt") as file:
        return dict.fromkeys(file.keys(), WEIGHTS)

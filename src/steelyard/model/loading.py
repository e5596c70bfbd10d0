"""Loads a model and its tokenizer from a name or a folder, readies them for training, and saves them."""

import copy
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig

from steelyard import compat
from steelyard.devices import HALF_DTYPES, default_device, resolve_precision
from steelyard.distributed.process_group import set_local_gpu
from steelyard.errors import SteelyardError, first_line
from steelyard.fileio import read_yaml
from steelyard.logging import run_scope, warn, warn_once
from steelyard.model import introspect
from steelyard.model.lora import (
    adapted,
    adapter_vocabulary,
    add_tokens,
    has_adapter,
    load_adapter,
    save_pretrained,
    warn_of_unadapted_stacks,
)
from steelyard.model.quantisation import is_repacked, prevent_repacking, quantisation_config, quantisation_of
from steelyard.settings.base import parse
from steelyard.settings.model import ModelSettings, WeightsSettings

_ADAPTER_CONFIG = "adapter_config.json"


@run_scope()
def load(name: str | os.PathLike[str], **settings: Any) -> tuple[Any, Any]:
    """Loads a model and its tokenizer as plain transformers or PEFT objects, on the best device, in eval mode.

    Args:
        name: A hub name, or the folder of a model or an adapter.
        **settings: `lora`, `lora_alpha`, `lora_dropout`, `lora_targets`, `quantize`, `add_tokens`, `precision`,
            `trust_remote_code`. Weights are fp32, except that a frozen base is held in `precision`.
    """
    checked, name = parse(ModelSettings, settings), os.fspath(name)
    _, tokenizer = load_description(name, checked)
    new_tokens = add_tokens(tokenizer, checked.add_tokens)
    return adapted(load_weights(name, checked), new_tokens, checked).eval(), tokenizer


def load_description(name: str, settings: WeightsSettings) -> tuple[Any, Any]:
    """Loads the config and the tokenizer, without touching the weights."""
    name = resolve_model_path(name)
    config, trust = _load_config(name, settings), settings.trust_remote_code
    base = adapter_base(name) or name
    with _explaining_errors(base):
        has_tokenizer = (Path(name) / "tokenizer_config.json").is_file()
        tokenizer = AutoTokenizer.from_pretrained(name if has_tokenizer else base, trust_remote_code=trust)
        if base != name and (size := adapter_vocabulary(name)):
            config.get_text_config(decoder=True).vocab_size = config.vocab_size = size
    # Given no files, transformers builds a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise SteelyardError(f"model: {name!r} has no tokenizer. Add one with tokenizer.save_pretrained.")
    return config, tokenizer


def load_weights(
    name: str, settings: ModelSettings, *, to_evaluate: bool = False, device: torch.device | None = None
) -> Any:
    """Loads the model as it was saved, with no new adapter."""
    set_local_gpu()
    name = resolve_model_path(name)
    config, device, base = _load_config(name, settings), device or default_device(), adapter_base(name)
    precision = resolve_precision(settings.precision, device, config)
    frozen = settings.lora or base or settings.quantize
    dtype: Any = HALF_DTYPES.get(precision, torch.float32) if frozen else torch.float32
    if to_evaluate and not settings.quantize:
        dtype = torch.float32 if device.type == "cpu" or precision == "fp32" else "auto"  # as it was saved
    options = {"dtype": dtype, "trust_remote_code": settings.trust_remote_code}
    if settings.quantize:
        options |= {"quantization_config": quantisation_config(settings.quantize, dtype), "device_map": {"": device}}
    with _explaining_errors(base or name):
        kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        model = kind.from_pretrained(base or name, **options)
        prevent_repacking(model)
        model = load_adapter(model, name) if base else model
        return model if quantisation_of(model) else model.to(device)


def _load_config(name: str, settings: WeightsSettings) -> Any:
    base = adapter_base(name) or name
    with _explaining_errors(base):
        return AutoConfig.from_pretrained(base, trust_remote_code=settings.trust_remote_code)


@contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the hub, safetensors and the tokenizers each have their exception classes
        if "trust_remote_code" in str(error):
            problem = "needs code from its repository. If you trust that, set trust_remote_code."
        elif Path(name).is_dir() and (Path(name) / "config.yaml").is_file():
            problem = f"is a run's folder. Its model is in {Path(name) / 'model'}."
        elif Path(name).exists():
            problem = f"cannot be loaded ({first_line(error)}). Give a folder that save_pretrained wrote."
        else:
            problem = (
                f"is not a folder, and the hub did not supply it ({first_line(error)}). "
                "Check the spelling; for a gated or private model, run `hf auth login`."
            )
        raise SteelyardError(f"model: {name!r} {problem}") from error


def resolve_model_path(name: str) -> str:
    """Returns an absolute path for a folder, or for an adapter on the hub, which is downloaded. Other names stay."""
    folder = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(folder):  # noqa: PTH112
        return str(Path(folder).absolute())
    return _downloaded_adapter(name) or name


def adapter_base(folder: str) -> str | None:
    """Returns the base model's name or absolute path, if `folder` holds an adapter."""
    path = Path(folder).expanduser() / _ADAPTER_CONFIG
    if not os.path.isfile(path):  # noqa: PTH113
        return None
    try:
        base = json.loads(path.read_text(encoding="utf-8"))["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError):
        base = None
    if not base or not isinstance(base, str):
        raise SteelyardError(f"{path} names no base model. Set base_model_name_or_path in it.")
    return _find_base(base, path.parent.absolute())


def _find_base(base: str, adapter: Path) -> str:
    """Finds an adapter's base model. Its path may be relative to where it was trained, and both may have moved."""
    given, trained_on = Path(base), None
    with suppress(SteelyardError):
        trained_on = read_yaml(adapter.parent / "config.yaml")[0].get("model")  # a run records an absolute path
    was_a_folder = (
        isinstance(trained_on, str) and Path(trained_on).is_absolute() and Path(trained_on).name == given.name
    )
    if was_a_folder and not given.is_absolute() and _is_model(Path(str(trained_on))):
        return str(trained_on)
    if given.is_dir():
        return str(given.absolute())
    if was_a_folder or given.is_absolute() or base.startswith("."):
        tails = [Path(*given.parts[start:]) for start in range(given.is_absolute(), len(given.parts))]
        for folder in (parent / tail for tail in tails for parent in adapter.parents):
            if _is_model(folder):
                warn_once(f"The adapter's base is no longer at {base}, so {folder} is taken for it.")
                return str(folder)
        raise SteelyardError(
            f"The base of the adapter {adapter} is not at {base}. Set base_model_name_or_path in its {_ADAPTER_CONFIG}."
        )
    return base


def _is_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() and not (folder / _ADAPTER_CONFIG).exists()


@cache
def _downloaded_adapter(name: str) -> str | None:
    from huggingface_hub import snapshot_download
    from transformers.utils import find_adapter_config_file

    # Whatever is wrong with the name is reported when it is loaded as a model.
    with suppress(OSError, ValueError):
        if find_adapter_config_file(name):
            return snapshot_download(name, ignore_patterns=["*/*"])
    return None


def save(model: Any, tokenizer: Any, folder: Path, chat_template: str | None = None, weights: Any = None) -> None:
    """Saves a model or an adapter so that plain transformers or PEFT load it. `weights` stand in for sharded ones."""
    transformer = introspect.transformer_of(model)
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


def check_trainable(model: nn.Module, quantize: str | None) -> None:
    """Refuses a model that cannot be trained as it is."""
    if quantize and quantisation_of(model) != quantize:
        raise SteelyardError(
            f"quantize: the model is already loaded. Load it with sy.load(..., quantize={quantize!r})."
        )
    if quantisation_of(model) and not has_adapter(model):
        raise SteelyardError("Quantised weights cannot be trained. Set lora to a rank, such as 16.")
    if is_repacked(model):
        raise SteelyardError(
            "bitsandbytes has repacked this model's 4-bit weights for inference, which spoils their gradients. "
            "Load it again, with sy.load."
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise SteelyardError("Every parameter of the model is frozen. Unfreeze some, or set lora.")
    warn_of_unadapted_stacks(model)


def add_stop_tokens(model: nn.Module, tokenizer: Any, stop_tokens: Sequence[int]) -> None:
    """Makes generation stop on the end markers that training teaches."""
    generation = getattr(introspect.transformer_of(model), "generation_config", None)
    if generation is None:
        return
    known = as_token_list(generation.eos_token_id)
    if not (new := [token for token in stop_tokens if token not in known]):
        return
    generation.eos_token_id = known + new
    head = introspect.lm_head_of(model)
    if head is not None and not any(parameter.requires_grad for parameter in head.parameters()):
        warn(
            f"The data ends its answers with {tokenizer.decode(new)!r}, which this model does not stop on, and "
            "its head is frozen. It may never learn to: add the head to lora_targets, or start from a chat model."
        )


def as_token_list(ids: int | Sequence[int] | None) -> list[int]:
    """Returns a config's `eos_token_id`, which may be one id, several or None, as a list."""
    if ids is None:
        return []
    return [ids] if isinstance(ids, int) else list(ids)

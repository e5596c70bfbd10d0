"""Models and tokenizers from a name or a folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from steelyard.devices import HALF_DTYPES, default_device, resolve_precision
from steelyard.distributed.process_group import take_own_gpu
from steelyard.errors import SteelyardError, first_line
from steelyard.logging import run_scope
from steelyard.model.adapter_files import adapter_base, adapter_vocabulary, located
from steelyard.model.lora import adapted, load_adapter
from steelyard.model.quantisation import keep_trainable_through, quantisation_config, quantisation_of
from steelyard.model.vocabulary import add_tokens
from steelyard.settings.base import parse
from steelyard.settings.model import ModelSettings, WeightsSettings


@run_scope()
def load(name: str | os.PathLike[str], **settings: Any) -> tuple[Any, Any]:
    """A model and its tokenizer as plain transformers or PEFT objects, on the best device, in eval mode.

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
    """The config and the tokenizer, without touching the weights."""
    name = located(name)
    config, trust = _load_config(name, settings), settings.trust_remote_code
    base = adapter_base(name) or name
    with _explained(base):
        own_tokenizer = (Path(name) / "tokenizer_config.json").is_file()
        tokenizer = AutoTokenizer.from_pretrained(name if own_tokenizer else base, trust_remote_code=trust)
        if base != name and (size := adapter_vocabulary(name)):
            config.get_text_config(decoder=True).vocab_size = config.vocab_size = size
    # Given no files, transformers builds a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise SteelyardError(f"model: {name!r} has no tokenizer. Add one with tokenizer.save_pretrained.")
    return config, tokenizer


def load_weights(
    name: str, settings: ModelSettings, *, to_evaluate: bool = False, device: torch.device | None = None
) -> Any:
    """The model as it was saved, with no new adapter."""
    take_own_gpu()
    name = located(name)
    config, device, base = _load_config(name, settings), device or default_device(), adapter_base(name)
    precision = resolve_precision(settings.precision, device, config)
    frozen = settings.lora or base or settings.quantize
    dtype: Any = HALF_DTYPES.get(precision, torch.float32) if frozen else torch.float32
    if to_evaluate and not settings.quantize:
        dtype = torch.float32 if device.type == "cpu" or precision == "fp32" else "auto"  # as it was saved
    options = {"dtype": dtype, "trust_remote_code": settings.trust_remote_code}
    if settings.quantize:
        options |= {"quantization_config": quantisation_config(settings.quantize, dtype), "device_map": {"": device}}
    with _explained(base or name):
        kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        model = kind.from_pretrained(base or name, **options)
        keep_trainable_through(model)
        model = load_adapter(model, name) if base else model
        return model if quantisation_of(model) else model.to(device)


def _load_config(name: str, settings: WeightsSettings) -> Any:
    base = adapter_base(name) or name
    with _explained(base):
        return AutoConfig.from_pretrained(base, trust_remote_code=settings.trust_remote_code)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the hub, safetensors and each tokenizer have exceptions of their own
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

"""4-bit and 8-bit weights, and 8-bit optimizer states, through bitsandbytes."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config

from steelyard.errors import SteelyardError
from steelyard.logging import warn_once
from steelyard.model import introspect

_DEQUANTISERS = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}
_LAYERS = {"Linear4bit": "4bit", "Linear8bitLt": "8bit"}
# The arguments of `BitsAndBytesConfig` that decide the values of the weights.
_OPTIONS = {
    "4bit": ("load_in_4bit", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "llm_int8_skip_modules"),
    "8bit": ("load_in_8bit", "llm_int8_threshold", "llm_int8_skip_modules"),
}
# Bits for each weight, with its share of the scales.
_BITS = {"4bit": 4.5, "8bit": 8.0}
_DOUBLE_QUANTISED_BITS = 4.13
_GPTQ_SCALE_BITS = 0.25
QUANTISED_NEEDS_LORA = "Quantised weights cannot be trained. Set lora to a rank, such as 16."


def bitsandbytes_for(setting: str) -> Any:
    """Imports bitsandbytes, or says that `setting` needs it."""
    try:
        import bitsandbytes
    except ImportError as error:
        raise SteelyardError(f"{setting} needs bitsandbytes: pip install bitsandbytes") from error
    return bitsandbytes


def quantisation_config(quantize: str, dtype: torch.dtype, recorded: Mapping[str, Any]) -> BitsAndBytesConfig:
    """Returns the config for `quantize`. An adapter's `recorded` options are used if they have the same bit width."""
    bitsandbytes_for("quantize")
    options: dict[str, Any] = {f"load_in_{quantize}": True}
    if quantize == "8bit":
        logging.getLogger("bitsandbytes.autograd._functions").addFilter(_is_not_cast_notice)
    else:
        options |= {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
    if quantize_of(recorded) == quantize:
        options |= {name: recorded[name] for name in _OPTIONS[quantize] if name in recorded}
    return BitsAndBytesConfig(**options)


def quantisation_options(model: Any) -> dict[str, Any]:
    """Returns the arguments of the `BitsAndBytesConfig` that quantises a model as this one is; empty if it is not."""
    quantize = quantisation_of(model)
    if not quantize:
        return {}
    stored = stored_quantisation(introspect.transformer_of(model).config)
    options = {name: stored[name] for name in _OPTIONS[quantize] if stored.get(name) is not None}
    return options | {f"load_in_{quantize}": True}


def quantize_of(options: Mapping[str, Any]) -> str | None:
    """Returns the value of the setting `quantize` for some `quantisation_options`."""
    return next((quantize for quantize in _OPTIONS if options.get(f"load_in_{quantize}")), None)


def stored_quantisation(config: Any) -> dict[str, Any]:
    """Returns how a checkpoint or a loaded model is quantised; empty if it is not."""
    stored = getattr(config, "quantization_config", None) or {}
    return stored if isinstance(stored, dict) else stored.to_dict()


def bits_per_weight(config: Any, quantize: str | None) -> float | None:
    """Returns the size of a quantised weight with its share of the scales, or None if the model trains unquantised."""
    stored = stored_quantisation(config)
    if stored.get("load_in_4bit"):
        return _DOUBLE_QUANTISED_BITS if stored.get("bnb_4bit_use_double_quant") else _BITS["4bit"]
    if stored.get("load_in_8bit"):
        return _BITS["8bit"]
    if "bits" in stored:  # GPTQ and AWQ
        return stored["bits"] + _GPTQ_SCALE_BITS
    return _BITS.get(quantize or "")


def dequantising_config(config: Any) -> Any:
    """Returns the config that unpacks an MXFP4 or FP8 checkpoint, whose kernels have no backward pass; else None."""
    method = stored_quantisation(config).get("quant_method")
    if method not in _DEQUANTISERS:
        return None
    warn_once(f"The model is stored in {method.upper()}, which cannot be trained, so it is unpacked as it loads.")
    return _DEQUANTISERS[method](dequantize=True)


def quantisation_of(model: nn.Module) -> str | None:
    """Returns `4bit` or `8bit` if bitsandbytes holds some of the model's layers."""
    for module in model.modules():
        layer_class = type(module)
        if layer_class.__module__.startswith("bitsandbytes") and layer_class.__name__ in _LAYERS:
            return _LAYERS[layer_class.__name__]
    return None


def prevent_repacking(model: nn.Module) -> None:
    """Keeps bitsandbytes from repacking 4-bit weights in eval mode on some CPUs, which spoils later gradients."""
    for attributes in map(vars, model.modules()):
        if "support_avx512bf16_for_cpu" in attributes:
            attributes["support_avx512bf16_for_cpu"] = False


def is_repacked(model: nn.Module) -> bool:
    states = (getattr(parameter, "quant_state", None) for parameter in model.parameters())
    return any(getattr(state, "packing_format_for_cpu", False) for state in states)


def _is_not_cast_notice(record: logging.LogRecord) -> bool:
    """Filters out the notice, given at every matmul, that bitsandbytes takes its input in fp16."""
    return "inputs will be cast" not in record.getMessage()


def set_compute_dtype(model: nn.Module, dtype: torch.dtype) -> None:
    """Makes 4-bit layers compute in `dtype`. A published checkpoint names bf16, which an older GPU lacks."""
    for module in model.modules():
        if type(module).__name__ == "Linear4bit":
            vars(module).update(compute_dtype=dtype, compute_type_is_set=True)

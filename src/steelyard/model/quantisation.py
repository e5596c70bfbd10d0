"""4-bit and 8-bit weights, and 8-bit optimizer states, through bitsandbytes."""

import logging
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig

from steelyard.errors import SteelyardError

_LAYERS = {"Linear4bit": "4bit", "Linear8bitLt": "8bit"}


def bitsandbytes_for(setting: str) -> Any:
    try:
        import bitsandbytes
    except ImportError as error:
        raise SteelyardError(f"{setting} needs bitsandbytes: pip install 'steelyard[quantize]'") from error
    return bitsandbytes


def quantisation_config(quantize: str, dtype: torch.dtype) -> BitsAndBytesConfig:
    bitsandbytes_for("quantize")
    if quantize == "8bit":
        logging.getLogger("bitsandbytes.autograd._functions").addFilter(_is_news)
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def quantisation_of(model: nn.Module) -> str | None:
    """`4bit` or `8bit`, where bitsandbytes holds some of the model's layers."""
    kinds = (type(module) for module in model.modules() if type(module).__module__.startswith("bitsandbytes"))
    return next((_LAYERS[kind.__name__] for kind in kinds if kind.__name__ in _LAYERS), None)


def keep_trainable_through(model: nn.Module) -> None:
    """On some CPUs bitsandbytes repacks 4-bit weights for good in eval mode, which spoils later gradients."""
    for attributes in map(vars, model.modules()):
        if "support_avx512bf16_for_cpu" in attributes:
            attributes["support_avx512bf16_for_cpu"] = False


def is_repacked(model: nn.Module) -> bool:
    states = (getattr(parameter, "quant_state", None) for parameter in model.parameters())
    return any(getattr(state, "packing_format_for_cpu", False) for state in states)


def _is_news(record: logging.LogRecord) -> bool:
    """bitsandbytes reports at every product that it takes its input in fp16."""
    return "inputs will be cast" not in record.getMessage()

"""Builds a model without its weights, as training would hold it, and counts the bytes that they would take."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from steelyard import compat
from steelyard.devices import HALF_DTYPES
from steelyard.model import introspect
from steelyard.model.loading.adapters import adapter_base, base_quantisation
from steelyard.model.loading.lora import apply_lora, has_adapter
from steelyard.model.loading.quantisation import bits_per_weight, stored_quantisation
from steelyard.model.loading.weights import auto_class, resolve_model_path, weights_dtype
from steelyard.settings.model import ModelSettings
from steelyard.settings.training import TrainSettings


def skeleton(name: str, config: Any, new_tokens: list[int], settings: ModelSettings) -> Any:
    """Returns what `sy.load` would, with fake tensors. `config` counts the new tokens, and `precision` is resolved."""
    from peft import PeftConfig

    name = resolve_model_path(name)
    is_adapter = bool(adapter_base(name))
    dtype = weights_dtype(settings.precision, config, settings, is_adapter=is_adapter)
    with torch.device("meta"):
        options = {"dtype": dtype, "trust_remote_code": settings.trust_remote_code}
        model = auto_class(config).from_config(copy.deepcopy(config), **options)
        if is_adapter:
            model = _with_adapter(model, PeftConfig.from_pretrained(name))
            is_quantised = settings.quantize or stored_quantisation(config)
            is_sharded = isinstance(settings, TrainSettings) and settings.parallel in ("fsdp", "hsdp")
            if not is_quantised and not is_sharded:
                trained_with = base_quantisation(name, by_run=False)
                if trained_with:  # `load_weights` would quantise the base in this way
                    model.config.quantization_config = trained_with
        model = apply_lora(model, new_tokens, settings)
    return _with_fake_tensors(model, settings.precision)


def skeleton_of(model: Any, precision: str) -> Any:
    """Returns a loaded model's copy with fake tensors, and none of the hooks and kernels that other code has added."""
    transformer = introspect.transformer_of(model)
    config = copy.deepcopy(transformer.config)
    dtype = next(p.dtype for p in transformer.parameters() if p.is_floating_point())
    with torch.device("meta"):
        replica = compat.from_config(type(transformer), config, dtype)
        if has_adapter(model):
            replica = _with_adapter(replica, copy.deepcopy(next(iter(model.peft_config.values()))))
    originals = dict(transformer.named_parameters())
    for name, parameter in introspect.transformer_of(replica).named_parameters():
        if name in originals:
            parameter.requires_grad = originals[name].requires_grad
    return _with_fake_tensors(replica, precision)


def quantised_weights(model: nn.Module, quantize: str | None) -> dict[Tensor, float]:
    """Maps each of a skeleton's weights that would be quantised to its bytes."""
    transformer = introspect.transformer_of(model)
    bits = bits_per_weight(transformer.config, quantize)
    if not bits:
        return {}
    skipped = stored_quantisation(transformer.config).get("llm_int8_skip_modules") or ()
    head = introspect.lm_head_of(model) or nn.Module()
    head_weights = set(head.parameters())
    sizes = {}
    for path, module in transformer.named_modules():
        is_skipped = any(f".{name}." in f".{path}." for name in skipped)
        if type(module) not in (nn.Linear, Conv1D) or is_skipped:
            continue
        weight = module.weight
        if not weight.requires_grad and weight not in head_weights:
            sizes[weight] = weight.numel() * bits / 8
    return sizes


def _with_adapter(model: Any, config: Any) -> Any:
    from peft import get_peft_model

    config.inference_mode = False
    if hasattr(config, "init_lora_weights"):
        config.init_lora_weights = True  # the other initialisations read the base's weights
    config.base_model_name_or_path = None
    return get_peft_model(model, config)


def _with_fake_tensors(model: Any, precision: str) -> Any:
    """Swaps meta tensors for fake ones on the CPU, which autocast works on. Weights are cast as training does."""
    fakes: dict[Tensor, Tensor] = {}

    def fake(tensor: Tensor) -> Tensor:
        is_weight = isinstance(tensor, nn.Parameter)
        dtype = tensor.dtype
        if is_weight and dtype in HALF_DTYPES.values():
            if tensor.requires_grad or precision == "fp32":
                dtype = torch.float32
            elif precision == "fp16":
                dtype = torch.float16
        empty = torch.empty(tensor.shape, dtype=dtype, device="cpu")
        return nn.Parameter(empty, tensor.requires_grad) if is_weight else empty

    with compat.fake_tensor_mode():
        for module in model.modules():
            held = vars(module) | compat.direct_parameters(module) | dict(module.named_buffers(recurse=False))
            for name, tensor in held.items():
                if isinstance(tensor, Tensor) and not compat.is_fake(tensor):
                    if tensor not in fakes:  # tied weights stay tied
                        fakes[tensor] = fake(tensor)
                    setattr(module, name, fakes[tensor])
    return model.train()

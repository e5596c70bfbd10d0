"""A plain LoRA layer that adds its update inside the second product.

PEFT writes the update out, scales it and adds it: three passes over the layer's output, and under mixed precision two
casts of its input.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from steelyard.devices import CPU
from steelyard.logging import cache_with_warnings
from steelyard.model.introspect import is_untouched
from steelyard.model.verify import TOLERANCE, close, proves


def faster_forward(layer: Any) -> Callable[..., Tensor] | None:
    """For one of PEFT's layers on unquantised weights."""
    kind = (type(layer).__module__, type(layer).__name__)  # importing PEFT would slow every start
    if kind != ("peft.tuners.lora.layer", "Linear") or type(layer.base_layer) not in (nn.Linear, Conv1D):
        return None
    bypassed = (layer.base_layer, *layer.lora_B.values())
    plain = all(is_untouched(part) and type(part.weight) is nn.Parameter for part in bypassed)
    return partial(_forward, layer) if plain and not any(layer.lora_bias.values()) and _is_proven() else None


def _forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # A user's loss may switch adapters between two passes, so this is asked at each call.
    names, base = layer.active_adapters, layer.base_layer
    plain = len(names) == 1 and names[0] in layer.lora_A and names[0] not in layer.lora_variant
    if args or kwargs or not plain or layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, x, *args, **kwargs)
    down, up = layer.lora_A[names[0]], layer.lora_B[names[0]]
    if torch.is_autocast_enabled("cpu") and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype("cpu"))
    elif x.dtype != down.weight.dtype:
        return type(layer).forward(layer, x)
    rows = x.reshape(-1, x.shape[-1])
    result = F.linear(rows, base.weight.T if isinstance(base, Conv1D) else base.weight, base.bias)
    narrow = down(layer.lora_dropout[names[0]](rows)) * layer.scaling[names[0]]
    return torch.addmm(result, narrow, up.weight.T).view(*x.shape[:-1], result.shape[1])


@cache_with_warnings
def _is_proven() -> bool:
    """Holds `_forward` against the installed PEFT's own, on a layer made for the purpose."""
    from peft import LoraConfig, inject_adapter_in_model

    def agrees() -> bool:
        config = LoraConfig(r=2, lora_alpha=3, target_modules=["0"], init_lora_weights=False)
        layer = inject_adapter_in_model(config, nn.Sequential(nn.Linear(5, 7, device=CPU)))[0].float()
        x = torch.randn(2, 3, 5, dtype=torch.float32, device=CPU, requires_grad=True)
        inputs = [x, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
        actual, expected = ([y, *torch.autograd.grad(y.square().sum(), inputs)] for y in (_forward(layer, x), layer(x)))
        return close(actual, expected, TOLERANCE[torch.float32])

    with torch.autocast("cpu", enabled=False):
        return proves("fused LoRA layers", agrees, CPU)

"""A fused LoRA forward that adds its update inside the second matmul.

PEFT computes the update, scales it and adds it, which makes three passes over the layer's output. Under mixed
precision it also casts the layer's input twice.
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
from steelyard.model.forward.verify import KERNEL_TOLERANCE, assert_close, verify_kernel
from steelyard.model.introspect import is_untouched


def faster_forward(layer: Any) -> Callable[..., Tensor] | None:
    """Returns a fused `forward` if `layer` is one of PEFT's plain LoRA layers on unquantised weights."""
    kind = (type(layer).__module__, type(layer).__name__)  # by name, because importing PEFT is slow
    if kind != ("peft.tuners.lora.layer", "Linear") or type(layer.base_layer) not in (nn.Linear, Conv1D):
        return None
    bypassed = (layer.base_layer, *layer.lora_B.values())
    plain = all(is_untouched(part) and type(part.weight) is nn.Parameter for part in bypassed)
    has_only_variants = all(name in layer.lora_variant for name in layer.lora_A)  # such as DoRA
    if not plain or has_only_variants or any(layer.lora_bias.values()):
        return None
    return partial(_forward, layer) if _verify() else None


def _forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # A user's loss may switch adapters between two passes, so this is asked at each call.
    names = layer.active_adapters
    plain = len(names) == 1 and names[0] in layer.lora_A and names[0] not in layer.lora_variant
    if args or kwargs or not plain or layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, x, *args, **kwargs)
    name = names[0]
    base = layer.base_layer
    down = layer.lora_A[name]
    up = layer.lora_B[name]
    if torch.is_autocast_enabled("cpu") and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype("cpu"))
    elif x.dtype != down.weight.dtype:
        return type(layer).forward(layer, x)
    flat = x.reshape(-1, x.shape[-1])
    base_weight = base.weight.T if isinstance(base, Conv1D) else base.weight
    result = F.linear(flat, base_weight, base.bias)
    low_rank = down(layer.lora_dropout[name](flat)) * layer.scaling[name]
    return torch.addmm(result, low_rank, up.weight.T).view(*x.shape[:-1], result.shape[1])


@cache_with_warnings
def _verify() -> bool:
    """Verifies `_forward` against the installed PEFT, on a small layer that is made for the purpose."""
    from peft import LoraConfig, inject_adapter_in_model

    def check() -> None:
        config = LoraConfig(r=2, lora_alpha=3, target_modules=["0"], init_lora_weights=False)
        layer = inject_adapter_in_model(config, nn.Sequential(nn.Linear(5, 7, device=CPU)))[0].float()
        x = torch.randn(2, 3, 5, dtype=torch.float32, device=CPU, requires_grad=True)
        inputs = [x, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]

        def with_gradients(output: Tensor) -> list[Tensor]:
            return [output, *torch.autograd.grad(output.square().sum(), inputs)]

        assert_close(with_gradients(_forward(layer, x)), with_gradients(layer(x)), KERNEL_TOLERANCE[torch.float32])

    with torch.autocast("cpu", enabled=False):
        return verify_kernel("fused LoRA layers", check, CPU)

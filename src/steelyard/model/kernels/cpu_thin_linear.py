"""A linear layer for few tokens, as in generation, with the matmul's operands swapped.

On AMD's processors MKL repacks its second operand at every call, so that should be the input and not the weight.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steelyard.devices import CPU, has_amd_with_mkl
from steelyard.logging import cache_with_warnings
from steelyard.model.forward.verify import KERNEL_TOLERANCE, assert_close, verify_kernel
from steelyard.model.introspect import is_plain_linear

_FEW_TOKENS = 6
_TILE_SIZE = 8


def faster_forward(layer: Any) -> Callable[..., Tensor] | None:
    """Returns a faster `forward` for a plain linear layer in fp32."""
    suits = is_plain_linear(layer) and layer.weight.dtype == torch.float32
    return partial(_forward, layer) if suits and has_amd_with_mkl() and _verify() else None


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    flat = x.reshape(-1, x.shape[-1])
    # A matrix times a vector has its own kernel, and a partly filled tile is slower than repacking.
    if len(flat) < 2 or (len(flat) > _FEW_TOKENS and len(flat) % _TILE_SIZE):
        return F.linear(x, layer.weight, layer.bias)
    output = (layer.weight @ flat.T).T.contiguous().view(*x.shape[:-1], layer.out_features)
    return output if layer.bias is None else output + layer.bias


@cache_with_warnings
def _verify() -> bool:
    def check() -> None:
        layer = nn.Linear(5, 7, device=CPU).float()
        x = torch.randn(2, 3, 5, dtype=torch.float32, device=CPU)
        assert_close([_forward(layer, x)], [layer(x)], KERNEL_TOLERANCE[torch.float32])

    return verify_kernel("linear layers for few tokens", check, CPU)

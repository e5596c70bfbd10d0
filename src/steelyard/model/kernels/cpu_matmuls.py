"""Sends matrix products to the processor's faster kernels. No clock is asked, so the choice never varies."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from steelyard.devices import CPU, HALF_DTYPES, has_native_bf16, processor
from steelyard.logging import cache_with_warnings
from steelyard.model.verify import TOLERANCE, close, proves

_aten = torch.ops.aten
_PRODUCTS = (_aten.mm, _aten.addmm, _aten.addmm_, _aten.bmm)
# oneDNN repacks its operands, which a thin product does not repay; nor does a narrow model repay the detour.
_THINNEST, _NARROWEST_MODEL = 64, 256


def fastest_products(precision: str, width: int) -> AbstractContextManager[Any]:
    """A context for the forward and backward passes of a model of this width. 0 stands for products that are thin."""
    if precision in HALF_DTYPES and not (precision == "bf16" and has_native_bf16(CPU)):
        return _Products(through_onednn=width >= _NARROWEST_MODEL and _onednn_is_faster(), widen=True)
    if precision != "bf16" and width >= _NARROWEST_MODEL and _onednn_is_faster():
        return _Products(through_onednn=True, widen=False)
    return nullcontext()


class _Products(TorchDispatchMode):
    """The same arithmetic by another way. With `widen`, half-precision inputs go through the fp32 kernels."""

    def __init__(self, *, through_onednn: bool, widen: bool) -> None:
        super().__init__()
        self.through_onednn, self.widened = through_onednn, tuple(HALF_DTYPES.values()) if widen else ()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, options = operation.overloadpacket, dict(kwargs or {})
        if kind not in _PRODUCTS or types or not all(own.is_cpu and own.layout == torch.strided for own in args):
            return operation(*args, **options)
        out = options.pop("out", args[0] if kind is _aten.addmm_ else None)
        onednn = self.through_onednn and kind is not _aten.bmm and not options and _suits_onednn(*args[-2:])
        if args[0].dtype not in self.widened and not (onednn and args[0].dtype == torch.float32):
            return operation(*args, **(kwargs or {}))
        wide = [tensor.float() for tensor in args]
        if onednn:
            result = _onednn_product(*wide[-2:])
            result = result if kind is _aten.mm else result.add_(wide[0])
        else:
            result = kind(*wide, **options)
        return result.to(args[0].dtype) if out is None else out.copy_(result)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    dense = right.is_contiguous() or right.T.is_contiguous()
    return dense and min(len(left), *right.shape) >= _THINNEST


def _onednn_product(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


@cache_with_warnings
def _onednn_is_faster() -> bool:
    """On AMD's processors MKL leaves AVX-512 unused, and oneDNN does not."""
    amd = "AMD" in processor().get("cpu_name", "") and processor().get("avx512_f")
    if not (amd and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False

    def agrees() -> bool:
        left, right = torch.randn(2, 70, 70, dtype=torch.float32, device=CPU)
        pairs = ((left, right), (left.T, right.T))
        return close([_onednn_product(*pair) for pair in pairs], [a @ b for a, b in pairs], TOLERANCE[torch.float32])

    with torch.autocast("cpu", enabled=False):
        return proves("oneDNN's products", agrees, CPU)

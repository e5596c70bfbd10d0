"""Sends matmuls to the CPU's faster kernels. Nothing is timed, so the choice never varies."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from steelyard import compat
from steelyard.devices import CPU, HALF_DTYPES, has_amd_with_mkl, has_native_bf16, processor
from steelyard.logging import cache_with_warnings
from steelyard.model.forward.verify import KERNEL_TOLERANCE, assert_close, verify_kernel

_aten = torch.ops.aten
_MATMULS = (_aten.mm, _aten.addmm, _aten.addmm_, _aten.bmm)
# oneDNN repacks its operands, which costs more than it saves in a thin matmul.
_MIN_DIMENSION = 64
# Intercepting every operation costs more than it saves in a narrow model.
_MIN_HIDDEN_SIZE = 256


def fast_matmuls(precision: str, hidden_size: int) -> AbstractContextManager[Any]:
    """Returns a context for a model's forward and backward passes. A `hidden_size` of 0 stands for thin matmuls."""
    if precision == "bf16" and has_native_bf16(CPU):
        return nullcontext()
    through_fp32 = precision in HALF_DTYPES
    through_onednn = hidden_size >= _MIN_HIDDEN_SIZE and _onednn_is_faster()
    if through_fp32 or through_onednn:
        return _Matmuls(through_onednn=through_onednn, through_fp32=through_fp32)
    return nullcontext()


class _Matmuls(compat.TorchDispatchMode):
    """Sends half-precision matmuls through the fp32 kernels, or fp32 matmuls through oneDNN, or both."""

    def __init__(self, *, through_onednn: bool, through_fp32: bool) -> None:
        super().__init__()
        self.through_onednn = through_onednn
        self.upcast_dtypes = tuple(HALF_DTYPES.values()) if through_fp32 else ()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind = operation.overloadpacket
        options = dict(kwargs or {})
        if kind not in _MATMULS or types or not all(arg.is_cpu and arg.layout == torch.strided for arg in args):
            return operation(*args, **options)
        in_place_out = args[0] if kind is _aten.addmm_ else None
        out = options.pop("out", in_place_out)
        onednn = self.through_onednn and kind is not _aten.bmm and not options and _suits_onednn(*args[-2:])
        dtype = args[0].dtype
        is_rerouted = dtype in self.upcast_dtypes or (onednn and dtype == torch.float32)
        if not is_rerouted:
            return operation(*args, **(kwargs or {}))
        operands = [tensor.float() for tensor in args]
        if onednn:
            result = compat.onednn_matmul(*operands[-2:])
            if kind is not _aten.mm:
                result.add_(operands[0])
        else:
            result = kind(*operands, **options)
        return result.to(dtype) if out is None else out.copy_(result)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    dense = right.is_contiguous() or right.T.is_contiguous()
    return dense and min(len(left), *right.shape) >= _MIN_DIMENSION


@cache_with_warnings
def _onednn_is_faster() -> bool:
    """Whether to prefer oneDNN: on AMD's processors it uses AVX-512, and MKL does not."""
    if not (has_amd_with_mkl() and processor().get("avx512_f") and torch.backends.mkldnn.is_available()):
        return False

    def check() -> None:
        left, right = torch.randn(2, 70, 70, dtype=torch.float32, device=CPU)
        pairs = ((left, right), (left.T, right.T))
        actual = [compat.onednn_matmul(a, b) for a, b in pairs]
        assert_close(actual, [a @ b for a, b in pairs], KERNEL_TOLERANCE[torch.float32])

    with torch.autocast("cpu", enabled=False):
        return verify_kernel("oneDNN's matmuls", check, CPU)

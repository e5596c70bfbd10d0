"""Steers PyTorch away from kernels that are slow for this work, for the length of a pass."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from steelyard.model.devices import HALF_DTYPES, has_native_bf16

_PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm)


def fastest_products(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """A context for forward and backward passes. The choice depends on the processor alone."""
    if device.type == "cuda":
        return without_cudnn_attention(device)
    native = precision == "bf16" and has_native_bf16(device)
    if device.type != "cpu" or precision not in HALF_DTYPES or native:
        return nullcontext()
    return _ThroughFp32()


@contextmanager
def without_cudnn_attention(device: torch.device) -> Iterator[None]:
    """cuDNN's attention builds a plan for each new length, which takes far longer than the attention itself."""
    if device.type != "cuda" or not torch.backends.cuda.cudnn_sdp_enabled():
        yield
        return
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


class _ThroughFp32(TorchDispatchMode):
    """The same arithmetic, several times faster: half-precision inputs and result, summed in fp32."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if operation.overloadpacket not in _PRODUCTS or args[0].dtype not in HALF_DTYPES.values():
            return operation(*args, **kwargs)
        out = kwargs.pop("out", None)
        result = operation.overloadpacket(*(tensor.float() for tensor in args), **kwargs)
        return result.to(args[0].dtype) if out is None else out.copy_(result)

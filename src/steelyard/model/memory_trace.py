"""Counts the memory of the tensors that some code creates. They may be real, or fake tensors that take no memory."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from steelyard import compat
from steelyard.devices import has_cpu_kernels, with_gpu_kernels
from steelyard.model import patches
from steelyard.model.kernels import flash


class MemoryCounter(compat.TorchDispatchMode):
    """While active, counts the bytes of each new storage for as long as it lives. `peak` is their largest sum."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = compat.fake_result(operator, args, kwargs or {})
        if result is None:
            result = operator(*args, **kwargs or {})
        known = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in known:
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _free(self, size: int) -> None:
        self.live -= size


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    storages = (leaf.untyped_storage() for leaf in compat.tree_leaves(values) if isinstance(leaf, Tensor))
    return {id(storage): storage for storage in storages}


@contextmanager
def like_a_gpu(*, has_flash: bool = False, keeps_scores: bool = False) -> Iterator[None]:
    """Temporarily makes this thread's work on a CPU keep the tensors that it would keep on a GPU.

    Flash attention has no CPU kernel, so `has_flash` works only with fake tensors. `keeps_scores` imitates a GPU whose
    fused attention has no backward pass. Training on such a GPU uses plain attention, which keeps all scores.
    """
    with ExitStack() as stack:
        stack.enter_context(with_gpu_kernels())
        for name, stand_in in _STAND_INS.items():
            stack.enter_context(patches.shared_wrapper(F, name, _on_cpu(stand_in)))
        if keeps_scores:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if has_flash:
            stack.enter_context(patches.shared_wrapper(flash, "has_flash", _has_flash))
        yield


def _has_flash(original: Callable[[torch.device], bool], device: torch.device) -> bool:
    return original(device) or (device.type == "cpu" and not has_cpu_kernels(device))


def _on_cpu(stand_in: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def wrapper(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        first = args[0] if args else next(iter(kwargs.values()))
        if first.is_cpu and not has_cpu_kernels(first.device):
            return stand_in(original, *args, **kwargs)
        return original(*args, **kwargs)

    return wrapper


def _attention(
    original: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    **options: Any,
) -> Tensor:
    """Avoids the cases in which a CPU keeps all attention scores, which a GPU's fused kernels never do.

    Those are dropout, a mask that needs a gradient, and values that are narrower than the queries.
    """
    size = value.shape[-1]
    if query.shape[-1] > size:
        value = F.pad(value, (0, query.shape[-1] - size))
    if attn_mask is not None:
        attn_mask = attn_mask.detach()
    return original(query, key, value, attn_mask, **options)[..., :size]


def _dropout(_: Any, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Saves a mask of one byte for each value, as dropout does on a GPU."""
    return torch.native_dropout(input, p, True)[0] if training and p else input


def _in_fp32(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Casts to fp32, as a GPU's autocast does for this function and a CPU's does not."""
    if torch.is_autocast_enabled("cpu"):
        args = tuple(arg.float() if isinstance(arg, Tensor) else arg for arg in args)
    return original(*args, **kwargs)


_STAND_INS: dict[str, Callable[..., Tensor]] = {
    "scaled_dot_product_attention": _attention,
    "dropout": _dropout,
    **dict.fromkeys(("layer_norm", "softmax", "softplus"), _in_fp32),
}

"""Devices and precision."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from steelyard.errors import SteelyardError
from steelyard.logging import temporarily, warn_once

CPU = torch.device("cpu")
HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Parts of the model types whose activations can exceed fp16's range.
_OVERFLOWS_FP16 = ("t5", "gemma3", "gemma4", "gpt_oss", "qwen3_5", "qwen3_moe")
_gpu_kernels = ContextVar("gpu_kernels", default=False)


def to_device(array: NDArray[Any], device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copies a host array to `device` without synchronising."""
    tensor = torch.as_tensor(array, dtype=dtype, device=CPU)  # the user may have set another default device
    if device.type in ("cpu", "mps", "meta"):  # which have no pinned memory
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def to_host(tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
    """Copies tensors to the host, and synchronises only once. They may have any dtypes that NumPy supports."""
    device = tensors[0].device
    as_bytes = [tensor.detach().to(device).reshape(-1).contiguous().view(torch.uint8) for tensor in tensors]
    copies = torch.cat(as_bytes).cpu().split([len(part) for part in as_bytes])
    # Cloning aligns the bytes in memory, which `view` requires.
    return [
        copy.clone().view(tensor.dtype).reshape(tensor.shape).numpy()
        for copy, tensor in zip(copies, tensors, strict=True)
    ]


def default_device() -> torch.device:
    device = torch.accelerator.current_accelerator(check_available=True) or CPU
    return torch.device("cuda", torch.cuda.current_device()) if device.type == "cuda" else device


def warn_of_unused_gpu(device: torch.device) -> None:
    """Warns if the machine has NVIDIA's driver, but this build of torch cannot use it."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if device.type == "cpu" and not torch.backends.cuda.is_built() and not hidden and shutil.which("nvidia-smi"):
        warn_once(
            f"This machine seems to have an NVIDIA GPU, but torch {torch.__version__} is built without CUDA, so the "
            "CPU is used. Install a build with CUDA, or set CUDA_VISIBLE_DEVICES to -1 to hide this warning."
        )


def input_device(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def has_cpu_kernels(device: torch.device) -> bool:
    """Whether to compute in the way that suits a CPU."""
    return device.type == "cpu" and not _gpu_kernels.get()


@contextmanager
def with_gpu_kernels() -> Iterator[None]:
    """Temporarily uses a GPU's chunk sizes and dtypes on the CPU, so that GPU memory can be estimated there."""
    with temporarily(_gpu_kernels, True):
        yield


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return "the CPU"
    if device.type == "mps":
        return "Apple's GPU"
    return torch.get_device_module(device).get_device_name(device)


def processor() -> Mapping[str, Any]:
    """Returns the CPU's name and features. Older versions of torch give none."""
    return getattr(torch.cpu, "get_capabilities", dict)()


def has_amd_with_mkl() -> bool:
    """Whether matmuls run through Intel's MKL on an AMD processor, where it takes slower paths."""
    return "AMD" in processor().get("cpu_name", "") and torch.backends.mkl.is_available()


def has_native_bf16(device: torch.device) -> bool:
    """Whether bf16 matmuls are faster than fp32 ones on this device."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu":
        return False
    # Intel's AVX512-BF16 without AMX is no faster than fp32; AMD's is.
    features = processor()
    return bool(features.get("amx_bf16") or (features.get("avx512_bf16") and "AMD" in features["cpu_name"]))


def lacks_bf16(device: torch.device) -> bool:
    """Whether this is a GPU before Ampere, such as a T4."""
    return device.type == "cuda" and not has_native_bf16(device)


def wider_than_fp16(device: torch.device) -> str:
    """Names the precisions with more range than fp16 that the device has, for a message."""
    return "fp32" if lacks_bf16(device) else "bf16 or fp32"


def resolve_precision(precision: str, device: torch.device, config: Any = None) -> str:
    """Returns `fp32`, `bf16` or `fp16`. `auto` is the fastest that suits the device and the model."""
    model_type = getattr(config, "model_type", "")
    overflows = any(family in model_type for family in _OVERFLOWS_FP16)
    if precision == "auto":
        if has_native_bf16(device):
            return "bf16"
        if device.type == "cuda" and not overflows:
            return "fp16"
        return "fp32"
    if precision == "fp16" and overflows:
        warn_once(f"{model_type} often overflows in fp16. If the loss is not finite, use {wider_than_fp16(device)}.")
    if precision == "bf16" and lacks_bf16(device):
        raise SteelyardError("precision: this GPU has no bf16. Use auto, which takes fp16 where the model allows it.")
    return precision


def fp32_matmul_dtype(device: torch.device) -> torch.dtype:
    """Returns the dtype that is as precise as fp32 matmuls are now. For TF32 that is fp16, with as many digits."""
    backends = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}
    if device.type not in backends:
        return torch.float32
    coarser = {"tf32": torch.float16, "bf16": torch.bfloat16}
    return coarser.get(backends[device.type].matmul.fp32_precision, torch.float32)


def mixed_precision(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """Returns the autocast context for a resolved precision."""
    if precision not in HALF_DTYPES:
        return nullcontext()
    return torch.autocast(device.type, HALF_DTYPES[precision])


@contextmanager
def without_cudnn_attention(device: torch.device) -> Iterator[None]:
    """Temporarily disables cuDNN's attention. It plans for each new length, which takes longer than the attention."""
    if device.type != "cuda" or not torch.backends.cuda.cudnn_sdp_enabled():
        yield
        return
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


def fork_rng(device: torch.device) -> AbstractContextManager[Any]:
    """Returns a context that restores torch's random state, on the host and on `device`."""
    accelerators = [] if device.type == "cpu" else [device]
    return torch.random.fork_rng(accelerators, device_type=device.type)


def checkpoint_options(device: torch.device) -> dict[str, Any]:
    """Returns the arguments for torch's activation checkpointing on a device."""
    if device.type == "mps":
        return {"use_reentrant": False, "context_fn": replaying_mps_rng}
    return {"use_reentrant": False}


def replaying_mps_rng() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Is the `context_fn` for activation checkpointing on MPS. It makes dropout the same in both forward passes.

    On all other devices, torch does that itself.
    """
    state = torch.mps.get_rng_state()

    @contextmanager
    def replay() -> Iterator[None]:
        later = torch.mps.get_rng_state()
        torch.mps.set_rng_state(state)
        try:
            yield
        finally:
            torch.mps.set_rng_state(later)

    return nullcontext(), replay()


def seed_torch(key: Sequence[int], device: torch.device) -> None:
    """Seeds the two generators that `fork_rng` restores, and no other."""
    seed = key[0]
    if len(key) > 1:
        seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    elif device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)

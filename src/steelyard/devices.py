"""Devices and precision."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from steelyard.errors import SteelyardError
from steelyard.logging import warn_once

CPU = torch.device("cpu")
HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
WIDER_PRECISION = "set precision to fp32, or to bf16 if the device has it"


def to_device(array: NDArray[Any], device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copies a host array to `device` without synchronising."""
    tensor = torch.as_tensor(array, dtype=dtype)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def default_device() -> torch.device:
    device = torch.accelerator.current_accelerator(check_available=True) or CPU
    return torch.device("cuda", torch.cuda.current_device()) if device.type == "cuda" else device


def warn_of_unused_gpu(device: torch.device) -> None:
    """Warns if the machine has NVIDIA's driver, but this build of torch cannot use it."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if device.type == "cpu" and not torch.backends.cuda.is_built() and not hidden and shutil.which("nvidia-smi"):
        warn_once(
            f"This machine seems to have an NVIDIA GPU, but torch {torch.__version__} is built without CUDA, so the "
            "CPU is used. Install a build with CUDA; or to stay on the CPU quietly, set CUDA_VISIBLE_DEVICES to -1."
        )


def input_device(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def processor() -> Mapping[str, Any]:
    """Returns the CPU's name and features. Older versions of torch give none."""
    return getattr(torch.cpu, "get_capabilities", dict)()


def has_native_bf16(device: torch.device) -> bool:
    """Whether bf16 matmuls are faster than fp32 ones on this device."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu":
        return False
    # Intel's AVX512-BF16 without AMX is no faster than fp32; AMD's is.
    features = processor()
    return bool(features.get("amx_bf16") or (features.get("avx512_bf16") and "AMD" in features["cpu_name"]))


def resolve_precision(precision: str, device: torch.device, config: Any = None) -> str:
    """Returns `fp32`, `bf16` or `fp16`. `auto` is the fastest that suits the device and the model."""
    model_type = getattr(config, "model_type", "")
    overflows = "t5" in model_type or model_type in ("gemma3", "gemma3_text")  # its activations exceed fp16's range
    if precision == "auto":
        if has_native_bf16(device):
            return "bf16"
        return "fp16" if device.type == "cuda" and not overflows else "fp32"
    if precision == "fp16" and overflows:
        warn_once(f"T5 and Gemma 3 often overflow in fp16. If the loss is not finite, {WIDER_PRECISION}.")
    if precision == "bf16" and device.type == "cuda" and not has_native_bf16(device):
        raise SteelyardError("precision: this GPU has no bf16. Use fp16 or auto.")
    return precision


def mixed_precision(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """Returns the autocast context for a resolved precision."""
    if precision not in HALF_DTYPES:
        return nullcontext()
    return torch.autocast(device.type, HALF_DTYPES[precision])


@contextmanager
def without_cudnn_attention(device: torch.device) -> Iterator[None]:
    """Temporarily disables cuDNN's attention, whose plan for each new length takes longer than the attention."""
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
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` means that memory ran out. torch has an exception class for that on accelerators only."""
    signs = ("can't allocate memory", "not enough memory", "bad_alloc", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def seed_torch(key: Sequence[int], device: torch.device) -> None:
    """Seeds the two generators that `fork_rng` restores, and no other."""
    seed = key[0] if len(key) == 1 else int(np.random.SeedSequence(key).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    elif device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)

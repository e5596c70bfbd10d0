"""How much memory a device has for this process, and how much the process takes."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

GB = 1e9
_DRIVER_BYTES = 0.6 * GB  # what a process takes on a GPU before it has any tensor
_USABLE_SHARE = 0.92  # the rest is lost in the allocator's gaps
_MPS_CACHE_SHARE = 0.8  # of the recommended memory
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")  # cgroups 2 and 1


def available_memory(device: torch.device) -> int:
    """Returns the device's memory in bytes. On a GPU, what other processes hold, such as a desktop, is subtracted."""
    if device.type == "cpu":
        return _host_memory()
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    allocatable, total = _allocatable_and_total(device)
    # The driver's share is added back because `usable_memory` always subtracts it, also from a size given to `plan`.
    return int(min(allocatable + _DRIVER_BYTES, total))


def usable_memory(available: float, *, is_gpu: bool = True) -> float:
    """Returns how many of the `available` bytes can be used. On a GPU, the driver takes some of them."""
    usable = _USABLE_SHARE * available
    if not is_gpu:
        return usable
    return max(usable - _DRIVER_BYTES, 0.5 * available)


def _host_memory() -> int:
    """Returns the host's bytes, or in a container its limit."""
    total = psutil.virtual_memory().total
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # without a limit, the file is missing or says "max"
            total = min(total, int(Path(path).read_bytes()))
    return total


def resident_memory() -> int:
    """Returns the bytes that this process holds on the host now."""
    return psutil.Process().memory_info().rss


def _allocatable_and_total(device: torch.device) -> tuple[float, int]:
    """Returns the most bytes that this process's allocator could hold now, and the size of the card."""
    module = torch.get_device_module(device)
    free, total = module.mem_get_info(device)
    allocatable = free + module.memory_reserved(device)
    if device.type == "cuda":
        allocatable = min(allocatable, torch.cuda.get_per_process_memory_fraction(device) * total)
    return allocatable, total


@contextmanager
def without_spilling(device: torch.device) -> Iterator[None]:
    """Temporarily caps the allocator on Windows, so that a full GPU raises an error and the work is made smaller.

    NVIDIA's driver there would move tensors into the host's memory instead, and the run would only become slow.
    """
    if sys.platform != "win32" or device.type != "cuda":
        yield
        return
    original = torch.cuda.get_per_process_memory_fraction(device)
    allocatable, total = _allocatable_and_total(device)
    torch.cuda.set_per_process_memory_fraction(allocatable / total, device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(original, device)


def trim_cache(device: torch.device) -> None:
    """Empties the cache of Apple's GPU if it is near the memory budget. Call it after each micro-batch.

    That cache grows with each new shape, and torch frees it only when the machine is already swapping.
    """
    if device.type == "mps" and torch.mps.driver_allocated_memory() > _MPS_CACHE_SHARE * available_memory(device):
        empty_cache(device)


def empty_cache(device: torch.device) -> None:
    """Empties the cache of Apple's GPU. The other allocators do so themselves before they give up."""
    if device.type == "mps":
        torch.mps.empty_cache()


def allocated_memory(device: torch.device) -> int:
    """Returns the bytes of this process's tensors on an accelerator."""
    if device.type == "mps":
        return torch.mps.current_allocated_memory()
    return torch.get_device_module(device).memory_allocated(device)


def peak_memory(device: torch.device) -> int:
    """Returns the most bytes that the process has held. On a GPU only tensors count, and on the host everything."""
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()  # it counts no peak, but keeps the blocks that it has used
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    with suppress(OSError):  # Linux's getrusage would count the peak of the process that started this one
        if found := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return int(found[1]) * 1024
    import resource

    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def peak_memory_gb(device: torch.device) -> float:
    return round(peak_memory(device) / GB, 2)


def reset_peak_memory(device: torch.device) -> None:
    if device.type not in ("cpu", "mps"):
        torch.get_device_module(device).reset_peak_memory_stats(device)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` means that memory ran out. torch has an exception class for that on accelerators only."""
    signs = ("can't allocate memory", "not enough memory", "bad_alloc", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)

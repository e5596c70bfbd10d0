"""Changes process-wide settings. The command may do that, but the library must not."""

import ctypes
import os
import platform
import sys
import threading
import time
from functools import cache
from importlib.abc import MetaPathFinder
from typing import Any

import psutil

_M_TRIM_THRESHOLD = -1  # glibc's parameters of mallopt
_M_MMAP_MAX = -4
_HEAP_SLACK = 0.1  # freed memory may raise the peak by this fraction; the memory estimate assumes the same
_HEAP_CHECK_SECONDS = 0.02
# oneDNN, and torch around it, each cache a kernel for every shape of a CPU's matmuls. Almost every micro-batch has new
# shapes, so their default of 1,024 kernels fills over 600 MB with kernels that are not used again.
_KERNEL_CACHE_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
_CACHED_KERNELS = 128


def prepare_process() -> None:
    """Quiets the libraries, and limits the memory that they keep. Call it before importing transformers."""
    if sys.stderr.isatty():
        sys.meta_path.insert(0, _WithoutTransformersBars())
    else:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    for name in _KERNEL_CACHE_VARIABLES:
        os.environ.setdefault(name, str(_CACHED_KERNELS))
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        _reuse_freed_memory()


class _WithoutTransformersBars(MetaPathFinder):
    """Hides transformers' progress bars for loading and saving weights. The hub's download and upload bars stay.

    Importing transformers is slow, and would delay the error for a mistyped path. So this is an import hook, which
    acts only when other code imports transformers.
    """

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name == "transformers.modeling_utils":
            from transformers.utils.logging import set_tqdm_hook

            set_tqdm_hook(lambda make, args, options: make(*args, **options | {"disable": True}))


@cache
def _reuse_freed_memory() -> None:
    """Makes glibc keep freed blocks. If it returned them to the OS, every step would pay their page faults again."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    threading.Thread(target=_trim_at_each_peak, args=(libc,), name="steelyard-heap", daemon=True).start()


def _trim_at_each_peak(libc: ctypes.CDLL) -> None:
    """Returns the heap's free pages to the OS whenever the process is about to reach a new peak.

    Tensors of changing sizes leave gaps in the heap, which could double the peak. A process grows only when no gap
    is large enough, so the pages that are free at that moment are unlikely to be needed again soon.
    """
    process = psutil.Process()

    def held() -> int:
        memory = process.memory_info()
        return memory.rss - memory.shared  # without mapped files, such as the weights while they load

    limit = 0.0
    while True:
        time.sleep(_HEAP_CHECK_SECONDS)
        if held() > limit:
            libc.malloc_trim(0)
            limit = max(limit, (1 + _HEAP_SLACK) * held())

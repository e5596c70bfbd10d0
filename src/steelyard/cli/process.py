"""Settings of the whole process, which the command may make and the library may not."""

import ctypes
import os
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def prepare_process(settings: object) -> None:
    """Call before transformers is imported."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    # glibc hands large blocks back at once, so that every step pays the page faults for them again.
    # Keeping them can double the peak, which would undo the settings that are there to save memory.
    frugal = any(getattr(settings, name, None) for name in ("quantize", "activation_checkpointing"))
    if platform.libc_ver()[0] == "glibc" and not frugal and not any(name.startswith("MALLOC_") for name in os.environ):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)

"""Tunes the whole process, as a command may and a library may not."""

import ctypes
import os
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # glibc's parameters of mallopt


def prepare_process(settings: object) -> None:
    """Tunes the whole process, as a command may and a library may not. Call it before importing transformers."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    libc = ctypes.CDLL(None)
    if getattr(settings, "parallel", None) in ("fsdp", "hsdp"):
        libc.mallopt(_M_MMAP_THRESHOLD, 2**20)  # or the heap would keep the room of layers that were gathered
    elif not any(getattr(settings, name, None) for name in ("quantize", "activation_checkpointing")):
        # glibc returns large blocks to the OS at once, so that every step pays the page faults for them again.
        # Keeping them can double the peak, which would undo the settings that are there to save memory.
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)

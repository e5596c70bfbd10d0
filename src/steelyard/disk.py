"""Writing that a crash, a power cut or a full disk cannot leave half done, by POSIX's rules and by Windows'."""

import os
import re
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from steelyard.errors import SteelyardError, first_line

LEFTOVERS = _PARTIAL, _OLD = ".being-written", ".being-removed"
_RENAME_WAITS = (0.05, 0.2, 1, 3)


@contextmanager
def whole_folder(final: Path) -> Iterator[Path]:
    """A folder to fill, which appears as `final` only once it is complete and on the disk."""
    partial, old = (final.with_name(final.name + suffix) for suffix in LEFTOVERS)
    with writing(final.parent):
        try:
            remove(partial)
            partial.mkdir(parents=True)
            yield partial
            for path in (*partial.rglob("*"), partial):
                if not path.is_symlink():
                    flush(path)
            if final.exists():  # Windows renames nothing onto a folder
                remove(old)
                _rename(final, old)
            _rename(partial, final)
            flush(final.parent)
            remove(old)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def write_whole(path: Path, texts: Iterable[str]) -> None:
    """The same for a file of text, in UTF-8."""
    partial = path.with_name(path.name + _PARTIAL)
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        with new_file(partial) as file:
            file.writelines([texts] if isinstance(texts, str) else texts)
        flush(partial)
        _rename(partial, path)


def new_file(path: Path) -> IO[str]:
    """Opens a temporary file for UTF-8 text. A link that has its name is removed, and never followed."""
    path.unlink(missing_ok=True)
    return path.open("x", encoding="utf-8", errors="backslashreplace", newline="")


def remove(path: Path) -> None:
    """A folder loses its name first, so that half of it is never taken for all."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    if path.suffix not in LEFTOVERS:
        remove(old := path.with_name(path.name + _OLD))
        _rename(path, old)
        path = old
    shutil.rmtree(path, ignore_errors=True)


def checksum(path: Path) -> int:
    """A file's CRC-32."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value


def flush(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # which cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems refuse it for a folder
            raise
    finally:
        os.close(descriptor)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers report the system's errors as exceptions of their own.
        if not isinstance(error, OSError) and not re.search(r"os error \d+|IoError", str(error)):
            raise
        reason = getattr(error, "strerror", None) or first_line(error)
        raise SteelyardError(f"out: cannot write to {folder} ({reason}). Check its space and permissions.") from error


def _rename(source: Path, target: Path) -> None:
    """On Windows a virus scanner or a viewer may hold a file for a moment."""
    for wait in _RENAME_WAITS:
        try:
            source.replace(target)
            return
        except PermissionError:
            time.sleep(wait)
    source.replace(target)

"""Atomic writes that work on POSIX and on Windows, and the JSON Lines files that Steelyard keeps."""

import json
import math
import os
import re
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from steelyard.errors import SteelyardError, first_line

_PARTIAL = ".being-written"
_OLD = ".being-removed"
LEFTOVERS = (_PARTIAL, _OLD)  # the suffixes of what a killed process may leave behind
_RENAME_WAITS = (0.05, 0.2, 1, 3)  # seconds
# What `json.dumps` leaves as it is, although a terminal or an editor acts on it: the control characters from DEL on,
# the separators of lines and paragraphs, and the characters that change the direction of text.
_CONTROLS = re.compile(r"[\x7f-\x9f\u2028\u2029\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]")


@contextmanager
def atomic_folder(final: Path) -> Iterator[Path]:
    """Yields a folder to fill, which appears as `final` only once it is complete and on the disk."""
    partial = final.with_name(final.name + _PARTIAL)
    old = final.with_name(final.name + _OLD)
    with writing(final.parent):
        finish_replacing(final)
        try:
            remove(old)
            remove(partial)
            partial.mkdir(parents=True)
            yield partial
            for path in (*partial.rglob("*"), partial):
                if not path.is_symlink():
                    flush(path)
            if final.exists():  # nothing can be renamed onto a folder that has files
                rename(final, old)
            with suppress(FileNotFoundError):  # a reader has just done it, in `finish_replacing`
                rename(partial, final)
            flush(final)
            flush(final.parent)
            remove(old)
        finally:
            finish_replacing(final)
            shutil.rmtree(partial, ignore_errors=True)


def finish_replacing(final: Path) -> None:
    """Completes an `atomic_folder` that was stopped between its two renames, when no folder had the name."""
    partial = final.with_name(final.name + _PARTIAL)
    old = final.with_name(final.name + _OLD)
    with suppress(OSError):  # another process was faster, or the folder may only be read
        if old.is_dir() and partial.is_dir() and not partial.is_symlink() and not os.path.lexists(final):
            rename(partial, final)


def write_atomic(path: Path, texts: Iterable[str], when_written: Callable[[Path], None] | None = None) -> None:
    """Writes a UTF-8 file, which appears only once it is complete and on the disk.

    `when_written` is called with the complete file, just before that gets its name.
    """
    if isinstance(texts, str):
        texts = [texts]
    partial = path.with_name(path.name + _PARTIAL)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with new_file(partial) as file:
                file.writelines(texts)
            flush(partial)
            if when_written:
                when_written(partial)
            rename(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def new_file(path: Path) -> IO[str]:
    """Opens a temporary file for UTF-8 text. A link that has its name is removed, and never followed."""
    path.unlink(missing_ok=True)
    return path.open("x", encoding="utf-8", errors="backslashreplace", newline="")


def remove(path: Path) -> None:
    """Deletes a file or a folder. A folder is renamed first, so that a half-deleted one never looks complete."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    if path.suffix not in LEFTOVERS:
        old = path.with_name(path.name + _OLD)
        remove(old)
        rename(path, old)
        path = old
    shutil.rmtree(path, ignore_errors=True)


def checksum(path: Path) -> int:
    """Returns a file's CRC-32."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value


def flush(path: Path) -> None:
    """Forces a file or a folder onto the disk, by `fsync`."""
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder
        return
    mode = os.O_RDONLY if path.is_dir() else os.O_RDWR
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems refuse it for a folder
            raise
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failed write into a `SteelyardError` that names `path`."""
    try:
        yield
    except SteelyardError:
        raise
    except Exception as error:
        # safetensors and tokenizers report the system's errors as exceptions of their own.
        if not isinstance(error, OSError) and not re.search(r"os error \d+|IoError", str(error)):
            raise
        reason = getattr(error, "strerror", None) or first_line(error)
        raise SteelyardError(f"out: cannot write to {path} ({reason}). Check its space and permissions.") from error


def rename(path: Path, target: Path) -> None:
    """Renames with retries, since on Windows a virus scanner or a viewer may hold a file for a moment."""
    for wait in _RENAME_WAITS:
        try:
            path.replace(target)
            return
        except PermissionError:
            time.sleep(wait)
    path.replace(target)


def json_line(record: Mapping[str, Any]) -> str:
    """Serialises a record. Infinity and NaN become null, and objects that JSON does not know become text."""
    line = json.dumps(_json_value(record), ensure_ascii=False)
    line = _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", line)
    return line.encode(errors="backslashreplace").decode() + "\n"


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the records of a file that Steelyard wrote, if it exists. A line that a crash has cut off is skipped."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for text in file:
            try:
                line = json.loads(text)
            except (ValueError, RecursionError):
                continue
            if isinstance(line, dict):
                yield line


def _json_value(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): _json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_value(item) for item in value]
    if hasattr(value, "tolist"):
        return _json_value(value.tolist())
    return str(value)

"""Tokenised data on disk, under a hash of everything that it depends on."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock, Timeout

from steelyard.data.readers.opening import DataReader
from steelyard.data.store.builder import SAVED_FILES, ExamplesBuilder, load_examples, save_examples
from steelyard.data.store.table import Examples, stats_of
from steelyard.errors import SteelyardError, first_line
from steelyard.logging import warn

Arrays = dict[str, Any]
Stored = TypeVar("Stored")
# Less than this is tokenised about as fast as it is fingerprinted.
_SMALLEST_CACHED_BYTES = 2**20
_DEFAULT_GIGABYTES = 20
_ARRAYS_FILE = "arrays.npz"
_FILES_OF_0_1 = ("index", "tokens", "weights", "records", "record_ends", "tally.json")
_ENTRY_FILES = (*SAVED_FILES, _ARRAYS_FILE, *_FILES_OF_0_1)


def cache_key(source: DataReader, tokenizer: Any, *settings: Any) -> str | None:
    """Hashes all that the examples depend on. None means too little data, or that a change could go unseen."""
    size = sum(file.stat().st_size for file in source.files) if source.dataset is None else source.dataset.data.nbytes
    if size < _SMALLEST_CACHED_BYTES or not getattr(tokenizer, "is_fast", False):
        return None
    inputs = (
        (type(tokenizer).__name__, tokenizer.special_tokens_map, tokenizer.split_special_tokens),
        (tokenizer.chat_template, tokenizer.backend_tokenizer.to_str()),
        (version("transformers"), version("tokenizers"), source.label_names, source.files, source.transform, settings),
    )
    hasher = hashlib.sha256(repr(inputs).encode())
    if source.dataset is not None:
        # Its own fingerprint tells how it was made, not what it holds.
        hasher.update(source.dataset._fingerprint.encode())
        for table in filter(None, (source.dataset.data, source.dataset._indices)):
            for chunk in (chunk for column in table.columns for chunk in column.chunks):
                for buffer in filter(None, chunk.buffers()):
                    hasher.update(buffer)
    # The code that makes the examples counts too, so that no upgrade meets a stale cache.
    for path in [*sorted(Path(str(files("steelyard"))).rglob("*.py")), *source.files]:
        try:
            with path.open("rb") as file:
                while block := file.read(2**22):
                    hasher.update(block)
                hasher.update(file.tell().to_bytes(8, "little"))
        except OSError:  # the reader will say what is wrong
            return None
    return hasher.hexdigest()[:32]


def cached(key: str | None, build: Callable[[ExamplesBuilder], Examples]) -> Examples:
    """Loads the examples under `key`, after building them if they are not there. Without a key they stay in memory."""

    def write(entry: Path) -> None:
        with closing(ExamplesBuilder(entry.parent)) as builder:
            save_examples(build(builder), entry)

    examples, is_reused = _entry(key, load_examples, write)
    if examples is None:
        return build(ExamplesBuilder())
    if is_reused:
        for message in stats_of(examples).warnings:
            warn(message)
    return examples


def cached_arrays(key: str | None, compute: Callable[[], Arrays]) -> Arrays:
    """Does the same for named arrays. The warnings that computing them gave are not repeated."""
    arrays, _ = _entry(key, _load_arrays, lambda entry: np.savez(entry / _ARRAYS_FILE, **compute()))
    return arrays or compute()


def _load_arrays(folder: Path) -> Arrays | None:
    """Returns None unless they are whole, which the archive's checksums tell."""
    with suppress(OSError, ValueError, EOFError, RuntimeError, BadZipFile), (folder / _ARRAYS_FILE).open("rb") as file:
        return dict(np.load(file))
    return None


def _entry(
    key: str | None, load: Callable[[Path], Stored | None], write: Callable[[Path], None]
) -> tuple[Stored | None, bool]:
    """Returns what is stored under `key`, or None if it cannot be stored; and whether it was there before."""
    if key is None:
        return None, False
    folder = _cache_folder() / key
    if (stored := _reused(folder, load)) is not None:
        return stored, True
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.parent / f".{key[0]}.lock"):  # of a machine's ranks, one builds it and the others wait
            if (stored := _reused(folder, load)) is not None:
                return stored, True
            _store(folder, load, write)
    except OSError as error:
        warn(f"Cannot cache the data in {folder.parent} ({first_line(error)}). Set STEELYARD_CACHE to a folder.")
    return load(folder), False


def _reused(folder: Path, load: Callable[[Path], Stored | None]) -> Stored | None:
    if (stored := load(folder)) is not None:
        with suppress(OSError):  # the least recently used entry is the first to go
            os.utime(folder)
    return stored


def _store(folder: Path, load: Callable[[Path], Any], write: Callable[[Path], None]) -> None:
    """`write` fills the folder that it is given, and may keep temporary files beside that."""
    cache, limit = folder.parent, _size_limit()
    with ExitStack() as stack:
        # A partial entry is locked for as long as its writer lives, which tells it from one that a kill has left.
        with FileLock(cache / ".lock"):
            _remove_abandoned(cache)
            partial = Path(tempfile.mkdtemp(prefix="partial-", dir=cache))
            stack.callback(shutil.rmtree, partial, ignore_errors=True)
            stack.enter_context(FileLock(partial / ".lock"))
        (entry := partial / "entry").mkdir()
        write(entry)
        if load(folder) is None:  # else another process was faster
            shutil.rmtree(folder, ignore_errors=True)
            entry.rename(folder)
    with suppress(OSError):  # another process may be evicting too
        _evict(cache, limit, keep=folder)


def _remove_abandoned(cache: Path) -> None:
    for partial in cache.glob("partial-*"):
        if partial.is_dir() and all(path.name in (".lock", "entry", *_ENTRY_FILES) for path in partial.iterdir()):
            with suppress(Timeout, OSError):
                FileLock(partial / ".lock", timeout=0).acquire().lock.release()  # times out if its writer lives
                shutil.rmtree(partial, ignore_errors=True)


def _evict(cache: Path, limit: float, keep: Path) -> None:
    """Removes the least recently used entries until all fit in `limit` bytes. Other files are never touched."""
    entries = [path for path in cache.iterdir() if re.fullmatch("[0-9a-f]{32}", path.name) and path.is_dir()]
    entries = [entry for entry in entries if all(path.name in _ENTRY_FILES for path in entry.iterdir())]
    total = 0
    for entry in sorted(entries, key=lambda entry: (entry == keep, entry.stat().st_mtime), reverse=True):
        total += sum(path.stat().st_size for path in entry.iterdir())
        if total > limit and entry != keep:
            shutil.rmtree(entry, ignore_errors=True)


def _size_limit() -> float:
    given = os.environ.get("STEELYARD_CACHE_GB") or _DEFAULT_GIGABYTES
    try:
        return float(given) * 1e9
    except ValueError:
        raise SteelyardError(f"STEELYARD_CACHE_GB is {given!r}. Give a number of gigabytes, such as 20.") from None


def _cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "steelyard"
    return Path(os.environ.get("STEELYARD_CACHE") or default).expanduser()

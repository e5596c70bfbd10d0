"""Tokenised data on disk, under a hash of everything that it depends on."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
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
# Less data than this is tokenised about as fast as its key is computed.
_SMALLEST_CACHED_BYTES = 2**20
_DEFAULT_GIGABYTES = 20
_BLOCK_BYTES = 2**22
_ARRAYS_FILE = "arrays.npz"
# Version 0.1 wrote these files. Knowing them lets its entries be evicted.
_FILES_OF_0_1 = ("index", "tokens", "weights", "records", "record_ends", "tally.json")
_ENTRY_FILES = (*SAVED_FILES, _ARRAYS_FILE, *_FILES_OF_0_1)


def cache_key(reader: DataReader, tokenizer: Any, *settings: Any) -> str | None:
    """Hashes all that the examples depend on. Returns None if the data is small, or if a change could go unnoticed."""
    if _size_in_bytes(reader) < _SMALLEST_CACHED_BYTES or not getattr(tokenizer, "is_fast", False):
        return None
    inputs = (
        (type(tokenizer).__name__, tokenizer.special_tokens_map, tokenizer.split_special_tokens),
        (tokenizer.chat_template, tokenizer.backend_tokenizer.to_str()),
        (version("transformers"), version("tokenizers"), reader.label_names, reader.files, reader.transform, settings),
    )
    hasher = hashlib.sha256(repr(inputs).encode())
    if reader.dataset is not None:
        # A Dataset's fingerprint tells how it was made, and not what it holds. So its bytes are hashed too.
        hasher.update(reader.dataset._fingerprint.encode())
        for buffer in _buffers_of(reader.dataset):
            hasher.update(buffer)
    # Steelyard's own code counts too, so that an upgrade never reads a stale entry.
    for path in [*sorted(Path(str(files("steelyard"))).rglob("*.py")), *reader.files]:
        try:
            with path.open("rb") as file:
                while block := file.read(_BLOCK_BYTES):
                    hasher.update(block)
                hasher.update(file.tell().to_bytes(8, "little"))
        except OSError:  # The reader will report what is wrong.
            return None
    return hasher.hexdigest()[:32]


def _size_in_bytes(reader: DataReader) -> int:
    if reader.dataset is not None:
        return reader.dataset.data.nbytes
    return sum(file.stat().st_size for file in reader.files)


def _buffers_of(dataset: Any) -> Iterator[Any]:
    """Yields the Arrow buffers of a Dataset's rows, and those of the indices that select among them."""
    for table in filter(None, (dataset.data, dataset._indices)):
        for column in table.columns:
            for chunk in column.chunks:
                yield from filter(None, chunk.buffers())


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
    """Loads the named arrays under `key`, or computes and stores them. Unlike `cached`, it repeats no warnings."""
    arrays, _ = _entry(key, _load_arrays, lambda entry: np.savez(entry / _ARRAYS_FILE, **compute()))
    return arrays or compute()


def _load_arrays(folder: Path) -> Arrays | None:
    """Returns None if the file is missing or damaged. The archive's own checksums detect damage."""
    with suppress(OSError, ValueError, EOFError, RuntimeError, BadZipFile), (folder / _ARRAYS_FILE).open("rb") as file:
        return dict(np.load(file))
    return None


def _entry(
    key: str | None, load: Callable[[Path], Stored | None], write: Callable[[Path], None]
) -> tuple[Stored | None, bool]:
    """Returns what is stored under `key` (None if it cannot be stored), and whether it was there before."""
    if key is None:
        return None, False
    folder = _cache_folder() / key
    stored = _reused(folder, load)
    if stored is not None:
        return stored, True
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.parent / f".{key[0]}.lock"):  # One rank of a machine builds it, and the others wait.
            stored = _reused(folder, load)
            if stored is not None:
                return stored, True
            _store(folder, load, write)
    except OSError as error:
        warn(f"Cannot cache the data in {folder.parent} ({first_line(error)}). Set STEELYARD_CACHE to a folder.")
    return load(folder), False


def _reused(folder: Path, load: Callable[[Path], Stored | None]) -> Stored | None:
    stored = load(folder)
    if stored is not None:
        with suppress(OSError):  # Mark it as used, because the least recently used entry is evicted first.
            os.utime(folder)
    return stored


def _store(folder: Path, load: Callable[[Path], Any], write: Callable[[Path], None]) -> None:
    """`write` fills the folder that it is given, and may keep temporary files beside that."""
    cache = folder.parent
    limit = _size_limit()
    with ExitStack() as stack:
        # A partial entry stays locked while its writer lives. An unlocked one was left by a process that was killed.
        with FileLock(cache / ".lock"):
            _remove_abandoned(cache)
            partial = Path(tempfile.mkdtemp(prefix="partial-", dir=cache))
            stack.callback(shutil.rmtree, partial, ignore_errors=True)
            stack.enter_context(FileLock(partial / ".lock"))
        entry = partial / "entry"
        entry.mkdir()
        write(entry)
        if load(folder) is None:  # Otherwise, another process was faster.
            shutil.rmtree(folder, ignore_errors=True)
            entry.rename(folder)
    with suppress(OSError):  # Another process may be evicting too.
        _evict(cache, limit, keep=folder)


def _remove_abandoned(cache: Path) -> None:
    for partial in cache.glob("partial-*"):
        if partial.is_dir() and all(path.name in (".lock", "entry", *_ENTRY_FILES) for path in partial.iterdir()):
            with suppress(Timeout, OSError):
                FileLock(partial / ".lock", timeout=0).acquire().lock.release()  # It times out if the writer lives.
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

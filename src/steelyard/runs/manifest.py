"""Tells Steelyard's files in a run's folder from the user's, and replaces files without losing any of the user's."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from steelyard.fileio import atomic_folder, json_line, rename, writing
from steelyard.ledger import Ledger, mark_of
from steelyard.logging import warn_once
from steelyard.runs import migrations
from steelyard.runs.report_file import is_own_report

MANIFEST = ".files.jsonl"
# Nobody edits these, so their names are enough.
_BINARY_AND_TEMPORARY_NAMES = re.compile(
    r"checkpoints/step-\d+/(state\.json|(tensors-\d+|shard-\d+-model-\d+-of-\d+|reference)\.safetensors)"
    r"|tensorboard/events\.out\.tfevents\.[^/]+"
    r"|.*\.being-(written|removed)(/.*)?"
)
_FILE_BROWSER_NAMES = (".DS_Store", "Thumbs.db")
_LINE_START = '{"step": '  # of every line in metrics.jsonl
_GROWING = "growing"  # the mark of a log to which lines are being added


class Manifest:
    """Keeps a ledger of the files that Steelyard has written in a run's folder, with their checksums."""

    def __init__(self, folder: Path, version: str | None) -> None:
        """`version` is the release of Steelyard that began the run; None if the folder holds no run."""
        self.version = version
        self.open(folder)

    def open(self, folder: Path) -> None:
        """Switches to a folder, and reads its ledger."""
        self.folder = folder
        self.ledger = Ledger(folder / MANIFEST)

    def user_files(self, entry: Path) -> list[Path]:
        """Lists the files and links at or under `entry` that Steelyard did not write, or that were edited since."""
        return [path for path in _files_at(entry) if not self._is_ours(path)]

    def write(self, path: Path, texts: Iterable[str]) -> None:
        """Writes a file atomically. A file of the user's that has its name is kept under another."""
        self.set_aside(path)
        self.ledger.write(path, texts)

    def set_aside(self, path: Path) -> None:
        """Copies what is at `path` to a free name, if it is not as Steelyard wrote it."""
        if not os.path.lexists(path) or not self.user_files(path):
            return
        kept = free_name(path)
        with writing(kept):
            if path.is_dir() and not path.is_symlink():
                rename(path, kept)
            else:
                shutil.copy2(path, kept, follow_symlinks=False)
        _warn_of_kept(path, kept)

    def open_log(self, path: Path) -> None:
        """Notes that lines will be added to a file, whose checksum is then unknown until `close_log`."""
        self.ledger.add({path: _GROWING})

    def close_log(self, path: Path) -> None:
        if path.is_file() and not self.user_files(path):
            self.ledger.add({path: mark_of(path)})

    def is_closed(self, log: Path) -> bool:
        """Whether the ledger has been compacted since the log was closed."""
        marks = self.ledger.marks.get(self.ledger.name_of(log), [])
        return _GROWING not in marks

    @contextmanager
    def replacing(self, entry: Path) -> Iterator[Path]:
        """Replaces a folder atomically. What a user has put into the old one is carried over to the new one."""
        with atomic_folder(entry) as new:
            yield new
            user_files = self.user_files(entry)
            if entry.parent != self.folder / "checkpoints":
                self.ledger.add({entry / path.relative_to(new): mark_of(path) for path in _files_at(new)})
            for path in user_files:
                destination = entry if path == entry else new / path.relative_to(entry)
                kept = free_name(destination)
                kept.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, kept, follow_symlinks=False)
                if kept.name != path.name:
                    _warn_of_kept(path, kept)

    def _is_ours(self, path: Path) -> bool:
        name = path.relative_to(self.folder).as_posix()
        if path.name in _FILE_BROWSER_NAMES:
            return True
        if self.version is None or path.is_symlink():
            return False
        if _BINARY_AND_TEMPORARY_NAMES.fullmatch(name):
            return True
        if name == "report.html":
            return is_own_report(path)
        marks = self.ledger.marks.get(name)
        if marks is None:
            return migrations.is_unlisted_own_file(self.version, name, path)
        if mark_of(path) in marks or migrations.has_size_as_mark(self.version, path, marks):
            return True
        return _GROWING in marks and _has_only_logged_lines(path)


def _has_only_logged_lines(path: Path) -> bool:
    """Whether each line is the metrics of a step, as they are logged. A killed run may have left half of the last."""
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        for line in file:
            if not line.endswith("\n"):
                return _LINE_START.startswith(line[: len(_LINE_START)])
            try:
                if not line.startswith(_LINE_START) or json_line(json.loads(line)) != line:
                    return False
            except (ValueError, RecursionError):
                return False
    return True


def _files_at(entry: Path) -> list[Path]:
    if entry.is_symlink() or not entry.is_dir():
        return [entry] if os.path.lexists(entry) else []
    files = []
    for child in sorted(entry.iterdir()):
        files += _files_at(child)
    return files


def free_name(path: Path) -> Path:
    """Adds `.kept` to the name until nothing exists at the path."""
    while os.path.lexists(path):
        path = path.with_name(f"{path.name}.kept")
    return path


def _warn_of_kept(path: Path, kept: Path) -> None:
    warn_once(f"{path} is not as Steelyard wrote it, so it is kept as {kept.name}.")

"""Lists the files that Steelyard wrote in a run's folder, so that a user's are never deleted."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from steelyard.fileio import atomic_folder, checksum, read_lines, write_atomic
from steelyard.logging import warn_once
from steelyard.runs import migrations

MANIFEST = ".files.jsonl"
# These names are ours alone. Those in a model's folder depend on the model, so the manifest lists them.
_FIXED_NAMES = re.compile(
    r"config\.yaml|metrics\.jsonl|overview\.json"
    r"|checkpoints/step-\d+/(state\.json|(tensors-\d+|shard-\d+-model-\d+-of-\d+|reference)\.safetensors)"
    r"|evals/[^/]+/step-\d{6,}\.jsonl"
    r"|tensorboard/events\.out\.tfevents\.[^/]+"
    r"|.*\.being-(written|removed)(/.*)?"
)
_FILE_BROWSER_NAMES = (".DS_Store", "Thumbs.db")
_LARGEST_EDITED_BYTES = 2**20
_REPORT_MARK = b"default-src 'none'; style-src 'unsafe-inline'; img-src data:"  # in every release's page


class Manifest:
    def __init__(self, folder: Path, version: str | None) -> None:
        """`version` is that of the Steelyard which began the run; None if the folder holds no run."""
        self.folder, self.version = folder, version

    def foreign(self, entry: Path) -> list[Path]:
        """Lists the files and links at or under `entry` that Steelyard did not write, or that were edited since."""
        listed = self._listed()
        return [path for path in _files_at(entry) if not self._is_ours(path, listed)]

    @contextmanager
    def replacing(self, entry: Path) -> Iterator[Path]:
        """Replaces a folder atomically. What a user has put into the old one is carried over to the new one."""
        with atomic_folder(entry) as new:
            yield new
            foreign = self.foreign(entry)
            if entry.parent == self.folder:
                listed = self._listed()
                for path in _files_at(new):
                    listed.add((f"{entry.name}/{path.relative_to(new).as_posix()}", _signature(path)))
                lines = (json.dumps({"path": path, "mark": mark}) + "\n" for path, mark in sorted(listed))
                write_atomic(self.folder / MANIFEST, lines)
            for path in foreign:
                kept = _free_name(entry if path == entry else new / path.relative_to(entry))
                kept.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, kept, follow_symlinks=False)
                if kept.name != path.name:
                    warn_once(f"{path} is not as Steelyard wrote it, so it is kept as {kept.name}.")

    def _listed(self) -> set[tuple[str, str]]:
        return {(str(line.get("path")), str(line.get("mark"))) for line in read_lines(self.folder / MANIFEST)}

    def _is_ours(self, path: Path, listed: set[tuple[str, str]]) -> bool:
        name = path.relative_to(self.folder).as_posix()
        if path.name in _FILE_BROWSER_NAMES:
            return True
        if self.version is None or path.is_symlink():
            return False
        if _FIXED_NAMES.fullmatch(name) or migrations.is_unlisted_own_file(self.version, name, path):
            return True
        if name == "report.html":
            return path.is_file() and _REPORT_MARK in path.read_bytes()
        return (name, _signature(path)) in listed


def _files_at(entry: Path) -> list[Path]:
    if entry.is_symlink() or not entry.is_dir():
        return [entry] if os.path.lexists(entry) else []
    return [file for child in sorted(entry.iterdir()) for file in _files_at(child)]


def _signature(path: Path) -> str:
    """Returns the size, and for a file that is small enough to be edited by hand also its checksum."""
    size = path.stat().st_size
    return f"{size}-{checksum(path)}" if path.is_file() and size <= _LARGEST_EDITED_BYTES else str(size)


def _free_name(path: Path) -> Path:
    while os.path.lexists(path):
        path = path.with_name(f"{path.name}.kept")
    return path

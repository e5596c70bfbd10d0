"""Remembers the files that Steelyard wrote in a folder, to tell them from files that a user made or edited."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

from steelyard.fileio import checksum, flush, read_lines, write_atomic, writing

# Nobody edits a large file of tensors by hand, and it would take long to read again.
_TENSOR_SUFFIXES = (".safetensors", ".npy")
_LARGE_BYTES = 2**20


class Ledger:
    """A JSON Lines file. Each line has the `path` of a file in the ledger's folder, and a `mark` from `mark_of`.

    A file has a mark for each content that it has had. The mark is added before the file gets its final name, so the
    ledger is right even if the process is killed.
    """

    def __init__(self, file: Path) -> None:
        self.file = file

    @cached_property
    def marks(self) -> dict[str, list[str]]:
        marks = defaultdict(list)
        for line in read_lines(self.file):
            marks[str(line.get("path"))].append(str(line.get("mark")))
        return dict(marks)

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.file.parent).as_posix()

    def has(self, path: Path) -> bool:
        """Whether the file is as Steelyard wrote it."""
        return not path.is_symlink() and mark_of(path) in self.marks.get(self.name_of(path), ())

    def write(self, path: Path, texts: Iterable[str]) -> None:
        """Writes a file atomically, and remembers it."""
        write_atomic(path, texts, lambda written: self.add({path: mark_of(written, path.suffix)}))

    def add(self, marks: Mapping[Path, str]) -> None:
        for path, mark in marks.items():
            self.marks.setdefault(self.name_of(path), []).append(mark)
        lines = "".join(_line(self.name_of(path), mark) for path, mark in marks.items())
        with writing(self.file):
            if self.file.is_symlink():  # it may lead to a file of the user's
                self.file.unlink()
            with self.file.open("a", encoding="utf-8", newline="") as file:
                file.write(f"\n{lines}")  # a full disk may have left half a line
            flush(self.file)

    def compact(self) -> None:
        """Keeps one mark for each file that still exists: the one that matches its content, or else the last."""
        lines = []
        for name, marks in sorted(self.marks.items()):
            path = self.file.parent / name
            if not os.path.isfile(path):  # noqa: PTH113
                continue
            kept = marks[-1]
            if len(set(marks)) > 1:
                present = mark_of(path)
                if present in marks:
                    kept = present
            lines.append(_line(name, kept))
        write_atomic(self.file, lines)
        del self.marks


def mark_of(path: Path, suffix: str | None = None) -> str:
    """Returns a file's size and checksum. `suffix` is the one that a temporary file is going to have."""
    size = path.stat().st_size
    holds_large_tensors = (suffix or path.suffix) in _TENSOR_SUFFIXES and size > _LARGE_BYTES
    if holds_large_tensors or not path.is_file():
        return str(size)
    return f"{size}-{checksum(path)}"


def _line(name: str, mark: str) -> str:
    return json.dumps({"path": name, "mark": mark}) + "\n"

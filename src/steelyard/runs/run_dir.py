"""Checks, locks and writes a run's folder, so that no other run and no user's file is lost to it."""

import os
import platform
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from filelock import FileLock, Timeout

from steelyard.errors import SteelyardError, counted
from steelyard.example import Floats
from steelyard.fileio import flush, json_line, remove, write_atomic, writing
from steelyard.logging import warn
from steelyard.runs.config_file import FORMAT_VERSION
from steelyard.runs.manifest import MANIFEST, Manifest
from steelyard.runs.records import read_metrics, read_run_config
from steelyard.version import __version__

FIRST_SCORES = ".first_scores"  # NAME.npy has the log-odds of a loss set's weighted tokens at step 0
# In the order in which they are removed: what is left of a run must never look resumable.
_ENTRIES = (
    "checkpoints",
    "model",
    "best",
    "base",
    "evals",
    FIRST_SCORES,
    "tensorboard",
    "overview.json",
    "report.html",
    "metrics.jsonl",
    "config.yaml",
)
_LIBRARIES = ("torch", "transformers", "accelerate", "peft")


class RunDir:
    """Checks the folder when made, and first changes what is in it in `begin` or `rewind`."""

    def __init__(self, out: str, *, overwrite: bool, resume: bool, inputs: list[str]) -> None:
        """`inputs` are the paths that the run reads."""
        self.out, self.path, self._reusable = out, Path(out).expanduser(), overwrite or resume
        self.home = self.path  # where the run ends up
        if any(part.exists() and not part.is_dir() for part in (self.path, *self.path.parents)):
            raise SteelyardError(f"out: {out} is a file, or lies under one. Name a folder.")
        self.earlier_config = _run_config(self.path)
        self.manifest = Manifest(self.path, self.earlier_config.get("versions", {}).get("steelyard"))
        if (entries := self._entries()) and not self.earlier_config and (resume or self.manifest.foreign(entries[0])):
            raise SteelyardError(f"out: {out} has {entries[0].name}, but is no run's folder. Choose another.")
        self._check_unused()
        for name in inputs:
            if any(Path(name).resolve().is_relative_to(entry.resolve()) for entry in entries):
                raise SteelyardError(f"out: overwriting {out} would delete {name}. Choose another folder.")
        if not resume:
            self.check_replaceable()

    @property
    def begun_by(self) -> str | None:
        """The release that began the run in the folder, if that has a checkpoint to resume from."""
        return self.manifest.version if any(self.path.glob("checkpoints/step-*")) else None

    def check_replaceable(self) -> None:
        """Refuses a folder in which a new run would delete a file of the user's."""
        if foreign := [path for entry in self._entries() for path in self.manifest.foreign(entry)]:
            others = f" and {counted(len(foreign) - 1, 'other file')}" if len(foreign) > 1 else ""
            raise SteelyardError(
                f"out: replacing the run in {self.out} would delete {foreign[0]}{others}, which Steelyard did not "
                "write or which changed since. Move that away, or choose another folder."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the folder. The system frees the lock when its process ends, in whatever way."""
        new = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        with ExitStack() as stack:
            with writing(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock(self.path / ".lock", timeout=0))
                except Timeout:
                    raise SteelyardError(f"out: another run is writing to {self.out}. Choose another folder.") from None
            self._check_unused()  # another run may have begun since
            try:
                yield
            finally:
                if new and not self._entries():  # a run that was refused leaves nothing
                    with suppress(OSError):
                        (self.path / ".lock").unlink()
                        for folder in new:
                            folder.rmdir()

    def begin(self, config: Mapping[str, Any]) -> None:
        """Removes any earlier run, and writes `config.yaml`."""
        versions = {"steelyard": __version__, "python": platform.python_version()}
        versions |= {name: version(name) for name in _LIBRARIES}
        document = {"format_version": FORMAT_VERSION, **config, "versions": versions}
        self.check_replaceable()
        with writing(self.path):
            for entry in (*self._entries(), self.path / MANIFEST):
                remove(entry)
        self.manifest.version = __version__
        write_atomic(self.path / "config.yaml", yaml.safe_dump(document, sort_keys=False, allow_unicode=True))

    def rewind(self, step: int) -> list[dict[str, Any]]:
        """Forgets what was recorded after `step`, and returns the lines that stay."""
        lines = [line for line in read_metrics(self.path) if line["step"] <= step]
        if len({line["step"] for line in lines} - {0}) < step:
            warn(f"{self.path / 'metrics.jsonl'} has lost lines before step {step:,}. They cannot be made again.")
        write_atomic(self.path / "metrics.jsonl", map(json_line, lines))
        with writing(self.path):
            for path in self.path.glob("evals/*/step-*"):
                match = re.match(r"step-(\d+)", path.name)
                if match and int(match[1]) > step and not self.manifest.foreign(path):
                    remove(path)
        return lines

    def log(self, metrics: Mapping[str, Any]) -> None:
        with writing(self.path), (self.path / "metrics.jsonl").open("ab") as file:
            file.write(json_line(metrics).encode())

    def write_first_scores(self, log_odds: Mapping[str, Floats]) -> None:
        with self.manifest.replacing(self.path / FIRST_SCORES) as folder:
            for name, values in log_odds.items():
                np.save(folder / f"{name}.npy", values)

    def first_scores(self, name: str) -> Floats | None:
        """Memory-maps a set's log-odds of step 0. A run that an earlier release began has none."""
        with suppress(OSError, ValueError, EOFError):
            log_odds: Floats = np.load(self.path / FIRST_SCORES / f"{name}.npy", mmap_mode="r")
            return log_odds
        return None

    def flush_log(self) -> None:
        """Flushes the metrics, since a checkpoint must not reach the disk before the lines that lead up to it."""
        with writing(self.path), suppress(FileNotFoundError):
            flush(self.path / "metrics.jsonl")

    def _entries(self) -> list[Path]:
        return [self.path / name for name in _ENTRIES if os.path.lexists(self.path / name)]

    def _check_unused(self) -> None:
        if self._entries() and not self._reusable:
            raise SteelyardError(
                f"out: {self.out} already holds a run ({self._entries()[-1].name}). "
                "Choose another folder, continue it with resume, or replace it with overwrite."
            )


def _run_config(folder: Path) -> dict[str, Any]:
    """Returns the config of the run in a folder, which is empty if Steelyard wrote none."""
    config = read_run_config(folder)
    versions = config.get("versions")
    return config if "format_version" in config and isinstance(versions, dict) and "steelyard" in versions else {}

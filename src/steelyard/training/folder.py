"""A run's folder: what it holds, and that no other run is lost to it."""

import platform
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

import steelyard
from steelyard.disk import flush, remove, write_whole, writing
from steelyard.errors import SteelyardError
from steelyard.json_lines import json_line
from steelyard.notices import notice
from steelyard.report.runs import read_metrics, read_run

FORMAT_VERSION = 1
# In the order in which they are removed: what is left of a run must never look resumable.
_ENTRIES = (
    "checkpoints",
    "model",
    "best",
    "evals",
    "tensorboard",
    "overview.json",
    "report.html",
    "metrics.jsonl",
    "config.yaml",
)
_LIBRARIES = ("torch", "transformers", "accelerate", "peft")


class RunFolder:
    """Checks the folder when made, and first changes what is in it in `begin` or `rewind`."""

    def __init__(self, out: str, *, overwrite: bool, resume: bool, inputs: list[str]) -> None:
        """`inputs` are the paths that the run reads."""
        self.out, self.path, self._reusable = out, Path(out).expanduser(), overwrite or resume
        if any(part.exists() and not part.is_dir() for part in (self.path, *self.path.parents)):
            raise SteelyardError(f"out: {out} is a file, or lies under one. Name a folder.")
        self._check_unused()
        if resume and self._entries() and not self.earlier_config:
            raise SteelyardError(f"out: {out} has {self._entries()[0].name}, but is no run's folder. Choose another.")
        for name in inputs:
            if any(Path(name).resolve().is_relative_to(entry.resolve()) for entry in self._entries()):
                raise SteelyardError(f"out: overwriting {out} would delete {name}. Choose another folder.")

    @property
    def earlier_config(self) -> dict[str, Any]:
        """That of the run which is in the folder; empty if Steelyard wrote none."""
        config = read_run(self.path).config if (self.path / "config.yaml").is_file() else {}
        return config if "format_version" in config and "steelyard" in (config.get("versions") or ()) else {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system lets go of the lock when its process ends, in whatever way."""
        new = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        with ExitStack() as stack:
            with writing(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock(self.path / ".lock", timeout=0))
                except Timeout:
                    raise SteelyardError(f"out: another run is writing to {self.out}. Choose another folder.") from None
            self._check_unused()
            try:
                yield
            finally:
                if new and not self._entries():  # a run that was refused leaves nothing
                    with suppress(OSError):
                        (self.path / ".lock").unlink()
                        for folder in new:
                            folder.rmdir()

    def begin(self, config: Mapping[str, Any]) -> None:
        versions = {"steelyard": steelyard.__version__, "python": platform.python_version()}
        versions |= {name: version(name) for name in _LIBRARIES}
        document = {"format_version": FORMAT_VERSION, **config, "versions": versions}
        with writing(self.path):
            for entry in self._entries():
                remove(entry)
        write_whole(self.path / "config.yaml", yaml.safe_dump(document, sort_keys=False, allow_unicode=True))

    def rewind(self, step: int) -> list[dict[str, Any]]:
        """Forgets what was recorded after `step`, and returns the lines that stay."""
        lines = [line for line in read_metrics(self.path) if line["step"] <= step]
        if len({line["step"] for line in lines} - {0}) < step:
            notice(f"{self.path / 'metrics.jsonl'} has lost lines before step {step:,}. They cannot be made again.")
        write_whole(self.path / "metrics.jsonl", map(json_line, lines))
        with writing(self.path):
            for path in self.path.glob("evals/*/step-*"):
                if (match := re.match(r"step-(\d+)", path.name)) and int(match[1]) > step:
                    remove(path)
        return lines

    def log(self, metrics: Mapping[str, Any]) -> None:
        with writing(self.path), (self.path / "metrics.jsonl").open("ab") as file:
            file.write(json_line(metrics).encode())

    def flush_log(self) -> None:
        """A checkpoint must not reach the disk before the lines that lead up to it."""
        with writing(self.path), suppress(FileNotFoundError):
            flush(self.path / "metrics.jsonl")

    def _entries(self) -> list[Path]:
        return [self.path / name for name in _ENTRIES if (self.path / name).exists()]

    def _check_unused(self) -> None:
        if self._entries() and not self._reusable:
            raise SteelyardError(
                f"out: {self.out} already holds a run ({self._entries()[-1].name}). "
                "Choose another folder, continue it with resume, or replace it with overwrite."
            )

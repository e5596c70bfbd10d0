"""A run's folder: what it holds, and that no other run is lost to it."""

import platform
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

import steelyard
from steelyard.errors import SteelyardError
from steelyard.json_lines import json_line

FORMAT_VERSION = 1
_ENTRIES = ("config.yaml", "metrics.jsonl", "model", "best", "evals", "checkpoints", "report.html")
_LIBRARIES = ("torch", "transformers", "accelerate", "peft")


class RunFolder:
    """Checks the folder when made, and first writes to it in `begin`."""

    def __init__(self, out: str, *, overwrite: bool, inputs: list[str]) -> None:
        """`inputs` are the paths that the run reads."""
        self.path = Path(out).expanduser()
        if any(part.exists() and not part.is_dir() for part in (self.path, *self.path.parents)):
            raise SteelyardError(f"out: {out} is a file, or lies under one. Name a folder.")
        self._earlier = [self.path / name for name in _ENTRIES if (self.path / name).exists()]
        if self._earlier and not overwrite:
            raise SteelyardError(
                f"out: {out} already holds a run ({self._earlier[0].name}). "
                "Choose another folder, or replace it with overwrite."
            )
        for name in inputs:
            if any(Path(name).resolve().is_relative_to(entry.resolve()) for entry in self._earlier):
                raise SteelyardError(f"out: overwriting {out} would delete {name}. Choose another folder.")

    def begin(self, config: Mapping[str, Any]) -> None:
        versions = {"steelyard": steelyard.__version__, "python": platform.python_version()}
        versions |= {name: version(name) for name in _LIBRARIES}
        document = {"format_version": FORMAT_VERSION, **config, "versions": versions}
        with _writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            for entry in self._earlier:
                shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
            text = yaml.safe_dump(document, sort_keys=False, allow_unicode=True)
            (self.path / "config.yaml").write_text(text, encoding="utf-8")

    def log(self, metrics: Mapping[str, Any]) -> None:
        with _writing(self.path), (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json_line(metrics))


@contextmanager
def whole_folder(final: Path) -> Iterator[Path]:
    """A folder to fill, which appears as `final` only once it is complete."""
    partial = final.with_name(f"{final.name}.partial")
    with _writing(final.parent):
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        yield partial
        shutil.rmtree(final, ignore_errors=True)
        partial.rename(final)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SteelyardError(
            f"out: cannot write to {folder} ({error.strerror or error}). Check its space and permissions."
        ) from error

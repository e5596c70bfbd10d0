"""Checks, locks and writes a run's folder, without overwriting another run or a user's file by accident."""

import os
import platform
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from filelock import FileLock, Timeout

from steelyard.data.readers.inputs import first_input_in, input_paths
from steelyard.errors import SteelyardError, counted
from steelyard.example import Floats
from steelyard.fileio import LEFTOVERS, finish_replacing, flush, json_line, remove, rename, writing
from steelyard.logging import warn
from steelyard.progress import note
from steelyard.runs.config_file import FORMAT_VERSION
from steelyard.runs.folder import EARLIER_MODELS, START
from steelyard.runs.manifest import MANIFEST, Manifest, free_name
from steelyard.runs.records import own_config, read_metrics
from steelyard.runs.report_file import write_report
from steelyard.settings.training import LoopSettings
from steelyard.version import __version__

FIRST_SCORES = ".first_scores"  # NAME.npy has the log-odds of a loss set's weighted tokens at step 0
# They are removed in this order, so that a half-removed run never looks resumable.
_ENTRIES = (
    "checkpoints",
    "model",
    "best",
    "base",
    START,
    EARLIER_MODELS,
    "evals",
    "samples",
    FIRST_SCORES,
    "tensorboard",
    "overview.json",
    "report.html",
    "metrics.jsonl",
    "config.yaml",
)
_STAGE = ".new-run.being-written"
_LIBRARIES = ("torch", "transformers", "accelerate", "peft")


class RunDir:
    """The folder that a run writes to. The constructor checks it, and the run first changes it in `begin` or `rewind`.

    A run that replaces another is written to a subfolder until `replace_earlier_run`, so that an early failure
    loses nothing.

    Attributes:
        home: The run's folder.
        earlier_config: The config of the run that is already in the folder; empty if there is none.
        was_being_replaced: Whether a new run was killed while it was replacing that one.
    """

    def __init__(self, settings: LoopSettings, inputs: list[Path], settings_file: str | None = None) -> None:
        """`inputs` are the files and folders that the run reads. `settings_file` may be the folder's own config."""
        assert settings.out is not None
        out = settings.out
        self.out = out
        resume = settings.resume
        self.home = Path(out).expanduser()
        self._reusable = settings.overwrite or resume
        self._reads_config = first_input_in([self.home / "config.yaml"], input_paths(settings_file)) is not None
        self._earlier_run_is_whole = True
        if any(part.exists() and not part.is_dir() for part in (self.home, *self.home.parents)):
            raise SteelyardError(f"out: {out} is a file, or lies under one. Name a folder.")
        for name in _ENTRIES:
            finish_replacing(self.home / name)
        self.was_being_replaced = (self.home / _STAGE).exists()
        self.earlier_config = own_config(self.home)
        self.manifest = Manifest(self.home, self.earlier_config.get("versions", {}).get("steelyard"))
        self._earlier_manifest = Manifest(self.home, self.manifest.version)
        entries = self._entries()
        if entries and not self.earlier_config and (resume or self.manifest.user_files(entries[0])):
            raise SteelyardError(f"out: {out} has {entries[0].name}, but is not a run's folder. Choose another.")
        self._check_unused()
        if lost := first_input_in([*entries, *self._leftovers()], inputs):
            raise SteelyardError(f"out: the run in {out} would delete {lost}, which it reads. Choose another folder.")
        if not resume:
            self.check_replaceable()

    @property
    def path(self) -> Path:
        """The folder that is being written to: `home`, except between `begin` and `replace_earlier_run`."""
        return self.manifest.folder

    @property
    def begun_by(self) -> str | None:
        """The release that began the run in the folder, if that has a checkpoint to resume from."""
        return self.manifest.version if any(self.home.glob("checkpoints/step-*")) else None

    def check_replaceable(self) -> None:
        """Refuses a folder in which a new run would delete a file of the user's."""
        entries = self._entries()
        if self._reads_config:  # `replace_earlier_run` keeps it
            entries = [entry for entry in entries if entry.name != "config.yaml"]
        user_files: list[Path] = []
        for entry in entries:
            user_files += self._earlier_manifest.user_files(entry)
        if user_files:
            others = f" and {counted(len(user_files) - 1, 'other file')}" if len(user_files) > 1 else ""
            raise SteelyardError(
                f"out: replacing the run in {self.out} would delete {user_files[0]}{others}, which Steelyard did not "
                "write or which changed since. Move that away, or choose another folder."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the folder. The system frees the lock when its process ends, in whatever way."""
        new_folders = [folder for folder in (self.home, *self.home.parents) if not folder.exists()]
        with ExitStack() as stack:
            with writing(self.home):
                self.home.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock(self.home / ".lock", timeout=0))
                except Timeout:
                    raise SteelyardError(f"out: another run is writing to {self.out}. Choose another folder.") from None
            self._check_unused()  # another run may have begun since
            self.manifest.open(self.home)
            try:
                yield
            finally:
                if self.path != self.home and self._earlier_run_is_whole:
                    remove(self.path)
                    self.manifest.open(self.home)
                if new_folders and not self._entries():  # a run that was refused leaves nothing
                    with suppress(OSError):
                        (self.home / ".lock").unlink()
                        for folder in new_folders:
                            folder.rmdir()

    def begin(self, config: Mapping[str, Any]) -> None:
        """Starts a new run's files with `config.yaml`. An earlier run stays whole until `replace_earlier_run`."""
        self.check_replaceable()
        with writing(self.home):
            if self._entries():
                stage = self.home / _STAGE
                if stage.is_symlink():
                    stage.unlink()
                stage.mkdir(exist_ok=True)
                for path in list(stage.iterdir()):  # the folder itself stays, for `was_being_replaced`
                    remove(path)
                self.manifest.open(stage)
            else:
                self._remove_leftovers()
                remove(self.home / MANIFEST)
                self.manifest.open(self.home)
        self.manifest.version = __version__
        versions = {"steelyard": __version__, "python": platform.python_version()}
        versions |= {name: version(name) for name in _LIBRARIES}
        self._write_config({"format_version": FORMAT_VERSION, **config, "versions": versions})
        self.manifest.open_log(self._log)

    def replace_earlier_run(self) -> None:
        """Puts the new run in the place of the earlier one, if there is one."""
        stage = self.path
        if stage == self.home:
            return
        self.check_replaceable()
        old_config = self.home / "config.yaml"
        new_config = stage / "config.yaml"
        if self._reads_config and old_config.read_bytes() != new_config.read_bytes():
            with writing(self.home):
                kept = free_name(old_config)
                shutil.copy2(old_config, kept)
            note(f"The settings file is kept as {kept}.")
        self._earlier_run_is_whole = False
        with writing(self.home):
            for entry in self._entries():
                remove(entry)
            for name in (MANIFEST, *reversed(_ENTRIES)):
                if (stage / name).exists():
                    rename(stage / name, self.home / name)
            self.manifest.open(self.home)
            self._remove_leftovers()

    def rewind(self, step: int) -> list[dict[str, Any]]:
        """Forgets what was recorded after `step`, and returns the lines that stay."""
        lines = [line for line in read_metrics(self.path) if line["step"] <= step]
        logged_steps = {line["step"] for line in lines} - {0}
        if len(logged_steps) < step:
            warn(f"{self._log} has lost lines before step {step:,}. They cannot be recovered.")
        self.manifest.write(self._log, map(json_line, lines))
        self.manifest.open_log(self._log)
        with writing(self.path):
            self._remove_leftovers()
            for path in self.path.glob("evals/*/step-*"):
                match = re.match(r"step-(\d+)", path.name)
                if match and int(match[1]) > step and not self.manifest.user_files(path):
                    remove(path)
        return lines

    def keep_final_model(self, step: int) -> None:
        """Copies `model` before the run is extended, since it may be an adapter's base. An adapter is not copied."""
        model = self.path / "model"
        kept = self.path / EARLIER_MODELS / f"step-{step:06d}"
        if kept.exists() or not (model / "config.json").is_file():
            return
        with self.manifest.replacing(kept) as folder:
            for path in model.iterdir():
                if path.is_file() and (path.suffix == ".json" or not self.manifest.user_files(path)):
                    shutil.copyfile(path, folder / path.name)

    def update_config(self, changes: Mapping[str, Any]) -> None:
        """Records settings that have changed on resuming. A file that has them already stays as it is."""
        if self.earlier_config and any(self.earlier_config.get(name) != value for name, value in changes.items()):
            self._write_config(self.earlier_config | dict(changes))

    def log(self, metrics: Mapping[str, Any]) -> None:
        with writing(self._log), self._log.open("ab") as file:
            file.write(json_line(metrics).encode())

    def flush_log(self) -> None:
        """Flushes the metrics, since a checkpoint must not reach the disk before the lines that lead up to it."""
        with writing(self._log), suppress(FileNotFoundError):
            flush(self._log)

    def write_report(self, page: str) -> None:
        self.manifest.set_aside(self.path / "report.html")
        write_report(self.path / "report.html", page)

    def close(self) -> None:
        """Records the final state of the files, and removes the temporary files of an earlier, killed attempt."""
        self.manifest.close_log(self._log)
        self.manifest.ledger.compact()
        if self.path == self.home:
            with writing(self.home):
                self._remove_leftovers()

    @property
    def is_closed(self) -> bool:
        """Whether `close` has nothing left to do."""
        return not self._leftovers() and self.manifest.is_closed(self._log)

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

    @property
    def _log(self) -> Path:
        return self.path / "metrics.jsonl"

    def _write_config(self, document: dict[str, Any]) -> None:
        self.manifest.write(self.path / "config.yaml", yaml.safe_dump(document, sort_keys=False, allow_unicode=True))

    def _entries(self) -> list[Path]:
        return [self.home / name for name in _ENTRIES if os.path.lexists(self.home / name)]

    def _leftovers(self) -> list[Path]:
        """Lists the temporary files and folders that a killed run has left."""
        paths = [self.home / _STAGE]
        for suffix in LEFTOVERS:
            paths += [self.home / f"{name}{suffix}" for name in (*_ENTRIES, MANIFEST)]
            paths += [*self.home.glob(f"evals/*/step-*{suffix}"), *self.home.glob(f"checkpoints/step-*{suffix}")]
            paths += [*self.home.glob(f"samples/round-*{suffix}"), *self.home.glob(f"{EARLIER_MODELS}/step-*{suffix}")]
            paths += self.home.glob(f"checkpoints/step-*/state.json{suffix}")
        return [path for path in paths if os.path.lexists(path)]

    def _remove_leftovers(self) -> None:
        for path in self._leftovers():
            remove(path)

    def _check_unused(self) -> None:
        if self._entries() and not self._reusable:
            raise SteelyardError(
                f"out: {self.out} already holds a run ({self._entries()[-1].name}). "
                "Choose another folder, continue it with resume, or replace it with overwrite."
            )

"""Collects the files of a run that its report shows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from steelyard.errors import SteelyardError
from steelyard.evals.names import TRAINER_FOLDER
from steelyard.fileio import read_lines
from steelyard.report.trainer_state import TrainerState, furthest_state
from steelyard.report.verdict import Verdict, judge
from steelyard.runs.records import read_metrics, read_overview, read_run_config


@dataclass(frozen=True)
class SetFiles:
    """One set's result files, from its first evaluation and from its last."""

    name: str
    first: Path
    last: Path

    @property
    def steps(self) -> tuple[int, int]:
        return _step_of(self.first), _step_of(self.last)

    def pairs(self) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        """Yields each row before and after. If `time_budget` cut an evaluation short, the rows do not pair up."""
        if self.first == self.last or not self._have_same_length:
            return (({}, row) for row in read_lines(self.last))
        return zip(read_lines(self.first), read_lines(self.last), strict=False)

    @cached_property
    def _have_same_length(self) -> bool:
        return sum(1 for _ in read_lines(self.first)) == sum(1 for _ in read_lines(self.last))


@dataclass(frozen=True)
class RunFiles:
    name: str
    path: Path
    config: dict[str, Any]  # empty for a Trainer's run
    lines: list[dict[str, Any]]  # the lines of metrics.jsonl
    overview: dict[str, Any]  # the data's summary, the warnings (as `notices`), and sample tokens
    sets: list[SetFiles]

    @property
    def steps(self) -> list[dict[str, Any]]:
        return [line for line in self.lines if line["step"]]

    @property
    def last_step(self) -> int:
        return self.steps[-1]["step"] if self.steps else 0

    @cached_property
    def evaluations(self) -> list[dict[str, Any]]:
        """The lines that have a metric of some set."""
        return [line for line in self.lines if any("/" in name for name in line)]

    @cached_property
    def verdict(self) -> Verdict:
        return judge(self.lines)

    def setting(self, set_name: str, name: str) -> Any:
        """Looks a setting up for an evaluation set, falling back to the run's."""
        evals = self.config.get("evals")
        given = evals.get(set_name) if isinstance(evals, dict) else None
        if isinstance(given, dict) and name in given:
            return given[name]
        return self.config.get(name)

    def latest(self, metric: str) -> Any:
        return next((line[metric] for line in reversed(self.lines) if metric in line), None)


def read_run(path: Path, name: str | None = None) -> RunFiles:
    """Reads a run's folder, or the output folder of a `Trainer`. `name` defaults to the run's `run_name`."""
    config = read_run_config(path)
    # A Trainer's folder may contain the user's own config.yaml, which has no `format_version`.
    if "format_version" not in config and (state := furthest_state(path)):
        return _trainers_run(path, name or path.resolve().name, state)
    if not (path / "config.yaml").is_file() and not (path / "metrics.jsonl").is_file():
        raise SteelyardError(
            f"{path} holds no run: it has neither a config.yaml nor a Trainer's trainer_state.json. Name a run's "
            "folder. If train has just started, wait until step 0 is evaluated. For a Trainer, call "
            "trainer.save_state()."
        )
    name = name or str(config.get("run_name") or path.resolve().name)
    return RunFiles(name, path, config, read_metrics(path), read_overview(path), _sets_in(path / "evals"))


def _trainers_run(path: Path, name: str, state: TrainerState) -> RunFiles:
    lines = state.lines()
    if state.global_step and (not lines or lines[-1]["step"] < state.global_step):
        lines.append({"step": state.global_step})
    ended = "finished" if state.is_finished else "running, or killed"
    overview = {"total_steps": state.max_steps, "ended": ended}
    # A Trainer does not clear its folder, so files of later steps may be left over from an earlier run.
    sets = _sets_in(path / TRAINER_FOLDER, state.global_step) or _sets_in(path / "evals", state.global_step)
    return RunFiles(name, path, {}, lines, overview, sets)


def _sets_in(evals: Path, last_step: float = math.inf) -> list[SetFiles]:
    sets = []
    for folder in sorted(evals.glob("*")):
        numbered = (file for file in folder.glob("step-*.jsonl") if file.stem.removeprefix("step-").isdecimal())
        files = sorted((file for file in numbered if _step_of(file) <= last_step), key=_step_of)
        if files:
            sets.append(SetFiles(folder.name, files[0], files[-1]))
    return sets


def _step_of(file: Path) -> int:
    return int(file.stem.removeprefix("step-"))

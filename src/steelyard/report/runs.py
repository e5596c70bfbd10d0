"""Collects the files of a run that its report shows."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steelyard.errors import SteelyardError
from steelyard.fileio import read_lines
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
        same_rows = sum(1 for _ in read_lines(self.first)) == sum(1 for _ in read_lines(self.last))
        if self.first == self.last or not same_rows:
            return (({}, row) for row in read_lines(self.last))
        return zip(read_lines(self.first), read_lines(self.last), strict=False)


@dataclass(frozen=True)
class RunFiles:
    name: str
    path: Path
    config: dict[str, Any]
    lines: list[dict[str, Any]]  # of metrics.jsonl
    overview: dict[str, Any]  # the data's summary, the warnings (as `notices`), and sample tokens
    sets: list[SetFiles]

    @property
    def steps(self) -> list[dict[str, Any]]:
        return [line for line in self.lines if line["step"]]

    @property
    def last_step(self) -> int:
        return self.steps[-1]["step"] if self.steps else 0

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
    if not (path / "config.yaml").is_file() and not (path / "metrics.jsonl").is_file():
        raise SteelyardError(
            f"{path} holds no run: it has no config.yaml, which train writes once step 0 is evaluated. "
            "Name a run's folder, or wait for that."
        )
    sets = []
    for folder in sorted(path.glob("evals/*")):
        if files := sorted((file for file in folder.glob("step-*.jsonl") if file.stem[5:].isdecimal()), key=_step_of):
            sets.append(SetFiles(folder.name, files[0], files[-1]))
    config = read_run_config(path)
    return RunFiles(name or path.resolve().name, path, config, read_metrics(path), read_overview(path), sets)


def _step_of(file: Path) -> int:
    return int(file.stem.removeprefix("step-"))

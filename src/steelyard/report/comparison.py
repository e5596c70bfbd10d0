"""Tabulates how several runs differ, and ranks the trials of a sweep."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from steelyard.report.metrics import is_number, with_stderr
from steelyard.report.paths import PathHider
from steelyard.report.runs import RunFiles
from steelyard.report.tables import Table, cell_text

_NOT_COMPARED = ("out", "run_name")
_SETTING_CHARACTERS = 200


class Trial(NamedTuple):
    name: str  # that of its `RunFiles`, if it has written any files
    settings: Mapping[str, Any]  # those that the sweep varies
    value: float | None  # of the ranking's metric
    note: str = ""


class Ranking(NamedTuple):
    """The summary of a sweep, for the top of its page. `rows` may be plain tuples, in any order."""

    metric: str
    lower_is_better: bool
    rows: Sequence[tuple[str, Mapping[str, Any], float | None, str]]
    best: str | None = None

    def trials(self) -> list[Trial]:
        """Returns the best first, and those without a value last."""
        sign = 1 if self.lower_is_better else -1

        def rank(trial: Trial) -> tuple[bool, bool, float]:
            if trial.value is None or not is_number(trial.value):
                return trial.name != self.best, True, 0.0
            return trial.name != self.best, False, sign * trial.value

        return sorted((Trial(*row) for row in self.rows), key=rank)


def ranking_table(ranking: Ranking, runs: Sequence[RunFiles], hide_paths: PathHider) -> Table:
    """Has a row for each trial. One that diverged says so, unless it has a note."""
    trials = ranking.trials()
    names = list(dict.fromkeys(name for trial in trials for name in trial.settings))
    diverged = {run.name for run in runs if run.verdict.divergence}
    rows = []
    for trial in trials:
        settings = [_setting_text(hide_paths(trial.settings.get(name, ""))) for name in names]
        value = "" if trial.value is None else with_stderr({ranking.metric: trial.value}, ranking.metric)
        notes = ["best"] if trial.name == ranking.best else []
        if trial.note:
            notes.append(hide_paths(trial.note))
        elif trial.name in diverged:
            notes.append("diverged")
        rows.append([cell_text(hide_paths(trial.name)), *settings, value, cell_text("; ".join(notes))])
    direction = "lowest" if ranking.lower_is_better else "highest"
    return Table(f"Trials, by the {direction} {ranking.metric}", ["Trial", *names, ranking.metric, ""], rows)


def differences(runs: Sequence[RunFiles], hide_paths: PathHider) -> Table:
    """Tabulates the settings that differ between the runs that have any. A Trainer's has none."""
    runs = [run for run in runs if run.config]
    rows = []
    for name in dict.fromkeys(name for run in runs for name in run.config if name not in _NOT_COMPARED):
        values = [run.config.get(name) for run in runs]
        distinct = list(dict.fromkeys(map(str, values)))
        if len(distinct) > 1:
            texts = [_setting_text(hide_paths(value)) for value in values]
            if len(set(texts)) < len(distinct):  # they differ in a folder, or in a part that is cut
                pairs = zip(texts, values, strict=True)
                texts = [f"{text} (variant {distinct.index(str(value)) + 1})" for text, value in pairs]
            rows.append([str(name), *texts])
    return Table("Settings that differ", ["", *(run.name for run in runs)], rows)


def _setting_text(value: Any) -> str:
    return cell_text(str(value), _SETTING_CHARACTERS)

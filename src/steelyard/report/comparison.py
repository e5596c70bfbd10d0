"""Tabulates how several runs differ, and ranks the trials of a sweep."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from steelyard.report.metrics import is_number, with_stderr
from steelyard.report.paths import PathHider
from steelyard.report.runs import RunFiles
from steelyard.report.tables import Table, cell_text

_NOT_COMPARED = ("out", "run_name")
_SETTING_CHARACTERS = 200


class Trial(NamedTuple):
    name: str  # the name of its `RunFiles`, if it has written any files
    settings: Mapping[str, Any]  # the settings that the sweep varies
    value: float | None  # its value of the ranking's metric
    note: str = ""


class Ranking(NamedTuple):
    """The summary of a sweep, for the top of its page. `rows` may be plain tuples, in any order."""

    metric: str
    lower_is_better: bool
    rows: Sequence[tuple[str, Mapping[str, Any], float | None, str]]
    best: str | None = None

    def trials(self) -> list[Trial]:
        """Returns the trials from best to worst. Those without a value come last."""
        sign = 1 if self.lower_is_better else -1

        def rank(trial: Trial) -> tuple[bool, bool, float]:
            if trial.value is None or not is_number(trial.value):
                return trial.name != self.best, True, 0.0
            return trial.name != self.best, False, sign * trial.value

        return sorted((Trial(*row) for row in self.rows), key=rank)


def ranking_table(ranking: Ranking, runs: Sequence[RunFiles], hide_paths: PathHider) -> Table:
    """Tabulates the trials. A trial that diverged is marked as such, unless it already has a note."""
    trials = ranking.trials()
    names = list(dict.fromkeys(chain.from_iterable(trial.settings for trial in trials)))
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
    """Tabulates the settings that differ between the runs. A Trainer's run records no settings, and is left out."""
    runs = [run for run in runs if run.config]
    rows = []
    names = dict.fromkeys(chain.from_iterable(run.config for run in runs))
    for name in names:
        if name in _NOT_COMPARED:
            continue
        values = [run.config.get(name) for run in runs]
        distinct = list(dict.fromkeys(map(str, values)))
        if len(distinct) > 1:
            texts = [_setting_text(hide_paths(value)) for value in values]
            if len(set(texts)) < len(distinct):  # the values differ only in a part that is hidden or cut
                pairs = zip(texts, values, strict=True)
                texts = [f"{text} (variant {distinct.index(str(value)) + 1})" for text, value in pairs]
            rows.append([str(name), *texts])
    return Table("Settings that differ", ["", *(run.name for run in runs)], rows)


def _setting_text(value: Any) -> str:
    return cell_text(str(value), _SETTING_CHARACTERS)

"""`steelyard sweep`: trains each trial in a folder of its own, and compares them."""

import gc
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from steelyard.api.training import run_by_name
from steelyard.cli.options import TrainCommand
from steelyard.cli.trials import Trial
from steelyard.distributed.process_group import Ranks
from steelyard.errors import SteelyardError, first_line
from steelyard.evals import direction
from steelyard.logging import warn
from steelyard.losses.selection import objective_class
from steelyard.progress import note
from steelyard.report.comparison import Ranking
from steelyard.report.metrics import is_number, with_stderr
from steelyard.report.page import page
from steelyard.report.runs import read_run
from steelyard.report.terminal import as_text, table
from steelyard.report.verdict import judge
from steelyard.runs.folder import RunFolder
from steelyard.runs.report_file import check_report_path, write_report
from steelyard.training.data.reuse import ReusedData
from steelyard.training.resuming.identity import CannotResume
from steelyard.training.run import RunInputs

_AFFECT_THE_HOLDOUT = {"seed", "holdout", "data", "max_rows"}


@dataclass(frozen=True)
class _Outcome:
    trial: Trial
    history: list[dict[str, Any]]
    judged_step: int | None = None  # the step of the best model if one is kept, and otherwise the last step
    problem: str = ""  # why it cannot be the best trial

    def value(self, metric: str) -> float | None:
        line = next((line for line in self.history if line["step"] == self.judged_step), {})
        is_partial = line.get(f"{metric.partition('/')[0]}/partial")
        if is_partial or not is_number(line.get(metric)):
            return None
        return line[metric]


def sweep(out: Path, trials: list[Trial], settings_file: str | None) -> None:
    first = trials[0]
    tried = sorted(_AFFECT_THE_HOLDOUT & first.values.keys())
    if first.command.holdout and tried:
        warn(f"Each value of {tried[0]} gives another holdout. To judge all trials on the same rows, use --eval.")
    reused: dict[str, ReusedData] = {}
    outcomes = []
    for number, trial in enumerate(trials, start=1):
        note(f"Trial {number} of {len(trials)}: {_described(trial)}")
        command = trial.command
        data_key = repr((command.model, command.best, command.step, command.data))
        same_data = reused.setdefault(data_key, ReusedData())
        inputs = RunInputs(command.model, command.data, command.evals, settings_file=settings_file, reused=same_data)
        outcomes.append(_train(trial, inputs))
        gc.collect()  # a model has reference cycles, and the next trial needs its memory
    if Ranks.present().is_main:
        _conclude(out, outcomes)


def _train(trial: Trial, inputs: RunInputs) -> _Outcome:
    """Trains a trial. An error in the data or the folder ends the sweep. An error in training ends only this trial."""
    run, load = run_by_name(inputs, None, trial.command.given_settings())
    model = load()
    try:
        result = run.train(model)
    except CannotResume as error:
        raise SteelyardError(f"{trial.command.out}: {error}") from None
    except SteelyardError as error:
        warn(f"The trial with {_described(trial)} failed, and the sweep goes on. {error}")
        return _Outcome(trial, [], problem=f"failed: {first_line(error)}")
    outcome = _Outcome(trial, result.history, result.metrics.get("step"))
    if _keeps_best(trial.command):
        outcome = replace(outcome, judged_step=result.best_step)
    if judge(result.history).divergence:
        outcome = replace(outcome, problem="diverged")
    return outcome


def _conclude(out: Path, outcomes: list[_Outcome]) -> None:
    """Writes the report, and prints the ranking."""
    if not any(outcome.history for outcome in outcomes):
        raise SteelyardError(f"Every trial failed. The first {outcomes[0].problem}.")
    ranking = _ranking(outcomes)
    names = [outcome.trial.name for outcome in outcomes if RunFolder(out / outcome.trial.name).has_config]
    check_report_path(out / "report.html")
    write_report(out / "report.html", page([read_run(out / name, name) for name in names], ranking=ranking))

    rows = []
    for trial in ranking.trials():
        value = "" if trial.value is None else with_stderr({ranking.metric: trial.value}, ranking.metric)
        remark = "best" if trial.name == ranking.best else trial.note.partition(":")[0]
        rows.append([*map(str, trial.settings.values()), value, remark])
    print(as_text([table([*outcomes[0].trial.values, ranking.metric, ""], rows)]))
    best = next((outcome for outcome in outcomes if outcome.trial.name == ranking.best), None)
    if best is None:
        print("No trial ended well. Try lower values of lr.")
    else:
        print(f"The best trial is {shlex.quote(str(best.trial.command.out))}, with {_described(best.trial)}.")
        if _keeps_best(best.trial.command):
            print(f"Its figure is that of step {best.judged_step}, whose model --best takes.")
        for problem in judge(best.history).problems():
            print(f"Warning: {problem}")
    print(f"The report is {out / 'report.html'}.")


def _ranking(outcomes: list[_Outcome]) -> Ranking:
    metric = _metric([outcome for outcome in outcomes if outcome.history])
    is_lower_better = direction.lower_is_better(metric, outcomes[0].trial.command.best_is)
    rows = [(each.trial.name, each.trial.values, each.value(metric), each.problem) for each in outcomes]
    values = {name: value for name, _, value, problem in rows if value is not None and not problem}
    choose = min if is_lower_better else max
    return Ranking(metric, is_lower_better, rows, choose(values, key=values.__getitem__, default=None))


def _metric(outcomes: list[_Outcome]) -> str:
    """Chooses the metric to rank by: `best_metric`, or else a default that all trials can be compared on."""
    first = outcomes[0]
    if first.trial.command.best_metric:
        return first.trial.command.best_metric
    known = [name for name in first.history[-1] if all(name in outcome.history[-1] for outcome in outcomes)]
    is_same_objective = first.trial.values.keys().isdisjoint({"objective", "beta"})
    unit = objective_class(first.trial.command).unit if is_same_objective else None
    metric = direction.default_metric(known, unit)
    if metric is None:
        raise SteelyardError("The trials are trained, but have no usual metric in common. Compare their reports.")
    per_byte = metric.replace("/positive_loss", "/bits_per_byte")
    # A loss per token cannot be compared between tokenizers, but a loss per byte can.
    has_other_tokens = not first.trial.values.keys().isdisjoint({"model", "add_tokens"})
    return per_byte if has_other_tokens and per_byte in known else metric


def _keeps_best(command: TrainCommand) -> bool:
    return command.keep_best or command.best_metric is not None


def _described(trial: Trial) -> str:
    return ", ".join(f"{name}={value}" for name, value in trial.values.items())

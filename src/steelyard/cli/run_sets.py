"""Prepares a finished run's evaluation sets again: those that it was given, and its holdout."""

from pathlib import Path
from typing import Any

from steelyard.cli.options import EvalCommand, PredictCommand
from steelyard.data.sources.mixture import named_sets
from steelyard.errors import SteelyardError
from steelyard.evals.sets import EvalSet, prepare_eval_sets
from steelyard.logging import warn, warn_once
from steelyard.report.summary import summary_facts
from steelyard.runs.fingerprint import fingerprint_of
from steelyard.runs.records import read_overview
from steelyard.settings.base import parse
from steelyard.settings.data import DataSettings
from steelyard.settings.evaluation import EvalSetSettings
from steelyard.settings.training import TrainSettings
from steelyard.training.data.train_data import TrainData


def sets_of_run(command: EvalCommand, run_config: dict[str, Any], tokenizer: Any, config: Any) -> list[EvalSet]:
    evals = {}
    for name, given in (run_config.get("evals") or {}).items():
        if _is_recorded(given):
            evals[name] = given
        else:
            warn_once(f"The run got its set {name} from Python, and has no file of it. To evaluate one, give --eval.")
    sets = prepare_eval_sets(evals, tokenizer, config, command, best_metric=run_config.get("best_metric"))
    if run_config.get("holdout"):
        try:
            sets += holdouts_of_run(command, run_config, tokenizer, config)
        except SteelyardError as error:
            if not sets:
                raise
            warn(f"The holdout is left out. {error}")
    if not sets:
        raise SteelyardError(f"The run in {command.run} has no set to evaluate again. Add one, as in --eval a=a.jsonl.")
    return sets


def holdouts_of_run(
    command: EvalCommand | PredictCommand, run_config: dict[str, Any], tokenizer: Any, config: Any
) -> list[EvalSet]:
    """Splits the run's data again, as the run did. Flags change how the rows are scored, not which they are."""
    assert command.run is not None
    data = run_config.get("data")
    if not run_config.get("holdout"):
        raise SteelyardError(f"The run in {command.run} has no holdout. Name the rows with --data.")
    if not all(map(_is_recorded, named_sets(data).values())):
        raise SteelyardError("The run got its data from Python, so its holdout cannot be found. Name rows with --data.")
    flags = {name: getattr(command, name) for name in EvalSetSettings.model_fields.keys() - DataSettings.model_fields}
    has_classes = run_config.get("label_column") or run_config.get("objective") == "choices"
    if isinstance(command, PredictCommand) and not has_classes:
        flags["eval_kind"] = "generate"
    known = {name: value for name, value in run_config.items() if name in TrainSettings.model_fields}
    settings = parse(TrainSettings, known | flags | {"eval_train": False})
    for name in DataSettings.model_fields.keys() - {"split"}:
        if getattr(command, name) != getattr(settings, name):
            warn_once(f"{name} does not apply to the holdout, which is made as the run made it.")
    try:
        train_data = TrainData(data, None, tokenizer, config, settings)
    except SteelyardError as error:
        raise SteelyardError(f"The run's data cannot be read again. Name rows with --data.\n{error}") from error
    _check_same_rows(train_data, read_overview(Path(command.run).expanduser()))
    return train_data.eval_sets


def _check_same_rows(train_data: TrainData, overview: dict[str, Any]) -> None:
    """Refuses other data than the run's, whose holdout might have rows that were trained on."""
    for name, examples in train_data.sets.items():
        if "fingerprints" in overview:
            is_same = overview["fingerprints"].get(name) == fingerprint_of(examples)
        else:  # an earlier release recorded only the number of examples and tokens
            then = overview.get("data", {}).get(name, {})
            is_same = then.get("trained on") == summary_facts(train_data.summaries[name])["trained on"]
        if not is_same:
            raise SteelyardError(
                f"The set {name} does not give the tokens that the run trained on, so its holdout cannot be found. "
                "Restore the data and use a model with the run's tokenizer, or name rows with --data. If an earlier "
                "release made the run, CHANGELOG.md says which data is now read differently."
            )


def _is_recorded(given: Any) -> bool:
    return (given.get("data") if isinstance(given, dict) else given) is not None

"""Rebuilds the evaluation sets of a finished run, including its holdout."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from steelyard.data.readers.mixture import named_sets
from steelyard.errors import SteelyardError
from steelyard.evals.sets import EvalSet, prepare_eval_sets
from steelyard.logging import resuming, temporarily, warn, warn_once
from steelyard.report.summary import summary_facts
from steelyard.runs.fingerprint import fingerprint_of
from steelyard.runs.folder import RunFolder
from steelyard.runs.records import own_config
from steelyard.settings.base import parse
from steelyard.settings.data import DataSettings
from steelyard.settings.evaluation import EvalSetSettings, EvaluateSettings
from steelyard.settings.hints import current_syntax
from steelyard.settings.model import OTHER_MODELS
from steelyard.settings.training import TrainSettings
from steelyard.training.data.encoding import encode_sets
from steelyard.training.data.prompts import TrainingPrompts
from steelyard.training.data.train_data import TrainData
from steelyard.training.resuming.identity import has_same_prompts


def recorded_sets(run_config: dict[str, Any]) -> dict[str, Any]:
    """Returns the run's evaluation sets that came from files. Sets passed as Python objects cannot be read again."""
    evals = {}
    for name, given in (run_config.get("evals") or {}).items():
        if _is_recorded(given):
            evals[name] = given
        else:
            warn_once(f"The set {name} is left out, since the run got it from Python. To evaluate it, pass its rows.")
    return evals


def sets_of_run(run: RunFolder, given: EvaluateSettings, tokenizer: Any, config: Any) -> list[EvalSet]:
    best_metric = run.config.get("best_metric")
    sets = prepare_eval_sets(recorded_sets(run.config), tokenizer, config, given, best_metric=best_metric)
    if run.config.get("holdout"):
        try:
            sets += _holdouts(run, given, tokenizer, config)
        except SteelyardError as error:
            if not sets:
                raise
            warn(f"The holdout is left out. {error}")
    if not sets:
        raise SteelyardError(f"The run in {run.name} has no set to evaluate again. {_give_rows()}")
    return sets


def holdout_to_predict(run: RunFolder, given: EvaluateSettings, tokenizer: Any, config: Any) -> EvalSet:
    has_classes = run.config.get("label_column") or run.config.get("objective") == "choices"
    if not has_classes and given.eval_kind != "loss":
        given = given.model_copy(update={"eval_kind": "generate"})
    eval_set, *others = _holdouts(run, given, tokenizer, config)
    if others:
        raise SteelyardError(f"The run has a holdout for each of its sets. {_give_rows()}")
    return eval_set


def _give_rows() -> str:
    return "Name the rows with --data." if current_syntax() == "flags" else "Pass the rows."


def _holdouts(run: RunFolder, given: EvaluateSettings, tokenizer: Any, config: Any) -> list[EvalSet]:
    """Splits the run's data again as the run did. `given` affects how rows are scored, but not which are held out."""
    run_config = run.config
    data = run_config.get("data")
    if not run_config.get("holdout"):
        raise SteelyardError(f"The run in {run.name} has no holdout. {_give_rows()}")
    if not all(map(_is_recorded, named_sets(data).values())):
        raise SteelyardError(f"The run got its data from Python, so its holdout cannot be found. {_give_rows()}")
    scoring_names = EvalSetSettings.model_fields.keys() - DataSettings.model_fields
    scoring = {name: getattr(given, name) for name in scoring_names}
    known = {name: value for name, value in run_config.items() if name in TrainSettings.model_fields}
    # The teacher and the reference model are not loaded, but whether the run had them affects how its rows are read.
    known |= {name: value for name, value in own_config(run.path).items() if name in OTHER_MODELS}
    settings = parse(TrainSettings, known | scoring | {"eval_train": False})
    for name in DataSettings.model_fields.keys() - {"split"}:
        if getattr(given, name) != getattr(settings, name):
            warn_once(f"{name} does not apply to the holdout, which is made as the run made it.")
    if run_config.get("rounds"):  # only a run that trained on its own samples records this
        with _reading_again():
            prompts = TrainingPrompts(data, tokenizer, config, parse(TrainSettings, known | {"eval_train": False}))
        if not has_same_prompts(run.overview.get("identity", {}), prompts):
            raise _changed_data(prompts.name)
        return prepare_eval_sets(prompts.evals, tokenizer, config, settings)
    with _reading_again():
        # With the rows encoded first, `samples` and `avoid` apply to the holdout alone.
        encoded = encode_sets(data, tokenizer, config, settings)
        train_data = TrainData(data, None, tokenizer, config, settings, encoded)
    _check_same_rows(train_data, run.overview)
    return train_data.eval_sets


@contextmanager
def _reading_again() -> Iterator[None]:
    try:
        with temporarily(resuming, True):  # the run has already trained on this data, so skip the checks for new runs
            yield
    except SteelyardError as error:
        raise SteelyardError(f"The run's data cannot be read again. {_give_rows()}\n{error}") from error


def _check_same_rows(train_data: TrainData, overview: dict[str, Any]) -> None:
    """Refuses data that has changed since the run, because its holdout might contain rows that were trained on."""
    for name, examples in train_data.sets.items():
        if "fingerprints" in overview:
            is_same = overview["fingerprints"].get(name) == fingerprint_of(examples, with_scores=False)
        else:  # an earlier release recorded only the number of examples and tokens
            recorded = overview.get("data", {}).get(name, {})
            is_same = recorded.get("trained on") == summary_facts(train_data.summaries[name])["trained on"]
        if not is_same:
            raise _changed_data(name)


def _changed_data(name: str) -> SteelyardError:
    return SteelyardError(
        f"The set {name} does not give the tokens that the run trained on, so its holdout cannot be found. "
        "Restore the data and use a model with the run's tokenizer, or give other rows. If an earlier "
        "release made the run, CHANGELOG.md says which data is now read differently."
    )


def _is_recorded(given: Any) -> bool:
    data = given.get("data") if isinstance(given, dict) else given
    return data is not None

"""Lets a run's folder stand for its model and settings. Nothing in it may run code, since it may be a download."""

from pathlib import Path
from typing import Any

from steelyard.errors import SteelyardError, did_you_mean
from steelyard.logging import warn
from steelyard.runs.config_file import read_config
from steelyard.runs.records import read_run_config
from steelyard.settings.base import Settings
from steelyard.settings.data import ReadSettings
from steelyard.settings.evaluation import MetricSettings

_NEVER_INHERITED = ("model", "data", "evals", "split", "out", "micro_batch_tokens", "progress")
# These would cut, misread or refuse rows that the run never saw.
_NOT_FOR_NEW_ROWS = (*ReadSettings.model_fields, "eval_sample", "group_by", "time_budget")
_PROMPT_SETTINGS = ("prompt", "completion", "label_column", "chat", "chat_template", "chat_template_kwargs")
_HOLDOUT_SETTINGS = ("data", "holdout", "seed")


def is_run_folder(name: str) -> bool:
    folder = Path(name[:1000]).expanduser()
    is_model = any((folder / file).exists() for file in ("config.json", "adapter_config.json"))
    return bool(name) and not is_model and any((folder / part).exists() for part in ("model", "metrics.jsonl"))


def model_of_run(name: str, *, best: bool) -> str:
    """Returns the last or the best model if `name` is a run's folder, and otherwise `name`."""
    folder = Path(name).expanduser()
    if best:
        if not (folder / "best").is_dir():
            raise SteelyardError(
                f"best: {name} is no run's folder with a best model. Train with keep_best, or leave best out."
            )
        return str(folder / "best")
    if not is_run_folder(name):
        return name
    if not (folder / "model").is_dir():
        remedy = "Add --best" if (folder / "best").is_dir() else "Finish it with steelyard train --resume"
        raise SteelyardError(f"The run in {name} has saved no final model. {remedy}, or name a model with --model.")
    if (folder / "best").is_dir():
        warn("This is the model of the run's last step. For the one with the best metric, add --best.")
    return str(folder / "model")


def config_of_run(name: str) -> dict[str, Any]:
    """Reads the run's config, less `trust_remote_code` and the functions that it names.

    The metrics that were left out for that are listed under `code`.
    """
    path = Path(name).expanduser() / "config.yaml"
    if not path.is_file():
        hint = did_you_mean(name, map(str, path.parent.parent.glob("*"))) if not path.parent.exists() else ""
        remedy = hint or " Give a model with --model."
        raise SteelyardError(f"{name} is no run's folder: it has no config.yaml.{remedy}")
    values, code = read_config(path)[0], []
    for setting in ("trust_remote_code", "callbacks", "reference_model"):
        values.pop(setting, None)
    if ":" in str(values.get("objective")):  # a function, which changes nothing that is evaluated
        del values["objective"]
    for given in (values, *_per_set_settings(values, "data"), *_per_set_settings(values, "evals")):
        listed = given.get("metrics") or []
        if not isinstance(listed, list):
            listed = str(listed).split(",")
        listed = [str(metric).strip() for metric in listed]
        if functions := [metric for metric in listed if not metric.isidentifier()]:
            given["metrics"] = [metric for metric in listed if metric not in functions]
            if given.get("eval_kind", "auto") == "auto":
                given["eval_kind"] = "generate"
            code += functions
    return values | {"code": code}


def settings_of_run(
    config: dict[str, Any], kind: type[Settings], given: dict[str, Any], *, predicts: bool
) -> dict[str, Any]:
    """Returns the settings of `eval` or `predict` that a run's config decides: its templates, for example."""
    values, dropped = dict(config), {*_NEVER_INHERITED}
    if values["code"] and "metrics" not in given:
        warn(f"The run's metric {values['code'][0]} is code, and is left out. To run it, give it in --metrics.")
    if given.get("data") or given.get("evals"):
        dropped |= {*_NOT_FOR_NEW_ROWS, *(MetricSettings.model_fields if predicts else ())}
        if len(sets := _per_set_settings(values, "data")) == 1 and len(values["data"]) == 1:
            values |= sets[0]
        elif differing := sorted({key for each in sets for key in each if key in _PROMPT_SETTINGS} - given.keys()):
            warn(f"The run's sets each have their own {' and '.join(differing)}. Give those that these rows need.")
    settings = {key: value for key, value in values.items() if key in kind.model_fields and key not in dropped}
    return settings | {"micro_batch_tokens": values.get("eval_micro_batch_tokens")}


def warn_of_differences(run: str, first: dict[str, Any], other: str, *, takes_holdout: bool) -> None:
    """Warns where the run `other` is evaluated by `first`, the config of `run`, and was trained otherwise."""
    second = config_of_run(other)
    if differing := [name for name in _PROMPT_SETTINGS if first.get(name) != second.get(name)]:
        warn(f"{other} was trained with another {' and '.join(differing)}, and is evaluated with that of {run}.")
    if takes_holdout and first.get("holdout") and any(first.get(key) != second.get(key) for key in _HOLDOUT_SETTINGS):
        warn(f"{other} does not have the holdout of {run}, and may have been trained on its rows.")


def _per_set_settings(values: dict[str, Any], setting: str) -> list[dict[str, Any]]:
    """Lists those of the run's training or evaluation sets that have settings of their own."""
    sets = values.get(setting)
    return [given for given in sets.values() if isinstance(given, dict)] if isinstance(sets, dict) else []


def warn_of_unused_run(model: str, settings: Any) -> None:
    """Warns where a run's model is named by itself, and so is not prompted as it was trained."""
    folder = Path(model).expanduser()
    trained = read_run_config(folder.parent) if folder.name in ("model", "best") and folder.is_dir() else {}
    if trained.get("chat") and settings.chat is None and not settings.run:
        warn(f"{model} was trained with chat on. Add --chat, or name {folder.parent} to take all of its settings.")

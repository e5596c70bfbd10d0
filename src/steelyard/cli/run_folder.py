"""Lets a run's folder stand for its model and settings. Nothing in it may run code, since it may be a download."""

from pathlib import Path
from typing import Any

from steelyard.errors import SteelyardError
from steelyard.logging import warn, warn_once
from steelyard.report.runs import read_run_config
from steelyard.settings.base import Settings
from steelyard.settings.data import ReadSettings
from steelyard.settings.evaluation import MetricSettings
from steelyard.training.config_file import read_config

_OF_THE_RUN_ALONE = ("model", "data", "evals", "split", "out", "micro_batch_tokens", "progress")
# These would cut, misread or refuse rows that the run never saw.
_OF_THE_RUNS_DATA = (*ReadSettings.model_fields, "eval_sample", "group_by", "time_budget")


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
    """Reads the run's config, less `trust_remote_code` and the functions that it names."""
    path = Path(name).expanduser() / "config.yaml"
    if not path.is_file():
        raise SteelyardError(f"{name} is no run's folder: it has no config.yaml. Give a model with --model.")
    values = read_config(path)[0]
    for setting in ("trust_remote_code", "callbacks", "reference_model"):
        values.pop(setting, None)
    if ":" in str(values.get("objective")):  # a function, which changes nothing that is evaluated
        del values["objective"]
    named = [values[setting] for setting in ("data", "evals") if isinstance(values.get(setting), dict)]
    for given in (values, *(given for sets in named for given in sets.values())):
        if not isinstance(given, dict) or not given.get("metrics"):
            continue
        listed = given["metrics"] if isinstance(given["metrics"], list) else str(given["metrics"]).split(",")
        functions = [metric for metric in listed if not str(metric).strip().isidentifier()]
        given["metrics"] = [str(metric).strip() for metric in listed if metric not in functions]
        if functions:
            given["eval_kind"] = "generate" if given.get("eval_kind", "auto") == "auto" else given["eval_kind"]
            warn_once(
                f"The run's metric {functions[0]} is code, and is left out. To run it, name {path} in place of the "
                "folder, or give it in --metrics."
            )
    return values


def settings_of_run(name: str, kind: type[Settings], *, has_new_data: bool, predicts: bool) -> dict[str, Any]:
    """Returns the settings of `eval` or `predict` that a run decides: its templates, chat settings and so on."""
    values, dropped = config_of_run(name), {*_OF_THE_RUN_ALONE}
    if has_new_data:
        dropped |= {*_OF_THE_RUNS_DATA, *(MetricSettings.model_fields if predicts else ())}
    settings = {key: value for key, value in values.items() if key in kind.model_fields and key not in dropped}
    return settings | {"micro_batch_tokens": values.get("eval_micro_batch_tokens")}


def warn_of_unused_run(model: str, settings: Any) -> None:
    """Warns where a run's model is named by itself, and so is not prompted as it was trained."""
    folder = Path(model).expanduser()
    trained = read_run_config(folder.parent) if folder.name in ("model", "best") and folder.is_dir() else {}
    if trained.get("chat") and settings.chat is None:
        warn(f"{model} was trained with chat on. Add --chat, or name {folder.parent} to take all of its settings.")

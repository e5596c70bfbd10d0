"""Decides which of a run's settings apply when its model is evaluated, prompted or trained further."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from steelyard.logging import warn
from steelyard.runs.folder import RunFolder, sets_with_settings
from steelyard.settings.base import Settings
from steelyard.settings.data import ReadSettings
from steelyard.settings.evaluation import GenerateSettings, MetricSettings, SampleSettings

TEMPLATES = ("prompt", "completion", "label_column")
PROMPT_SETTINGS = (*TEMPLATES, "label_names", "count_from", "chat", "chat_template", "chat_template_kwargs")
_NEVER_INHERITED = ("model", "data", "evals", "split", "out", "micro_batch_tokens", "progress", "quantize")
# These would cut, misread or refuse rows that the run never saw.
_NOT_FOR_NEW_ROWS = (*ReadSettings.model_fields, "eval_sample", "group_by", "time_budget")
_NOT_FOR_PREDICTIONS = (*MetricSettings.model_fields, *SampleSettings.model_fields)
_HOLDOUT_SETTINGS = ("data", "holdout", "seed")


def inherited_settings(
    config: Mapping[str, Any], kind: type[Settings], given: Mapping[str, Any], *, new_rows: bool, predicts: bool
) -> dict[str, Any]:
    """Returns the settings of `kind` that a run's config decides, except those that are `given`.

    Args:
        new_rows: Whether the caller has rows of its own, and does not take the run's sets.
        predicts: Whether it wants an output for each row, and not metrics.
    """
    values = dict(config)
    dropped = set(_NEVER_INHERITED)
    if values.get("code") and "metrics" not in given and not (new_rows and predicts):
        warn(f"The run's metric function {values['code'][0]} is not run by default. To run it, add it to metrics.")
    if values.get("has_grader") and "reward" not in given and not predicts:
        warn("The run's reward function is not run by default. To run it, set reward.")
    if new_rows:
        dropped.update(_NOT_FOR_NEW_ROWS)
        values |= settings_of_lone_set(config, given)
        generation_settings, _ = generation_of_run(config)
        values |= generation_settings
    if predicts and new_rows:
        dropped.update(_NOT_FOR_PREDICTIONS)
        if values.get("has_only_chats") and values.get("chat") is None:
            values["chat"] = True  # a plain prompt is then a user's message
        if values.get("long_rows") == "drop":  # every row needs its prediction
            dropped.add("long_rows")
    if predicts and values.get("eval_kind") == "loss":
        dropped.add("eval_kind")
    if given.get("label_column", values.get("label_column")) != values.get("label_column"):
        dropped.add("labels")
    settings = {name: value for name, value in values.items() if name in kind.model_fields and name not in dropped}
    settings["micro_batch_tokens"] = values.get("eval_micro_batch_tokens")
    return {name: value for name, value in settings.items() if name not in given}


def settings_of_lone_set(config: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings of a run's training set if it has only one. Those of several cannot all apply."""
    sets = sets_with_settings(dict(config), "data")
    if len(sets) == 1 and len(config["data"]) == 1:
        return sets[0]
    set_by_any = set().union(*sets)
    differing = sorted(set_by_any.intersection(PROMPT_SETTINGS) - given.keys())
    if differing:
        warn(f"The run's sets each have their own {' and '.join(differing)}. Give those that these rows need.")
    return {}


def trained_classes(config: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the run's `labels` for a call with the same task, whose own rows need not show every class."""
    is_same_task = all(given.get(name) == config.get(name) for name in ("prompt", "label_column"))
    has_own_classes = given.get("labels") or given.get("label_names")
    if is_same_task and config.get("label_column") and config.get("labels") and not has_own_classes:
        return {"labels": config["labels"]}
    return {}


def warn_of_differences(run: RunFolder, other: RunFolder, *, takes_holdout: bool) -> None:
    """Warns where `other` is evaluated with the settings of `run`, and was trained with different ones."""
    first = run.config
    second = other.config
    differing = [name for name in PROMPT_SETTINGS if first.get(name) != second.get(name)]
    if differing:
        warn(
            f"{other.name} was trained with another {' and '.join(differing)}, and is evaluated with that of "
            f"{run.name}."
        )
    if takes_holdout and first.get("holdout") and any(first.get(key) != second.get(key) for key in _HOLDOUT_SETTINGS):
        warn(f"{other.name} does not have the holdout of {run.name}, and may have been trained on its rows.")


def warn_of_unused_run(model: str, chat: bool | None) -> None:
    """Warns where a run's model is named by itself, and so is not prompted as it was trained."""
    run = RunFolder.containing(model)
    if run and run.has_config and run.config.get("chat") and chat is None:
        warn(f"{model} was trained with chat on. Set chat, or name {Path(model).parent} to take all of its settings.")


def generation_of_run(config: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
    """Returns the generation settings that a run's sets were evaluated with, and whether any set generated."""
    evaluated = list(settings_by_set(config, "evals").values()) if config.get("evals") else []
    if config.get("holdout") or config.get("eval_train"):
        evaluated += settings_by_set(config, "data").values()
    generating = [own for own in evaluated if _generates({**config, **own})]
    return agreed_settings(config, generating, GenerateSettings.model_fields), bool(generating)


def _generates(settings: Mapping[str, Any]) -> bool:
    """Like `asks_for_generation`, but on a stored config. A set that only draws graded samples does not count."""
    if settings.get("eval_kind", "auto") != "auto":
        return settings["eval_kind"] == "generate"
    has_text_metric = settings.get("metrics") not in (None, "", [], "loss", ["loss"])
    return has_text_metric or bool(settings.get("reference_column") or settings.get("answer_pattern"))


def settings_by_set(config: Mapping[str, Any], setting: str) -> dict[str, Mapping[str, Any]]:
    """Returns the settings that each of the run's training or evaluation sets has of its own."""
    sets = config.get(setting)
    if not isinstance(sets, dict):
        return {"train": {}}
    return {name: given if isinstance(given, dict) else {} for name, given in sets.items()}


def agreed_settings(
    config: Mapping[str, Any], sets: Collection[Mapping[str, Any]], names: Iterable[str]
) -> dict[str, Any]:
    """Gives each setting the value that all the sets have. Where they differ, it keeps the run's."""
    agreed = {}
    for name in names:
        values = [own.get(name, config.get(name)) for own in sets]
        all_agree = bool(values) and values.count(values[0]) == len(values)
        value = values[0] if all_agree else config.get(name)
        if value is not None:
            agreed[name] = value
    return agreed

"""Prepares the rows that `predict` is given."""

from collections.abc import Collection
from typing import Any

from steelyard.data.encode import is_encoded
from steelyard.evals.auto_kind import asks_for_generation
from steelyard.evals.sets import EvalSet, prepare_eval_sets, warn_of_unused_generation
from steelyard.settings.evaluation import EvaluateSettings


def as_rows(data: Any) -> Any:
    """Turns a list of strings into rows of prompts. Other data is returned as it is."""
    is_prompts = isinstance(data, list) and all(isinstance(item, str) for item in data)
    return [{"prompt": prompt} for prompt in data] if is_prompts else data


def prediction_set(
    data: Any, tokenizer: Any, config: Any, settings: EvaluateSettings, inherited: Collection[str] = ()
) -> EvalSet:
    """Prepares rows for `predict`. `inherited` names the settings that the user did not give for it."""
    given = {"data": data}
    asks_for_loss = settings.eval_kind == "loss" and "eval_kind" not in inherited
    if settings.eval_kind in ("auto", "loss") and not asks_for_loss:
        has_labels = settings.label_column or settings.labels or settings.label_names
        is_classification = has_labels and not asks_for_generation(settings)
        given["eval_kind"] = "classes" if is_classification else "auto"
    if is_encoded(data) and not asks_for_loss:
        given["eval_kind"] = "generate"
    (eval_set,) = prepare_eval_sets({"data": given}, tokenizer, config, settings, default_kind="generate")
    warn_of_unused_generation([eval_set], settings, inherited)
    return eval_set

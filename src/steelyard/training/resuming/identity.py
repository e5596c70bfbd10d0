"""Fingerprints a run's settings, model, data and functions, so that `resume` can refuse a different run."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from steelyard.data.store.schema import EncodingStats
from steelyard.data.store.table import stats_of
from steelyard.devices import HALF_DTYPES
from steelyard.errors import SteelyardError
from steelyard.evals.sets import EvalSet
from steelyard.logging import warn
from steelyard.model import introspect
from steelyard.model.loading.lora import has_adapter
from steelyard.runs import migrations
from steelyard.runs.fingerprint import (
    fingerprint_of,
    frozen_weights_fingerprint,
    model_fingerprint,
    trained_weights_fingerprint,
)
from steelyard.settings.code_digest import code_digest, has_changed
from steelyard.settings.data import DataSettings
from steelyard.settings.evaluation import GenerateSettings, SampleSettings
from steelyard.settings.functions import without_folders
from steelyard.settings.training import TrainSettings
from steelyard.training.data.prompts import TrainingPrompts
from steelyard.training.data.train_data import TrainData

# These settings affect only time, memory or files, or else a fingerprint already covers their effect.
_UNCOMPARED_SETTINGS = {
    *("out", "run_name", "overwrite", "resume", "save_model", "save_every", "keep_checkpoints", "progress", "cache"),
    *("micro_batch_tokens", "activation_checkpointing", "parallel", "trust_remote_code", "time_budget"),
    *("trackers", "project", "push_to_hub", "compile", "chat_template", "chat_date", "shots_data", "fast_paths"),
    *("eval_micro_batch_tokens", "chat_branches", "callbacks", "rank_timeout", "report_columns", "unused_columns"),
    *("reward", "add_tokens"),
}
LENGTH_SETTINGS = ("epochs", "max_steps", "rounds", "patience")  # a run may be made longer
_PROMPTS = "the set of prompts"  # a key of the fingerprints
_SAMPLING_SETTINGS = {*SampleSettings.model_fields, *GenerateSettings.model_fields} - {"reward"}
_UNCOMPARED_CONFIG = {"_name_or_path", "transformers_version", "architectures", "dtype", "use_cache"}


class CannotResume(SteelyardError):
    """The folder holds a different run from the one that was asked for."""


def identity_of(model: nn.Module, train_data: TrainData, settings: TrainSettings) -> dict[str, Any]:
    """Collects what a resumed run must agree on. `settings` must be resolved, and the model not yet sharded."""
    # These phrases are keys of checkpoint format 1, and errors quote them.
    fingerprints: dict[str, Any] = {
        f"the training set {name}": fingerprint_of(examples) for name, examples in train_data.sets.items()
    }
    if rounds := train_data.rounds:
        sampler = rounds.prompts.sampler
        fingerprints = {
            _PROMPTS: _prompts_fingerprint(rounds.prompts),
            "the number of steps in a round": rounds.steps_per_round,
            "the set's sampling": sampler.settings.model_dump(mode="json", include=_SAMPLING_SETTINGS),
        }
    fingerprints["the order of the training sets"] = list(train_data.sets)
    for eval_set in train_data.eval_sets:
        fingerprints[f"the evaluation set {eval_set.name}"] = _eval_fingerprint(eval_set)
    weights = dict(model.named_parameters())
    fingerprints["the model"] = model_fingerprint(weights)
    trained = {name for name, weight in weights.items() if weight.requires_grad}
    config = introspect.text_config(model).to_dict()
    scalars = {key: value for key, value in config.items() if isinstance(value, str | int | float)}
    uncompared = set(_UNCOMPARED_SETTINGS)
    if settings.stream:
        # A stream's bad row is only found when it is reached, and the run must be able to resume past it.
        uncompared.add("skip_bad_rows")
    return {
        "settings": settings.model_dump(mode="json", exclude=uncompared),
        "config": {key: value for key, value in scalars.items() if key not in _UNCOMPARED_CONFIG},
        "fingerprints": fingerprints,
        "rows": {name: stats.rows_digest for name, stats in _stats_by_set(train_data).items()},
        # A frozen base is in the run's precision if it was loaded for the run, and may be in fp32 if it was given.
        "rounded_model": model_fingerprint(weights, HALF_DTYPES.get(settings.precision, torch.float32)),
        "start_weights": trained_weights_fingerprint(model),
        "frozen_weights": None if has_adapter(model) else frozen_weights_fingerprint(model, trained),
        "functions": _function_digests(train_data, settings),
    }


def has_same_prompts(identity: Mapping[str, Any], prompts: TrainingPrompts) -> bool:
    """Tells whether a run with this identity sampled its answers for these prompts."""
    return bool(identity.get("fingerprints", {}).get(_PROMPTS) == _prompts_fingerprint(prompts))


def _prompts_fingerprint(prompts: TrainingPrompts) -> list[Any]:
    return [fingerprint_of(prompts.sampler.prompts.examples), prompts.digest]


def _function_digests(train_data: TrainData, settings: TrainSettings) -> dict[str, list[str]]:
    """Hashes the user's loss, and the functions of each evaluation set under `evals/NAME`."""
    functions = {"objective": [settings.objective] if callable(settings.objective) else []}
    if train_data.rounds:
        reward = train_data.rounds.prompts.sampler.grader.function
        functions["reward"] = [reward] if reward else []
    for eval_set in train_data.eval_sets:
        key = f"evals/{eval_set.name}"
        if eval_set.evaluator:
            functions[key] = list(eval_set.evaluator.functions)
        else:
            functions[key] = [eval_set.function] if eval_set.function else []
    return {name: list(map(code_digest, each)) for name, each in functions.items()}


def _eval_fingerprint(eval_set: EvalSet) -> list[Any] | None:
    if eval_set.evaluator is None:
        return None
    # The data settings are left out, because the fingerprint of the tokens already covers them.
    ignored = {*_UNCOMPARED_SETTINGS, *DataSettings.model_fields}
    settings = eval_set.settings.model_dump(mode="json", exclude_defaults=True, exclude=ignored)
    answers = zlib.crc32(json.dumps(eval_set.evaluator.answers).encode())
    if "metrics" in settings:
        settings["metrics"] = without_folders(settings["metrics"])
    return [fingerprint_of(eval_set.evaluator.examples), answers, settings]


def _stats_by_set(train_data: TrainData) -> dict[str, EncodingStats]:
    """Returns each set's encoding statistics, under the same key as its fingerprint."""
    sets = {f"the training set {name}": examples for name, examples in train_data.sets.items()}
    for eval_set in train_data.eval_sets:
        if eval_set.evaluator:
            sets[f"the evaluation set {eval_set.name}"] = eval_set.evaluator.examples
    return {name: stats_of(examples) for name, examples in sets.items()}


def check_resumable(
    state: Mapping[str, Any], now: Mapping[str, Any], train_data: TrainData, overview: Mapping[str, Any]
) -> None:
    """Refuses a checkpoint of a different run, as `check_same` does, with three exceptions.

    The run's length may differ, another release may have encoded the same rows into other tokens, and frozen weights
    may be held in fp32 one time and in the run's precision the other.
    """
    settings = migrations.migrated_settings(state, now["settings"])
    settings |= {name: now["settings"][name] for name in LENGTH_SETTINGS}
    fingerprints = dict(state["fingerprints"])
    reread = _sets_read_differently(state, now["fingerprints"], train_data, overview)
    for name in reread:
        fingerprint = now["fingerprints"][name]
        if isinstance(fingerprint, list):  # an evaluation set's list ends with its settings, which must still agree
            fingerprint = [*fingerprint[:-1], fingerprints[name][-1]]
        fingerprints[name] = fingerprint
    if state.get("rounded_model") == now["rounded_model"]:
        fingerprints["the model"] = now["fingerprints"]["the model"]
    if reread:
        settings["labels"] = now["settings"]["labels"]  # they are taken from the data
    check_same({**state, "settings": settings, "fingerprints": fingerprints}, now)
    if reread:
        has_digests = all(state.get("rows", {}).get(name) for name in reread)
        migrations.warn_of_reread_rows(" and ".join(reread), migrations.release_of(state), has_digest=has_digests)


def _sets_read_differently(
    state: Mapping[str, Any], fingerprints: Mapping[str, Any], train_data: TrainData, overview: Mapping[str, Any]
) -> list[str]:
    """Lists the sets whose rows are unchanged, but which another release encoded differently."""
    if not migrations.is_of_another_release(state):
        return []
    if "rows" not in state:
        counts = migrations.recorded_row_counts(overview)
        if any(counts.get(name, count) != count for name, count in train_data.row_counts.items()):
            return []
    release = migrations.release_of(state)
    names = []
    for name, stats in _stats_by_set(train_data).items():
        differs = state["fingerprints"].get(name) not in (None, fingerprints.get(name))
        if differs and migrations.has_same_rows(release, state.get("rows", {}).get(name), stats):
            names.append(name)
    return names


def check_same(then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Raises if two identities differ. A setting that an earlier version did not have counts as its default."""
    before = TrainSettings().model_dump(mode="json") | dict(then["settings"])
    changes = []
    for name, value in now["settings"].items():
        has_only_moved = name in ("objective", "metrics") and without_folders(before[name]) == without_folders(value)
        if before[name] != value and not has_only_moved:
            changes.append(f"{name} was {before[name]!r} and is {value!r}")
    for name, value in now["config"].items():
        if then["config"].get(name, value) != value:
            changes.append(f"the model's {name} was {then['config'][name]!r} and is {value!r}")
    for name in dict.fromkeys([*then["fingerprints"], *now["fingerprints"]]):
        if name not in now["fingerprints"]:
            changes.append(f"{name} is gone")
        elif name not in then["fingerprints"]:
            changes.append(f"{name} is new")
        elif then["fingerprints"][name] != now["fingerprints"][name]:
            changes.append(f"{name} has changed")
    if then.get("start_weights", now["start_weights"]) != now["start_weights"]:
        changes.append("the model has changed")
    changes += _changed_functions(then, now)
    if changes:
        raise refusal("; ".join(dict.fromkeys(changes)))


def refusal(changes: str) -> CannotResume:
    return CannotResume(
        f"resume: {changes}. Undo that, or start a new run: choose another folder, or set overwrite instead of resume."
    )


def _changed_functions(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Lists the changes to functions that decide the result. For a function that only measures it, it warns."""
    best_metric = then.get("watch", {}).get("metric") or ""
    changes = []
    for name, digests in now["functions"].items():
        before = then.get("functions", {}).get(name, digests)
        if len(before) == len(digests) and not any(map(has_changed, before, digests)):
            continue
        set_name = name.removeprefix("evals/")
        if name == "objective":
            changes.append("the code of objective has changed")
        elif name == "reward":  # after a grader has failed, the run must be able to resume with a fixed one
            warn("The code of reward has changed, so the rounds from here on are graded by the new code.")
        elif best_metric.startswith(f"{set_name}/"):
            changes.append(f"the code that evaluates {set_name}, and so picks the best model, has changed")
        else:
            warn(f"The code that evaluates {set_name} has changed, so its metrics from here on come from the new code.")
    return changes

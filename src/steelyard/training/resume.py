"""Fingerprints a run's settings, model and data, so that it is never resumed as another."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from torch import nn

from steelyard.data.store.schema import EncodingStats
from steelyard.data.store.table import stats_of
from steelyard.errors import SteelyardError
from steelyard.evals.sets import EvalSet
from steelyard.model import introspect
from steelyard.runs import migrations
from steelyard.runs.fingerprint import fingerprint_of, model_fingerprint
from steelyard.settings.data import DataSettings
from steelyard.settings.functions import without_folders
from steelyard.settings.training import TrainSettings
from steelyard.training.data.train_data import TrainData

# These change time, memory or files, and not the result; or the fingerprints cover what they change.
_UNCOMPARED_SETTINGS = {
    *("out", "run_name", "overwrite", "resume", "save_model", "save_every", "keep_checkpoints", "progress", "cache"),
    *("micro_batch_tokens", "activation_checkpointing", "parallel", "trust_remote_code", "time_budget"),
    *("trackers", "project", "push_to_hub", "compile", "chat_template", "chat_date", "shots_data", "fast_paths"),
    *("eval_micro_batch_tokens", "chat_branches", "callbacks", "rank_timeout", "report_columns"),
}
_UNCOMPARED_CONFIG = {"_name_or_path", "transformers_version", "architectures", "dtype", "use_cache"}


def identity_of(model: nn.Module, train_data: TrainData, settings: TrainSettings) -> dict[str, dict[str, Any]]:
    """Collects what a resumed run must agree on. `settings` must be resolved, and the model not yet sharded."""
    # These phrases are keys of checkpoint format 1, and errors quote them.
    fingerprints: dict[str, Any] = {
        f"the training set {name}": fingerprint_of(examples) for name, examples in train_data.sets.items()
    }
    fingerprints["the order of the training sets"] = list(train_data.sets)
    for eval_set in train_data.eval_sets:
        fingerprints[f"the evaluation set {eval_set.name}"] = _eval_fingerprint(eval_set)
    fingerprints["the model"] = model_fingerprint(dict(model.named_parameters()))
    config = introspect.text_config(model).to_dict()
    scalars = {key: value for key, value in config.items() if isinstance(value, str | int | float)}
    # A stream's bad row shows only when it is reached, and the run must be able to go on past it.
    uncompared = _UNCOMPARED_SETTINGS | {"skip_bad_rows"} if settings.stream else _UNCOMPARED_SETTINGS
    return {
        "settings": settings.model_dump(mode="json", exclude=uncompared),
        "config": {key: value for key, value in scalars.items() if key not in _UNCOMPARED_CONFIG},
        "fingerprints": fingerprints,
        "rows": {name: stats.rows_digest for name, stats in _stats_by_set(train_data).items()},
    }


def _eval_fingerprint(eval_set: EvalSet) -> list[Any] | None:
    if eval_set.evaluator is None:
        return None
    # The settings on data are left out, since they show in the tokens.
    ignored = {*_UNCOMPARED_SETTINGS, *DataSettings.model_fields}
    settings = eval_set.settings.model_dump(mode="json", exclude_defaults=True, exclude=ignored)
    answers = zlib.crc32(json.dumps(eval_set.evaluator.answers).encode())
    if "metrics" in settings:
        settings["metrics"] = without_folders(settings["metrics"])
    return [fingerprint_of(eval_set.evaluator.examples), answers, settings]


def _stats_by_set(train_data: TrainData) -> dict[str, EncodingStats]:
    """Returns what is known of each set's rows, under the name of its fingerprint."""
    sets = {f"the training set {name}": examples for name, examples in train_data.sets.items()}
    for eval_set in train_data.eval_sets:
        if eval_set.evaluator:
            sets[f"the evaluation set {eval_set.name}"] = eval_set.evaluator.examples
    return {name: stats_of(examples) for name, examples in sets.items()}


def check_resumable(
    state: Mapping[str, Any], now: Mapping[str, Mapping[str, Any]], train_data: TrainData, overview: Mapping[str, Any]
) -> None:
    """Calls `check_same`, but lets another release have made other tokens or weights of the same rows."""
    settings = migrations.migrated_settings(state, now["settings"])
    fingerprints = dict(state["fingerprints"])
    reread = _sets_read_differently(state, now["fingerprints"], train_data, overview)
    for name in reread:
        fingerprint = now["fingerprints"][name]
        if isinstance(fingerprint, list):  # an evaluation set's ends with its settings, which must still agree
            fingerprint = [*fingerprint[:-1], fingerprints[name][-1]]
        fingerprints[name] = fingerprint
    if reread:
        settings["labels"] = now["settings"]["labels"]  # they are taken from the data
    check_same({**state, "settings": settings, "fingerprints": fingerprints}, now)
    if reread:
        has_digests = all(state.get("rows", {}).get(name) for name in reread)
        migrations.warn_of_reread_rows(" and ".join(reread), migrations.release_of(state), has_digest=has_digests)


def _sets_read_differently(
    state: Mapping[str, Any], fingerprints: Mapping[str, Any], train_data: TrainData, overview: Mapping[str, Any]
) -> list[str]:
    if not migrations.is_of_another_release(state):
        return []
    if "rows" not in state:
        counts = migrations.recorded_row_counts(overview)
        if any(counts.get(name, count) != count for name, count in train_data.row_counts.items()):
            return []
    release = migrations.release_of(state)
    names = []
    for name, stats in _stats_by_set(train_data).items():
        has_changed = state["fingerprints"].get(name) not in (None, fingerprints[name])
        if has_changed and migrations.has_same_rows(release, state.get("rows", {}).get(name), stats):
            names.append(name)
    return names


def check_same(then: Mapping[str, Mapping[str, Any]], now: Mapping[str, Mapping[str, Any]]) -> None:
    """Refuses two identities that differ. A setting that an earlier version did not have counts as its default."""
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
        if name not in now["fingerprints"] or name not in then["fingerprints"]:
            changes.append(f"{name} is {'new' if name in now['fingerprints'] else 'gone'}")
        elif then["fingerprints"][name] != now["fingerprints"][name]:
            changes.append(f"{name} has changed")
    if changes:
        raise SteelyardError(
            f"resume: {'; '.join(changes)}. Undo that, or start anew: in another folder, or with overwrite for resume."
        )

"""Reads the history of a transformers `Trainer` from its output folder, and renames its metrics to Steelyard's."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from steelyard.evals.names import TRAINER_FOLDER
from steelyard.report.metrics import is_number

_STATE = "trainer_state.json"
_RENAMED = {"learning_rate": "lr", "train_runtime": "elapsed"}
_DROPPED = ("epoch", "total_flos", "train_loss", "num_input_tokens_seen", "num_tokens")
_DROPPED_ENDS = ("_per_second", "model_preparation_time")
_OWN_SET = "eval"  # the name for a trainer's single `eval_dataset`


class TrainerState(BaseModel):
    global_step: int
    max_steps: int = 0
    log_history: list[dict[str, Any]]

    @property
    def is_finished(self) -> bool:
        return 0 < self.max_steps <= self.global_step or any("train_loss" in entry for entry in self.log_history)

    def lines(self) -> list[dict[str, Any]]:
        """Merges the entries of each step into one line."""
        keys = dict.fromkeys(key for entry in self.log_history for key in entry)
        names = {key: _our_name(key, list(keys)) for key in keys}
        lines: dict[int, dict[str, Any]] = {}
        for entry in self.log_history:
            step = entry.get("step")
            if not isinstance(step, int):
                continue
            line = lines.setdefault(step, {"step": step})
            for key, value in entry.items():
                name = names[key]
                if name and isinstance(value, int | float):
                    # Keep the first value. A later evaluation with the same step number may be of the best model.
                    line.setdefault(name, value if math.isfinite(value) else None)
        ordered = [lines[step] for step in sorted(lines)]
        _subtract_outer_evaluations(ordered)
        return ordered


def furthest_state(folder: Path) -> TrainerState | None:
    """Reads the most advanced of three states: the folder's, the callback's, and the last complete checkpoint's."""
    checkpoints = [path for path in folder.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdecimal()]
    checkpoints.sort(key=lambda path: int(path.name.removeprefix("checkpoint-")), reverse=True)
    last = next(filter(None, map(_read, checkpoints)), None)
    states = filter(None, (_read(folder), _read(folder / TRAINER_FOLDER), last))
    return max(states, key=lambda state: (state.global_step, len(state.log_history)), default=None)


def _read(folder: Path) -> TrainerState | None:
    """Returns None if the file is missing or damaged, as it may be after the process was killed."""
    with suppress(OSError, ValueError, RecursionError):
        return TrainerState.model_validate(json.loads((folder / _STATE).read_bytes()))
    return None


def _our_name(key: str, keys: list[str]) -> str | None:
    if key in _DROPPED or key.endswith(_DROPPED_ENDS):
        return None
    if not key.startswith("eval_"):
        # In our names a slash marks an evaluation set, but TRL also logs training keys such as `rewards/chosen`.
        return _RENAMED.get(key, key.replace("/", "_"))
    name = key.removeprefix("eval_")
    if "/" in name and name not in keys:
        return name.replace("/runtime", "/seconds")
    # With several eval datasets, each logs `eval_NAME_runtime`, which reveals the sets' names.
    runtime_keys = [each for each in keys if each.startswith("eval_") and "_runtime" in each]
    set_names = [each[len("eval_") : -len("_runtime")] for each in runtime_keys]
    set_name = max((each for each in set_names if name.startswith(f"{each}_")), key=len, default=None)
    metric = name.removeprefix(f"{set_name}_") if set_name else name
    if metric == "runtime":
        metric = "seconds"
    return f"{set_name or _OWN_SET}/{metric.replace('/', '_')}"


def _subtract_outer_evaluations(lines: list[dict[str, Any]]) -> None:
    """Subtracts the evaluations at step 0 and after the last step from `elapsed`, to match `metrics.jsonl`."""
    if len(lines) < 2 or not is_number(lines[-1].get("elapsed")):
        return
    outer = [lines[0], lines[-1]] if lines[0]["step"] == 0 else [lines[-1]]
    seconds = [value for line in outer for name, value in line.items() if name.endswith("/seconds")]
    lines[-1]["elapsed"] -= sum(filter(is_number, seconds))

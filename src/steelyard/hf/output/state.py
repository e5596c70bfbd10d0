"""Leaves a Trainer's state for `steelyard report`, which the Trainer itself saves only with a checkpoint."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME

from steelyard.evals.names import TRAINER_FOLDER
from steelyard.fileio import write_atomic
from steelyard.logging import warning_on_failure


class StateSaver(TrainerCallback):
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:  # an earlier run's state would hide this run's checkpoints
            with warning_on_failure(f"remove {_path(args)}"):
                _path(args).unlink(missing_ok=True)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            with warning_on_failure(f"write {_path(args)}"):
                write_atomic(_path(args), json.dumps(asdict(state), indent=2, sort_keys=True) + "\n")


def _path(args: Any) -> Path:
    return Path(args.output_dir) / TRAINER_FOLDER / TRAINER_STATE_NAME

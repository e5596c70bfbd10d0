"""TensorBoard and Weights & Biases, through Accelerate's trackers. A tracker's failure never ends a run."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.tracking import TensorBoardTracker, WandBTracker

from steelyard.errors import SteelyardError, first_line
from steelyard.notices import notice
from steelyard.report.metrics import is_number
from steelyard.settings.training import TrainSettings

_UPLOAD_SECONDS = 300  # Weights & Biases would wait for ever; what is left stays on disk for `wandb sync`


def check_installed(settings: TrainSettings) -> None:
    for name in settings.trackers:
        if find_spec(name) is None:
            raise SteelyardError(f"trackers: {name} is not installed. Run: pip install {name}")
    if "tensorboard" in settings.trackers and not settings.out:
        raise SteelyardError("trackers: tensorboard writes to the run's folder. Set out.")


class Trackers:
    """For the main process alone."""

    def __init__(
        self, settings: TrainSettings, out: Path | None, config: dict[str, Any], run_id: str, first_step: int
    ) -> None:
        """What TensorBoard has from `first_step` on is of a run that was killed, and is hidden."""
        # Trackers log through Accelerate's state, which would bind a later Trainer if it stayed.
        self._own_state = not PartialState._shared_state
        self._trackers: dict[str, Any] = {}
        self._borrowed: set[str] = set()
        for name in settings.trackers:
            with self._dropping_on_failure(name):
                PartialState()
                if name == "tensorboard":
                    tracker = TensorBoardTracker("tensorboard", str(out), purge_step=first_step or None)
                else:
                    tracker = self._wandb(settings, config, run_id)
                tracker.start()
                self._trackers[name] = tracker

    def log(self, line: Mapping[str, Any]) -> None:
        values = {name: value for name, value in line.items() if name != "step" and is_number(value)}
        for name, tracker in list(self._trackers.items()):
            with self._dropping_on_failure(name):
                tracker.log(values, step=line["step"])

    def finish(self, *, failed: bool) -> None:
        try:
            for name in list(self._trackers):
                with self._dropping_on_failure(name):
                    self._close(name, failed=failed)
        finally:
            if self._own_state:
                PartialState._reset_state()

    def _wandb(self, settings: TrainSettings, config: dict[str, Any], run_id: str) -> Any:
        """A run that the user has opened takes the metrics, and stays open."""
        wandb = import_module("wandb")
        if wandb.run is not None:
            self._borrowed.add("wandb")
            return WandBTracker(settings.project, reinit="return_previous")
        can_give_up = "finish_timeout" in getattr(wandb.Settings, "model_fields", ())
        limit = {"finish_timeout": _UPLOAD_SECONDS} if can_give_up and "WANDB_FINISH_TIMEOUT" not in os.environ else {}
        return WandBTracker(
            settings.project, name=settings.run_name, config=config, id=run_id, resume="allow", settings=limit
        )

    def _close(self, name: str, *, failed: bool) -> None:
        tracker = self._trackers.pop(name)
        if name == "tensorboard":
            tracker.finish()
        elif name not in self._borrowed:
            tracker.run.finish(exit_code=int(failed))  # Accelerate's own would call every run a success

    @contextmanager
    def _dropping_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # another library and a network, which may fail in any way
            notice(f"The tracker {name} failed ({first_line(error)}). The run goes on without it.")
            with suppress(Exception):
                self._close(name, failed=True)

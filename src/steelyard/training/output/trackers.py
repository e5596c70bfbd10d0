"""Sends each line of metrics to TensorBoard and Weights & Biases. A tracker's failure never ends a run."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from steelyard.errors import SteelyardError, first_line
from steelyard.logging import warn
from steelyard.report.metrics import is_number
from steelyard.settings.training import TrainSettings

_UPLOAD_SECONDS = 300  # Weights & Biases would wait for ever; what is left stays on disk for `wandb sync`
_WANDB_AXIS = "steelyard_step"


def check_installed(settings: TrainSettings) -> None:
    for name in settings.trackers:
        if find_spec(name) is None:
            raise SteelyardError(f"trackers: {name} is not installed. Run: pip install {name}")
    if "tensorboard" in settings.trackers and not settings.out:
        raise SteelyardError("trackers: tensorboard writes to the run's folder. Set out.")


class Trackers:
    """Logs to each tracker, on the main rank alone. `first_step` is the first step that will be logged."""

    def __init__(
        self, settings: TrainSettings, out: Path | None, config: dict[str, Any], run_id: str, first_step: int
    ) -> None:
        self._trackers: dict[str, _TensorBoard | _WandB] = {}
        for name in settings.trackers:
            with self._dropping_on_failure(name):
                if name == "tensorboard":
                    self._trackers[name] = _TensorBoard(Path(out or "") / "tensorboard", first_step)
                else:
                    self._trackers[name] = _WandB(settings, config, run_id, first_step)

    def log(self, line: Mapping[str, Any]) -> None:
        values = {name: value for name, value in line.items() if name != "step" and is_number(value)}
        for name, tracker in list(self._trackers.items()):
            with self._dropping_on_failure(name):
                tracker.log(values, line["step"])

    def finish(self, *, failed: bool) -> None:
        for name in list(self._trackers):
            with self._dropping_on_failure(name):
                self._trackers.pop(name).finish(failed=failed)

    @contextmanager
    def _dropping_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # another library and a network, which may fail in any way
            warn(f"The tracker {name} failed ({first_line(error)}). The run goes on without it.")
            with suppress(Exception):
                self._trackers.pop(name).finish(failed=True)


class _TensorBoard:
    def __init__(self, folder: Path, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Events from `first_step` on were written by a run that was killed, so TensorBoard is told to hide them.
        self._writer = SummaryWriter(folder, purge_step=first_step or None)

    def log(self, values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def finish(self, *, failed: bool) -> None:
        self._writer.close()


class _WandB:
    """Logs to a Weights & Biases run. The step is logged as a metric, and is the x-axis of all other metrics.

    W&B drops a line whose step is below its own counter, which may be ahead in a user's run or in a resumed one.
    """

    def __init__(self, settings: TrainSettings, config: dict[str, Any], run_id: str, first_step: int) -> None:
        wandb = import_module("wandb")
        self._is_users_run = wandb.run is not None
        self._sets_counter = not self._is_users_run and not first_step
        self._defined: set[str] = set()
        can_give_up = "finish_timeout" in getattr(wandb.Settings, "model_fields", ())
        limit = {}
        if can_give_up and "WANDB_FINISH_TIMEOUT" not in os.environ:
            limit["finish_timeout"] = _UPLOAD_SECONDS
        self._run = wandb.run or wandb.init(
            project=settings.project, name=settings.run_name, config=config, id=run_id, resume="allow", settings=limit
        )

    def log(self, values: dict[str, float], step: int) -> None:
        for name in values.keys() - self._defined:
            self._run.define_metric(name.replace("*", "_"), step_metric=_WANDB_AXIS)
        self._defined.update(values)
        self._run.log(values | {_WANDB_AXIS: step}, step=step if self._sets_counter else None, commit=True)

    def finish(self, *, failed: bool) -> None:
        if not self._is_users_run:
            self._run.finish(exit_code=int(failed))

"""TensorBoard and Weights & Biases, through Accelerate's trackers. A tracker's failure never ends a run."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.tracking import TensorBoardTracker, WandBTracker

from steelyard.errors import SteelyardError, first_line
from steelyard.notices import notice
from steelyard.report.metrics import is_number
from steelyard.settings.groups import TrainSettings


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
        makers = {
            "tensorboard": lambda: TensorBoardTracker("tensorboard", str(out), purge_step=first_step or None),
            "wandb": lambda: WandBTracker(
                settings.project, name=settings.run_name, config=config, id=run_id, resume="allow"
            ),
        }
        self._trackers = {name: makers[name]() for name in settings.trackers}
        # They log through Accelerate's state, which would bind a later Trainer if it stayed.
        self._own_state = not PartialState._shared_state
        self._each(lambda tracker: tracker.start())

    def log(self, line: Mapping[str, Any]) -> None:
        values = {name: value for name, value in line.items() if name != "step" and is_number(value)}
        self._each(lambda tracker: tracker.log(values, step=line["step"]))

    def finish(self) -> None:
        self._each(lambda tracker: tracker.finish())
        if self._own_state:
            PartialState._reset_state()

    def _each(self, action: Callable[[Any], None]) -> None:
        for name, tracker in list(self._trackers.items()):
            try:
                action(tracker)
            except Exception as error:  # another library and a network, which may fail in any way
                del self._trackers[name]
                notice(f"The tracker {name} failed ({first_line(error)}). The run goes on without it.")

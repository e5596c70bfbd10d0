"""Decides what `resume` does with a run's folder: start afresh, go on from a checkpoint, or find the run finished."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from steelyard.distributed.process_group import Ranks
from steelyard.errors import SteelyardError
from steelyard.progress import note
from steelyard.runs.checkpoint import Checkpoint, Checkpoints
from steelyard.runs.folder import RunFolder
from steelyard.runs.model_migrations import with_current_names
from steelyard.runs.origin import origin_of
from steelyard.runs.run_dir import RunDir
from steelyard.settings.hints import spelled
from steelyard.settings.training import TrainSettings
from steelyard.training.data.train_data import TrainData
from steelyard.training.resuming.identity import LENGTH_SETTINGS, CannotResume, check_resumable, check_same, refusal


@dataclass(frozen=True)
class Start:
    """Where a run starts.

    Attributes:
        checkpoint: The checkpoint to continue from. Without one, the run starts at step 0.
        has_ended: Whether the run has already finished and left no checkpoint. Nothing is then trained.
    """

    identity: dict[str, Any]
    total_steps: int
    checkpoint: Checkpoint | None = None
    has_ended: bool = False


@dataclass(frozen=True)
class Resumption:
    """Compares the run that was asked for with the run that is in its folder.

    Attributes:
        is_runs_own_model: Whether the model was loaded from that folder.
    """

    run_dir: RunDir
    model: Any
    identity: dict[str, Any]
    data: TrainData
    settings: TrainSettings
    ranks: Ranks
    is_runs_own_model: bool

    def start(self) -> Start:
        may_replace = self.settings.overwrite and not self.is_runs_own_model
        if may_replace and self.run_dir.was_being_replaced:
            return self._afresh()
        try:
            start = self._of_earlier_run()
        except SteelyardError:
            # `overwrite` may replace a finished run. For an unfinished one, the user should see the error first.
            if not may_replace or RunFolder(self.run_dir.home).overview.get("ended") != "finished":
                raise
            start = None
        return start or self._afresh()

    def _afresh(self) -> Start:
        if self.is_runs_own_model:
            raise CannotResume(
                f"resume: the run in {self.run_dir.out} has no checkpoint, and starting afresh would delete the model "
                "that was given. Give the model that the run began with, or choose another folder."
            )
        if self.ranks.is_main:
            self.run_dir.check_replaceable()
        return Start(self.identity, self.data.total_steps)

    def _of_earlier_run(self) -> Start | None:
        run = RunFolder(self.run_dir.home)
        checkpoint = self.ranks.on_main(Checkpoints(self.run_dir.manifest, self.ranks).latest)
        if checkpoint is not None:
            checkpoint = with_current_names(checkpoint, self.model)
            identity = self._checked_identity(checkpoint.state, run)
            if not checkpoint.path.is_dir():
                raise CannotResume(f"resume: this machine has no {checkpoint.path}. Share the folder, or copy it.")
            return Start(identity, self._total_steps(checkpoint.state, run), checkpoint)
        if not self.run_dir.earlier_config:
            return None
        if run.saved_model("model") or run.overview.get("ended") == "finished":
            return self._without_checkpoint(run)
        if not self.settings.overwrite:  # a fresh start may replace only an earlier attempt at the same run
            check_same(self.identity | {"settings": self.run_dir.earlier_config}, self.identity)
        return None

    def _without_checkpoint(self, run: RunFolder) -> Start:
        recorded = run.overview.get("identity")
        lacks_model = self.settings.save_model and run.saved_model("model") is None
        if recorded and not lacks_model:
            identity = self._checked_identity(recorded, run)
            if all(recorded["settings"].get(name) == getattr(self.settings, name) for name in LENGTH_SETTINGS):
                return Start(identity, self.data.total_steps, has_ended=True)
        further = ""
        if run.saved_model("model"):
            further = f" To train its model further, start a new run with {spelled(model=run.name)}."
        raise CannotResume(
            f"resume: the run in {run.name} is finished, and has no checkpoint to go on from. Choose another folder, "
            f"or replace it with overwrite.{further}"
        )

    def _checked_identity(self, state: Mapping[str, Any], run: RunFolder) -> dict[str, Any]:
        """Checks that the run can be resumed, and returns the identity to record from here on.

        A model that this run has trained is accepted in place of the model that it began with.
        """
        identity = self.identity
        first_weights = state.get("start_weights")
        if first_weights is None:  # an earlier release did not record them, and this model may be any of the run's
            identity = identity | {"start_weights": None}
        elif self.is_runs_own_model or origin_of(self.model).start_weights == first_weights:
            identity = identity | {"start_weights": first_weights}
        check_resumable(state, identity, self.data, run.overview)
        return identity

    def _total_steps(self, state: Mapping[str, Any], run: RunFolder) -> int:
        """Returns the length of a run that goes on from a checkpoint. It may have been raised, but not lowered."""
        settings = self.settings
        before = TrainSettings().model_dump() | state["settings"]
        # After an upgrade, the same rows may give more or fewer examples. That must not change the schedule.
        earlier_total: int = state.get("total_steps") or run.overview.get("total_steps") or self.data.total_steps
        changes = {
            name: f"{name} was {before[name]!r} and is {getattr(settings, name)!r}"
            for name in LENGTH_SETTINGS
            if before[name] != getattr(settings, name)
        }
        if (settings.patience or math.inf) < (before["patience"] or math.inf):
            raise refusal(changes["patience"])
        changes.pop("patience", None)
        if not changes:
            return earlier_total
        if settings.max_steps and "max_steps" not in changes:
            raise CannotResume(f"resume: {'; '.join(changes.values())}, but max_steps overrides that. Raise max_steps.")
        total = self.data.total_steps
        if total < earlier_total:
            raise refusal(f"{'; '.join(changes.values())}, and a run can only be made longer")
        if total > earlier_total:
            note(f"The run is extended from {earlier_total:,} to {total:,} steps.")
        return total

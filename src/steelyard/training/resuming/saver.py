"""Saves a run's checkpoints and models, and restores its state from a checkpoint."""

import time
from dataclasses import asdict, dataclass
from typing import Any

from steelyard.distributed.process_group import Ranks
from steelyard.model.loading import bases
from steelyard.model.loading.lora import has_adapter
from steelyard.progress import note
from steelyard.runs.checkpoint import Checkpoint, Checkpoints
from steelyard.runs.migrations import is_of_another_release, migrated_early_stopping, release_of
from steelyard.runs.records import read_metrics, read_overview
from steelyard.runs.run_dir import RunDir
from steelyard.settings.training import TrainSettings, seconds
from steelyard.training.data.reference import ReferenceScores
from steelyard.training.data.train_data import TrainData
from steelyard.training.early_stopping import EarlyStopping
from steelyard.training.output.saved_model import ModelSaver
from steelyard.training.step import StepState, TrainStep
from steelyard.version import __version__

Metrics = dict[str, Any]  # one line of metrics.jsonl


@dataclass
class RunSaver:
    """Knows which parts of the training loop have a state to keep. Every rank calls every method."""

    model: Any
    tokenizer: Any
    data: TrainData
    settings: TrainSettings
    total_steps: int
    ranks: Ranks
    run_dir: RunDir
    identity: dict[str, Any]  # the settings and fingerprints that tell this run from another
    train_step: TrainStep
    early_stopping: EarlyStopping
    reference_scores: ReferenceScores

    def __post_init__(self) -> None:
        self._checkpoints = Checkpoints(self.run_dir.manifest, self.ranks)
        sets = self.data.sets.values()
        self._model_saver = ModelSaver(self.model, self.tokenizer, self.settings, self.run_dir, self.ranks, sets)
        self._saved_step: int | None = None
        self._saved_at = time.monotonic()

    def is_checkpoint_due(self, step: int, *, is_last: bool, is_cut_short: bool) -> bool:
        """Whether `save_every`, a new best model or the end of the run asks for a checkpoint.

        `is_cut_short` says that a callback has ended the run early. The user may then mean to continue it later.
        """
        every = self.settings.save_every
        has_checkpoint = self._saved_step is not None
        # `best/` must never be ahead of the last checkpoint, or a resumed run would not know what it holds.
        if has_checkpoint and self.early_stopping.is_best(step):
            return True
        if isinstance(every, int):
            return step % every == 0 or is_last
        if every == "never":
            # Without a final checkpoint, a resume would take the earlier one for the latest state.
            return is_last and has_checkpoint
        overdue = self.ranks.any(time.monotonic() - self._saved_at >= seconds(every))
        # The final checkpoint lets a finished run be extended. A run that keeps no model does not need it.
        keeps_last = self.settings.save_model or self.settings.resume or has_checkpoint
        return overdue or is_cut_short or (is_last and keeps_last)

    def save_model(self, name: str, step: int | None = None) -> None:
        self.train_step.check_weights()
        self._model_saver.save(name, step)

    def save_checkpoint(self, step: int, *, is_last: bool, unlogged: Metrics | None = None) -> None:
        """`unlogged` holds the step's metrics, if its evaluation was interrupted."""
        self.train_step.check_weights()
        self._model_saver.save_base()
        if not (is_last and self.settings.save_model):
            self._model_saver.save_start()
        if self.ranks.is_main:
            self.run_dir.flush_log()
        state = {  # these keys are part of the checkpoint format
            "steelyard": __version__,
            "step": step,
            "total_steps": self.total_steps,
            "stop_tokens": self.data.stop_tokens,
            "base": bases.record_of(self.model).model_dump() if has_adapter(self.model) else None,
            "unrecorded": unlogged,
            "watch": self.early_stopping.state_dict(),
            "micro_batch_tokens": self.settings.micro_batch_tokens,
            "adjustments": self.ranks.all_gather(asdict(self.train_step.state)),
            "step_source": self.data.step_provider.state_at(step),
            **self.identity,
        }
        if step == self._saved_step:
            self._checkpoints.update_state(state)
        else:
            self._checkpoints.save(state, self.model, self.train_step.optimizer, self.reference_scores.values)
        self._prune(step)
        self.ranks.barrier()
        self._saved_step = step
        self._saved_at = time.monotonic()

    def restore(self, checkpoint: Checkpoint) -> list[Metrics]:
        """Loads a checkpoint, removes from the run's folder what was written later, and returns the history."""
        state = checkpoint.state
        step = checkpoint.step
        self.early_stopping.load_state_dict(migrated_early_stopping(state, self.early_stopping.lower_is_better))
        other_release = release_of(state) if is_of_another_release(state) else None
        self.data.step_provider.load_state_dict(state.get("step_source"), other_release)
        step_state = StepState(**checkpoint.step_state(self.ranks.rank))
        # A changed setting means another machine or the user's choice, and either one overrides the saved size.
        if state["micro_batch_tokens"] != self.settings.micro_batch_tokens:
            step_state.micro_batch_tokens = self.train_step.state.micro_batch_tokens
        self.train_step.state = step_state

        if best := self.ranks.on_main(lambda: self._best_to_save_again(step)):
            best.load(self.model, self.train_step.optimizer)
            self.save_model("best", best.step)
        checkpoint.load(self.model, self.train_step.optimizer)
        self.ranks.barrier()

        last_logged = step - 1 if checkpoint.unlogged_metrics else step
        history = self.run_dir.rewind(last_logged) if self.ranks.is_main else []
        history = self.ranks.broadcast(history)
        self._prune(step)
        self._saved_step = step
        return history

    def is_finished(self, checkpoint: Checkpoint) -> bool:
        """Whether the checkpoint is from the run's last step, and everything after that step has been written."""
        path = self.run_dir.path
        is_last = (
            checkpoint.step >= self.total_steps
            or self.early_stopping.had_stopped(checkpoint.early_stopping)
            or self.data.step_provider.was_exhausted(checkpoint.state.get("step_source"))
        )
        has_model = (path / "model").is_dir() or not self.settings.save_model
        # If the overview lacks `ended`, the run was killed while it saved. A missing overview counts as finished.
        overview = read_overview(path)
        has_ended = not overview or overview.get("ended") == "finished"
        return self.ranks.broadcast(is_last and not checkpoint.unlogged_metrics and has_model and has_ended)

    def load_finished(self, checkpoint: Checkpoint) -> list[Metrics]:
        """Loads the final weights of a finished run, and returns its history. It writes nothing."""
        checkpoint.load(self.model, self.train_step.optimizer)
        self.early_stopping.load_state_dict(checkpoint.early_stopping)
        if self.early_stopping.should_stop and checkpoint.step < self.total_steps:
            note(f"The run stopped early, after step {checkpoint.step:,}. To go on from there, raise patience.")
        history = read_metrics(self.run_dir.path) if self.ranks.is_main else []
        return self.ranks.broadcast(history)

    def _best_to_save_again(self, step: int) -> Checkpoint | None:
        """If a later checkpoint was damaged, `best/` may be from a step that is about to be discarded."""
        best_step = self.early_stopping.best_step
        if best_step and self.early_stopping.is_best(best_step) and self._checkpoints.has_later(step):
            return self._checkpoints.at(best_step)
        return None

    def _prune(self, step: int) -> None:
        self._checkpoints.prune(self.settings.keep_checkpoints, self.early_stopping.best_step, up_to=step)

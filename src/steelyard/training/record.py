"""All that a run keeps: its history and, if it has a folder, its files. Only the main process writes."""

import time
from dataclasses import asdict
from typing import Any

import steelyard
from steelyard.distributed import fsdp
from steelyard.distributed.process_group import Ranks
from steelyard.evals.results import write_rows
from steelyard.evals.sets import EvalResult
from steelyard.model.loading import save
from steelyard.report.runs import read_metrics
from steelyard.settings.training import TrainSettings
from steelyard.training.checkpoint import Checkpoint, Checkpoints
from steelyard.training.evaluation import Progress, Watch
from steelyard.training.loggers import Showing
from steelyard.training.resume import is_of_0_1
from steelyard.training.run_dir import RunFolder
from steelyard.training.step import Adjustments, TrainStep


class Record:
    """Every process calls every method."""

    def __init__(
        self,
        folder: RunFolder | None,
        train_step: TrainStep,
        watch: Watch,
        tokenizer: Any,
        identity: dict[str, Any],
        showing: Showing | None,
    ) -> None:
        self.folder, self.train_step, self.watch = folder, train_step, watch
        self.tokenizer, self.identity, self.showing = tokenizer, identity, showing
        self.model: Any = train_step.model
        self.settings: TrainSettings = train_step.settings
        self.ranks: Ranks = train_step.ranks
        self.history: list[dict[str, Any]] = []
        self.checkpoints = Checkpoints(folder.own_files, self.ranks) if folder else None
        self.saved_step: int | None = None
        self._saved_at = time.monotonic()

    def begin(self, config: dict[str, Any]) -> None:
        if self.folder and self.ranks.is_main:
            self.folder.begin(config)
        if self.showing:
            self.showing.begin(config, 0)

    def resume(self, checkpoint: Checkpoint, config: dict[str, Any]) -> dict[str, Any] | None:
        """Puts everything back as it was. Returns the line of a step whose evaluations were interrupted."""
        assert self.folder is not None
        assert self.checkpoints is not None
        state = checkpoint.state
        best_step = state["watch"]["best_step"] if self.watch.keeps_best else None
        # After a damaged checkpoint, `best/` may be from a step that is about to be forgotten.
        behind = self.ranks.is_main and best_step is not None and self.checkpoints.has_later(state["step"])
        if best := self.ranks.broadcast(self.checkpoints.at(best_step or 0) if behind else None):
            best.load(self.model, self.train_step.optimizer)
            self.save_model("best")
        checkpoint.load(self.model, self.train_step.optimizer)
        adjustments = Adjustments(**state["adjustments"][self.ranks.rank % len(state["adjustments"])])
        if state["micro_batch_tokens"] != self.settings.micro_batch_tokens:  # another machine, or the user's choice
            adjustments.micro_batch_tokens = self.train_step.adjustments.micro_batch_tokens
        self.train_step.adjustments = adjustments
        self.watch.resume(Progress(**state["watch"]), from_0_1=is_of_0_1(state))
        step, unrecorded = state["step"], state["unrecorded"]
        self.history = self.ranks.broadcast(self.folder.rewind(step - bool(unrecorded)) if self.ranks.is_main else [])
        self.checkpoints.keep(self.settings.keep_checkpoints, self.watch.progress.best_step, up_to=step)
        self.saved_step = step
        if self.showing:
            self.showing.begin(config, step + (not unrecorded))
        if best_step == step:
            self.save_model("best")
        return unrecorded

    def read_finished(self, checkpoint: Checkpoint) -> None:
        """Gives the model and the history the final state of a finished run, and writes nothing."""
        assert self.folder is not None
        checkpoint.load(self.model, self.train_step.optimizer)
        self.watch.progress = Progress(**checkpoint.state["watch"])
        self.history = self.ranks.broadcast(read_metrics(self.folder.path) if self.ranks.is_main else [])

    def add(self, line: dict[str, Any], outcomes: dict[str, EvalResult]) -> None:
        for outcome in outcomes.values():
            line |= outcome.metrics
        self.history.append(line)
        if self.folder and self.ranks.is_main:
            self.folder.log(line)
            for name, outcome in outcomes.items():
                if outcome.evaluation:
                    path = self.folder.path / "evals" / name / f"step-{line['step']:06d}.jsonl"
                    write_rows(outcome.evaluation.rows(), path)
        if self.showing:
            self.showing.add(line, outcomes)

    def after_step(self, step: int, *, last: bool, stopping: bool) -> None:
        """Saves what is due."""
        every, is_best = self.settings.save_every, self.watch.keeps_best and self.watch.progress.best_step == step
        if isinstance(every, int):
            due = step % every == 0 or last
        else:
            late = every != "never" and time.monotonic() - self._saved_at >= _seconds(every)
            due = self.ranks.any(late) or (
                last and every != "never" and (self.settings.resume or self.saved_step is not None)
            )
        # `best/` must never be ahead of the last checkpoint, or a resumed run would not know what it holds.
        if step and (due or stopping or (is_best and self.saved_step is not None)):
            self.save_checkpoint(step)
        if is_best:
            self.save_model("best")

    def save_checkpoint(self, step: int, unrecorded: dict[str, Any] | None = None) -> None:
        if not self.folder or not self.checkpoints:
            return
        self.train_step.check_weights()
        if self.ranks.is_main:
            self.folder.flush_log()
        state = {
            "steelyard": steelyard.__version__,
            "step": step,
            "unrecorded": unrecorded,
            "watch": asdict(self.watch.progress),
            "micro_batch_tokens": self.settings.micro_batch_tokens,
            "adjustments": self.ranks.all_gather(asdict(self.train_step.adjustments)),
            **self.identity,
        }
        if step == self.saved_step:
            self.checkpoints.restate(state)
        else:
            self.checkpoints.save(state, self.model, self.train_step.optimizer)
        self.checkpoints.keep(self.settings.keep_checkpoints, self.watch.progress.best_step, up_to=step)
        self.saved_step, self._saved_at = step, time.monotonic()

    def save_model(self, name: str) -> None:
        if self.folder:
            self.train_step.check_weights()
            weights = fsdp.full_state_dict(self.model, self.ranks)
            if self.ranks.is_main:
                with self.folder.own_files.replacing(self.folder.path / name) as destination:
                    save(self.model, self.tokenizer, destination, self.settings.chat_template, weights)
                    if self.showing:
                        self.showing.write_card(destination)


def _seconds(duration: str) -> float:
    return float(duration[:-1]) * {"s": 1, "m": 60, "h": 3600}[duration[-1]]

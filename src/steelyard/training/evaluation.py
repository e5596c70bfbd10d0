"""Evaluates during training, each set on its own schedule."""

import time
from pathlib import Path
from typing import Any

from steelyard.distributed.process_group import Ranks
from steelyard.evals.results import rows_so_far
from steelyard.evals.sets import EvalResult, EvalSet, run_set, warn_if_no_metrics
from steelyard.progress import show
from steelyard.report.metrics import metrics_line
from steelyard.settings.training import TrainSettings


class EvalSchedule:
    def __init__(
        self, sets: list[EvalSet], steps_per_epoch: int, settings: TrainSettings, out: Path | None, ranks: Ranks
    ) -> None:
        self.sets, self.steps_per_epoch, self.ranks = sets, steps_per_epoch, ranks
        # Without gradients a token takes a small part of the memory, so training's budget would be far too low.
        self.settings = settings.model_copy(update={"micro_batch_tokens": settings.eval_micro_batch_tokens})
        self.out = out if ranks.is_main else None
        self._last_step: dict[str, int] = {}

    def due(self, step: int, *, everything: bool) -> list[EvalSet]:
        """Lists the sets that `eval_every` asks for after a step, or with `everything` all. None runs twice."""
        due = []
        for eval_set in self.sets:
            every = eval_set.settings.eval_every
            if every == "epoch":
                every = self.steps_per_epoch
            is_scheduled = isinstance(every, int) and step % every == 0
            if (everything or is_scheduled) and self._last_step.get(eval_set.name) != step:
                due.append(eval_set)
        return due

    def run(self, model: Any, tokenizer: Any, step: int, *, everything: bool) -> dict[str, EvalResult]:
        """Evaluates the sets that are due, and adds to each one's metrics its time in seconds."""
        results = {}
        for eval_set in self.due(step, everything=everything):
            name, start = eval_set.name, time.perf_counter()
            with rows_so_far(self.out and self.out / f"{name}.jsonl") as sink:
                result = results[name] = run_set(model, tokenizer, eval_set, self.settings, sink, self.ranks)
            warn_if_no_metrics(result, name)
            result.metrics[f"{name}/seconds"] = time.perf_counter() - start
            self._last_step[name] = step
            if self.settings.progress:
                show(f"step {step:,}  {metrics_line(name, result.metrics)}")
        return results

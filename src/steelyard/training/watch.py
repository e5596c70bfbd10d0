"""Evaluation during training: when it happens, which model is the best, and when to stop."""

import math
import re
import time
from pathlib import Path
from typing import Any

from steelyard.errors import SteelyardError, did_you_mean
from steelyard.evals.files import rows_so_far
from steelyard.evals.preparing import EvalSet
from steelyard.evals.running import Outcome, remark_on_no_metrics, run_set
from steelyard.progress import show
from steelyard.report.metrics import metrics_line
from steelyard.settings.groups import TrainSettings


class Watch:
    def __init__(self, sets: list[EvalSet], steps_per_epoch: int, settings: TrainSettings, out: Path | None) -> None:
        self.sets, self.steps_per_epoch, self.settings, self.out = sets, steps_per_epoch, settings, out
        self.keeps_best = settings.keep_best or settings.best_metric is not None
        self.judges = self.keeps_best or settings.patience is not None
        if self.judges and not sets:
            raise SteelyardError("keep_best, best_metric and patience need an evaluation set. Add one, or holdout.")
        self.metric = settings.best_metric
        self.best_step: int | None = None
        self._best, self._waited = math.inf, 0
        self._evaluated: dict[str, int] = {}

    @property
    def out_of_patience(self) -> bool:
        return self._waited >= (self.settings.patience or math.inf)

    def evaluate(self, model: Any, tokenizer: Any, step: int, *, everything: bool) -> dict[str, Outcome]:
        """The outcomes of the sets that are due after `step`, each with its cost in seconds."""
        outcomes = {}
        for eval_set in self.sets:
            every = eval_set.settings.eval_every
            period = self.steps_per_epoch if every == "epoch" else math.inf if every == "end" else every
            if (everything or step % period == 0) and self._evaluated.get(eval_set.name) != step:
                start = time.perf_counter()
                with rows_so_far(self.out and self.out / f"{eval_set.name}.jsonl") as sink:
                    outcome = outcomes[eval_set.name] = run_set(model, tokenizer, eval_set, self.settings, sink)
                remark_on_no_metrics(outcome, eval_set.name)
                outcome.metrics[f"{eval_set.name}/seconds"] = time.perf_counter() - start
                self._evaluated[eval_set.name] = step
                if self.settings.progress:
                    show(f"step {step:,}  {metrics_line(eval_set.name, outcome.metrics)}")
        if self.judges:
            self._judge({name: value for own in outcomes.values() for name, value in own.metrics.items()}, step)
        return outcomes

    def _judge(self, metrics: dict[str, Any], step: int) -> None:
        if step == 0:
            self.metric = _chosen_metric(self.metric, [k for k, v in metrics.items() if isinstance(v, float)])
        # A partial result is of other rows than the rest, and so compares with none.
        if self.metric is None or self.metric not in metrics or metrics.get(f"{self.metric.split('/')[0]}/partial"):
            return
        lowest = bool(re.search("loss|perplexity|bits|error", self.metric.split("/")[1]))
        lowest = lowest if self.settings.best_is == "auto" else self.settings.best_is == "lowest"
        badness = metrics[self.metric] * (1 if lowest else -1)
        self._waited += 1
        if badness < self._best:
            self._best, self.best_step, self._waited = badness, step, 0


def _chosen_metric(given: str | None, known: list[str]) -> str:
    usual = (
        name
        for end in ("/positive_loss", "/acc", "/rougeL", "/exact_match", "/chrf", "/bleu")
        for name in known
        if name.endswith(end)
    )
    chosen = given or next(usual, None)
    if chosen is None or chosen not in known:
        hint = did_you_mean(given or "", known) or f" Set it to one of: {', '.join(known)}."
        raise SteelyardError(f"best_metric is {given!r}, which no evaluation gives.{hint}")
    return chosen

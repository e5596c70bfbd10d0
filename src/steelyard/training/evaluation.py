"""Evaluation during training: when it happens, which model is the best, and when to stop."""

import math
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steelyard.distributed.process_group import Ranks
from steelyard.errors import SteelyardError, did_you_mean
from steelyard.evals.results import rows_so_far
from steelyard.evals.sets import EvalResult, EvalSet, run_set, warn_if_no_metrics
from steelyard.logging import warn, warn_once
from steelyard.progress import show
from steelyard.report.metrics import metrics_line
from steelyard.settings.training import TrainSettings

_LOWEST_BEST_IN_0_1 = re.compile("loss|perplexity|bits|error")
_LOWEST_BEST_WORDS = {
    *("wer", "cer", "ter", "mer", "err", "mae", "mse", "rmse", "mape", "nll", "ppl", "bpb", "ece", "brier"),
    *("kl", "entropy", "distance", "divergence", "cost", "latency"),
}
_OWN_METRICS = {
    *("loss", "positive_loss", "negative_loss", "perplexity", "bits_per_byte", "token_accuracy"),
    *("acc", "acc_norm", "macro_f1", "rouge1", "rouge2", "rougeL", "rougeLsum", "bleu", "chrf", "exact_match"),
}


@dataclass
class Progress:
    """What a checkpoint keeps of the watch."""

    metric: str | None
    best_step: int | None = None
    best_badness: float | None = None
    waited: int = 0


class Watch:
    def __init__(
        self, sets: list[EvalSet], steps_per_epoch: int, settings: TrainSettings, out: Path | None, ranks: Ranks
    ) -> None:
        self.sets, self.steps_per_epoch, self.settings, self.ranks = sets, steps_per_epoch, settings, ranks
        self.out = out if ranks.is_main else None
        self.keeps_best = settings.keep_best or settings.best_metric is not None
        self.judges = self.keeps_best or settings.patience is not None
        if self.judges and not sets:
            raise SteelyardError("keep_best, best_metric and patience need an evaluation set. Add one, or holdout.")
        self.progress = Progress(settings.best_metric)
        self._evaluated: dict[str, int] = {}

    @property
    def out_of_patience(self) -> bool:
        return self.progress.waited >= (self.settings.patience or math.inf)

    def due(self, step: int, *, everything: bool) -> list[EvalSet]:
        def is_due(every: int | str) -> bool:
            return everything or (
                every != "end" and step % int(self.steps_per_epoch if every == "epoch" else every) == 0
            )

        return [own for own in self.sets if is_due(own.settings.eval_every) and self._evaluated.get(own.name) != step]

    def evaluate(self, model: Any, tokenizer: Any, step: int, *, everything: bool) -> dict[str, EvalResult]:
        """The outcomes of the sets that are due after `step`, each with its cost in seconds."""
        outcomes = {}
        for eval_set in self.due(step, everything=everything):
            start = time.perf_counter()
            with rows_so_far(self.out and self.out / f"{eval_set.name}.jsonl") as sink:
                outcome = outcomes[eval_set.name] = run_set(model, tokenizer, eval_set, self.settings, sink, self.ranks)
            warn_if_no_metrics(outcome, eval_set.name)
            outcome.metrics[f"{eval_set.name}/seconds"] = time.perf_counter() - start
            self._evaluated[eval_set.name] = step
            if self.settings.progress:
                show(f"step {step:,}  {metrics_line(eval_set.name, outcome.metrics)}")
        if self.judges:
            # The processes must agree on when to stop, which a user's own evaluator might not.
            self._judge(self.ranks.broadcast({k: v for own in outcomes.values() for k, v in own.metrics.items()}), step)
        return outcomes

    def resume(self, progress: Progress, *, from_0_1: bool) -> None:
        self.progress, metric = progress, progress.metric
        if not from_0_1 or metric is None or progress.best_badness is None or self.settings.best_is != "auto":
            return
        if self._is_lowest_best(metric) and not _LOWEST_BEST_IN_0_1.search(metric.split("/")[1]):
            progress.best_badness, progress.waited = -progress.best_badness, 0
            warn(f"Steelyard 0.1 took the highest {metric} for the best. From here on it is the lowest.")

    def _is_lowest_best(self, metric: str) -> bool:
        if self.settings.best_is != "auto":
            return self.settings.best_is == "lowest"
        name = metric.split("/")[1]
        words = re.findall("[a-z]+", name.lower())
        return bool(_LOWEST_BEST_IN_0_1.search(name.lower()) or _LOWEST_BEST_WORDS.intersection(words))

    def _announce(self, metric: str) -> None:
        """The direction of a user's own metric is a guess, and so a warning."""
        direction, other = ("lowest", "highest") if self._is_lowest_best(metric) else ("highest", "lowest")
        message = f"The best model is the one with the {direction} {metric}."
        if self.settings.best_is == "auto" and metric.split("/")[1] not in _OWN_METRICS:
            warn(f"{message} If it should be the {other}, set best_is.")
        elif self.settings.progress:
            show(message)

    def _judge(self, metrics: dict[str, Any], step: int) -> None:
        progress = self.progress
        if step == 0 and not any(value for name, value in metrics.items() if name.endswith("/partial")):
            progress.metric = _chosen_metric(progress.metric, [k for k, v in metrics.items() if isinstance(v, float)])
            self._announce(progress.metric)
        metric = progress.metric = progress.metric or _usual_metric(list(metrics))
        # A partial result is of other rows than the rest, and so compares with none.
        if metric is not None and metrics.get(f"{metric.split('/')[0]}/partial"):
            warn_once(f"A partial result chooses no best model. For {metric} to count, raise time_budget.")
            return
        if metric is None or metric not in metrics:
            return
        badness = metrics[metric] * (1 if self._is_lowest_best(metric) else -1)
        progress.waited += 1
        if badness < (math.inf if progress.best_badness is None else progress.best_badness):
            progress.best_badness, progress.best_step, progress.waited = badness, step, 0


def _usual_metric(known: list[str]) -> str | None:
    ends = ("/positive_loss", "/acc", "/rougeL", "/exact_match", "/chrf", "/bleu")
    return next((name for end in ends for name in known if name.endswith(end)), None)


def _chosen_metric(given: str | None, known: list[str]) -> str:
    chosen = given or _usual_metric(known)
    if chosen is None or chosen not in known:
        hint = did_you_mean(given or "", known) or f" Set it to one of: {', '.join(known)}."
        raise SteelyardError(f"best_metric is {given!r}, which no evaluation gives.{hint}")
    return chosen

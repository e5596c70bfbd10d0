"""Computes the metrics that are logged for a step, and warns when they diverge."""

import math
from itertools import pairwise
from statistics import fmean
from typing import Any

import numpy as np

from steelyard.logging import warn
from steelyard.losses.selection import objective_class
from steelyard.report.verdict import TRAINING_METRICS, judge
from steelyard.settings.training import TrainSettings
from steelyard.training.data.step_provider import StepData
from steelyard.training.step import StepResult

_RECENT_STEPS = 10  # the loss on positive tokens is averaged over this many steps
_NOISE_STEPS = 100
# That average has run away if it exceeds its lowest value times the factor, plus the margin and the scaled noise.
_RUNAWAY_FACTOR = 1.5
_RUNAWAY_MARGIN = 0.5
_NOISE_FACTOR = 2
_FIRST_CHECK = 10  # the step of the first check for divergence
_CHECK_GROWTH = 1.1


def step_metrics(data: StepData, result: StepResult, lr: float, *, by_sign: bool, by_set: bool) -> dict[str, Any]:
    """Returns a step's line of `metrics.jsonl`, with the loss of each sign and of each training set if asked."""
    metrics: dict[str, Any] = {"loss": result.loss, "grad_norm": result.grad_norm, "lr": lr}
    source_tokens = sum(len(example.source.tokens) for example in data.examples if example.source)
    metrics["tokens"] = source_tokens + sum(len(example.tokens) for example in data.examples)
    metrics |= result.metrics
    if not by_sign and not by_set:
        return metrics

    signed = [example.weights for example in data.examples]
    weights = np.array([[w[w > 0].sum(), -w[w < 0].sum()] for w in signed])  # [examples, 2]
    if by_sign:
        for column, (name, sign) in enumerate([("positive", 1), ("negative", -1)]):
            metrics[f"{name}_tokens"] = sum(int(np.count_nonzero(sign * w > 0)) for w in signed)
            if total := weights[:, column].sum():
                metrics[f"{name}_loss"] = float(result.example_losses[:, column].sum() / total)
    if by_set:
        for name in dict.fromkeys(data.set_names):
            in_set = np.array(data.set_names) == name
            if total := weights[in_set].sum():  # keep_tokens may have left none
                metrics[f"{name}/train_loss"] = float(result.example_losses[in_set].sum() / total)
    return metrics


class DivergenceWarning:
    """Warns, once in a run, if the loss diverges or the negative weights do harm. The user can then stop early.

    A resumed run passes it the earlier lines of metrics, so that it warns exactly as an uninterrupted run would.
    """

    def __init__(self, settings: TrainSettings) -> None:
        used_settings = objective_class(settings).used_settings
        self._remedy = "Lower negative_strength or lr" if "negative_strength" in used_settings else "Lower lr"
        if "sft_weight" in used_settings:
            self._remedy += ", or raise sft_weight"
        self._lines: list[dict[str, Any]] = []
        self._next_check = _FIRST_CHECK
        self._seemed_to_diverge = False
        self._positive_losses: list[float] = []
        self._lowest = math.inf
        self._has_warned = False

    def update(self, line: dict[str, Any]) -> None:
        if self._has_warned or not line["step"]:
            return
        # Evaluation metrics are left out. A step is evaluated after this call, so only a resumed run would have them.
        self._lines.append({name: value for name, value in line.items() if name in TRAINING_METRICS})
        if message := self._runaway(line) or self._divergence(line["step"]):
            self._has_warned = True
            warn(message)

    def _divergence(self, step: int) -> str | None:
        """Frequent checks would mistake noise for a rise, so checks grow rarer, and two in a row must fail."""
        if step < self._next_check:
            return None
        self._next_check = max(math.ceil(step * _CHECK_GROWTH), step + _RECENT_STEPS // 2)
        divergence = judge(self._lines).divergence
        if divergence and self._seemed_to_diverge:
            return f"The loss is diverging: by step {step:,}, {divergence}. Stop the run, and lower lr."
        self._seemed_to_diverge = divergence is not None
        return None

    def _runaway(self, line: dict[str, Any]) -> str | None:
        """Detects that the loss on positive tokens has climbed far above its lowest value, by more than its noise."""
        if line.get("positive_loss") is None:
            return None
        losses = self._positive_losses
        losses.append(line["positive_loss"])
        if len(losses) < _RECENT_STEPS // 2:
            return None
        mean = fmean(losses[-_RECENT_STEPS:])
        self._lowest = min(self._lowest, mean)
        noise = fmean(abs(second - first) for first, second in pairwise(losses[-_NOISE_STEPS:]))
        if mean <= _RUNAWAY_FACTOR * self._lowest + _RUNAWAY_MARGIN + _NOISE_FACTOR * noise:
            return None
        return (
            f"The loss on positive tokens is running away: {mean:.2f} around step {line['step']:,}, after "
            f"{self._lowest:.2f}. {self._remedy}."
        )

"""Computes the metrics that are logged for a step, and warns when they diverge."""

from statistics import fmean
from typing import Any

import numpy as np

from steelyard.logging import warn
from steelyard.losses.selection import objective_class
from steelyard.settings.training import TrainSettings
from steelyard.training.data.step_source import StepData
from steelyard.training.step import StepResult

_WINDOW = 10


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
            metrics[f"{name}/train_loss"] = float(result.example_losses[in_set].sum() / weights[in_set].sum())
    return metrics


class DivergenceWarning:
    """Warns once when the loss on positive tokens has climbed far above its lowest."""

    def __init__(self, settings: TrainSettings) -> None:
        used_settings = objective_class(settings).used_settings
        self._remedy = "Lower negative_strength or lr" if "negative_strength" in used_settings else "Lower lr"
        if "sft_weight" in used_settings:
            self._remedy += ", or raise sft_weight"
        self._recent: list[float] = []
        self._lowest, self._has_warned = float("inf"), False

    def update(self, line: dict[str, Any]) -> None:
        if self._has_warned or line.get("positive_loss") is None:
            return
        self._recent = [*self._recent[1 - _WINDOW :], line["positive_loss"]]
        mean = fmean(self._recent)
        if len(self._recent) >= _WINDOW // 2:
            self._lowest = min(self._lowest, mean)
        if mean > 1.5 * self._lowest + 0.5:
            self._has_warned = True
            warn(
                f"The loss on positive tokens is running away: {mean:.2f} around step {line['step']:,}, after "
                f"{self._lowest:.2f}. {self._remedy}."
            )

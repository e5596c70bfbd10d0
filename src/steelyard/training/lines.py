"""A step's line of `metrics.jsonl`, and what a series of them gives away."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from steelyard.example import Example
from steelyard.logging import warn
from steelyard.training.step import StepResult

_WINDOW = 10


def step_line(
    members: Sequence[tuple[str, Example]], result: StepResult, lr: float, *, by_sign: bool, by_set: bool
) -> dict[str, Any]:
    """`members` are the step's examples, each with the name of its set."""
    line: dict[str, Any] = {"loss": result.loss, "grad_norm": result.grad_norm, "lr": lr}
    line["tokens"] = sum(len(example.tokens) + len(example.source or ()) for _, example in members)
    if not by_sign and not by_set:
        return line
    signed = [np.array(example.weights) for _, example in members]
    weights = np.array([[own[own > 0].sum(), -own[own < 0].sum()] for own in signed])
    for column, (name, sign) in enumerate((("positive", 1), ("negative", -1)) if by_sign else ()):
        line[f"{name}_tokens"] = sum(int(np.count_nonzero(sign * own > 0)) for own in signed)
        if weight := weights[:, column].sum():
            line[f"{name}_loss"] = float(result.example_losses[:, column].sum() / weight)
    names = np.array([name for name, _ in members])
    for name in dict.fromkeys(names.tolist()) if by_set else ():
        line[f"{name}/train_loss"] = float(result.example_losses[names == name].sum() / weights[names == name].sum())
    return line


class RunawayAlarm:
    """Says once when the loss on positive tokens has climbed far above its lowest."""

    def __init__(self) -> None:
        self._recent: list[float] = []
        self._lowest, self._given = float("inf"), False

    def see(self, line: dict[str, Any]) -> None:
        if self._given or line.get("positive_loss") is None:
            return
        self._recent = [*self._recent[1 - _WINDOW :], line["positive_loss"]]
        mean = fmean(self._recent)
        if len(self._recent) >= _WINDOW // 2:
            self._lowest = min(self._lowest, mean)
        if mean > 1.5 * self._lowest + 0.5:
            self._given = True
            warn(
                f"The loss on positive tokens is running away: {mean:.2f} around step {line['step']:,}, after "
                f"{self._lowest:.2f}. Lower negative_strength or lr."
            )

"""Judges a run by its lines of metrics: what changed, whether its loss diverged, and whether it was too short.

The terminal and the report say the same, since both call `judge`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import median
from typing import Any, NamedTuple

from steelyard.errors import counted
from steelyard.report.metrics import is_number, main_metrics

FEW_STEPS = 10  # a run of fewer seldom learns
_WINDOW = 10
_BATCH_NOISE = 4  # how far the loss of one small batch may lie above another's
_CLEAR_FALL = 0.1  # as a share of a loss
_CLEAR_RISE = 0.1  # of a score from 0 to 1
_SCORES = ("pass@1", "acc", "preference_acc", "reward_acc", "rougeL", "bleu", "chrf", "exact_match", "tool_call_acc")
# Only objectives that compare answers log these, here or in TRL. They may raise the positive loss as they learn.
_OF_COMPARISONS = ("chosen_reward", "rewards_chosen", "acc")
TRAINING_METRICS = ("step", "loss", "positive_loss", *_OF_COMPARISONS)  # all that `judge` reads of a training step

Line = Mapping[str, Any]


class Change(NamedTuple):
    """A metric early and late in a run. A value that is not finite is infinity."""

    metric: str
    before: float
    after: float
    peak: float

    def __str__(self) -> str:
        if math.isinf(self.after):
            return f"{self.metric} is no longer finite"
        text = f"{self.metric} went from {self.before:,.2f} to {self.after:,.2f}"
        if _is_far_above(self.peak, max(self.before, self.after)):
            text += f", after a peak of {self.peak:,.2f}"
        return text


@dataclass(frozen=True)
class Verdict:
    """What `judge` finds.

    Attributes:
        training: The training loss over the first steps and over the last, if there are two steps.
        changes: The main metrics of each set that was evaluated twice, at its first evaluation and at its last.
        divergence: The loss that shows that training diverged, if it did.
        worsened: The losses of sets that ended far above their start although training went well.
        too_few_steps: The run was very short, and nothing shows that it learnt.
    """

    steps: int
    training: Change | None
    changes: list[Change]
    divergence: Change | None
    worsened: list[Change]
    too_few_steps: bool

    def problems(self) -> list[str]:
        """Says what went wrong, with a remedy for each."""
        if self.divergence:
            return [f"The loss diverged: {self.divergence}. Train again with a lower lr."]
        problems = [
            f"{change} while the training loss fell, so the model has overfitted or forgotten. "
            "Lower epochs or lr, or set keep_best."
            for change in self.worsened
        ]
        if self.too_few_steps:
            problems.append(
                f"The run had only {counted(self.steps, 'step')}, too few to learn much. "
                "Raise epochs or max_steps, or lower batch_size."
            )
        return problems


def judge(lines: Sequence[Line]) -> Verdict:
    """Judges the lines of `metrics.jsonl`, of a run that may be unfinished."""
    steps = lines[-1]["step"] if lines else 0
    compares = any(name in line for line in lines[-_WINDOW:] for name in _OF_COMPARISONS)
    # With negative weights, `loss` swings with the share of negative tokens in a step.
    watched = "loss"
    if not compares and any("positive_loss" in line for line in lines):
        watched = "positive_loss"
    values = _series(lines, watched)
    trend = _trend(watched, values)
    has_fallen = trend is not None and _has_fallen(trend)

    changes = list(_evaluated(lines))
    set_losses = [change for change in changes if change.metric.endswith(("/loss", "/positive_loss"))]
    # A set's `loss` includes its negative tokens, which its `positive_loss` leaves out.
    names = {change.metric for change in changes}
    set_losses = [each for each in set_losses if each.metric.removesuffix("loss") + "negative_loss" not in names]

    divergence = _rise(watched, values)
    # A set is scored on the same rows each time, so it tells a real rise from a few hard batches.
    if divergence and math.isfinite(divergence.after) and _vouch_for_the_end(set_losses, lines):
        divergence = None
    if not divergence and not has_fallen:
        # A model that was thrown far off, and has only partly come back, has lost what it knew.
        risen = (each for each in set_losses if each.after > each.before and _is_far_above(each.peak, each.before))
        divergence = next(risen, None)
        if compares and not divergence and not set_losses:
            divergence = _rise("positive_loss", _series(lines, "positive_loss"))
    if not divergence:
        divergence = next((change for change in set_losses if math.isinf(change.after)), None)

    has_learnt = any(map(_has_fallen, set_losses)) or any(map(_has_scored_higher, changes))
    if not changes:
        has_learnt = has_fallen
    # An objective of the user's that goes below 0 may well be meant to raise the cross-entropy.
    may_raise_losses = compares or min(_series(lines, "loss"), default=0) < 0
    worsened = [change for change in set_losses if _is_far_above(change.after, change.before)]
    return Verdict(
        steps=steps,
        training=_trend("loss", _series(lines, "loss")),
        changes=changes,
        divergence=divergence,
        worsened=[] if divergence or may_raise_losses else worsened,
        too_few_steps=0 < steps < FEW_STEPS and not has_learnt and not divergence,
    )


def _value(value: Any) -> float:
    """JSON files hold a value that is not finite as null."""
    return float(value) if is_number(value) else math.inf


def _series(lines: Sequence[Line], metric: str) -> list[float]:
    return [_value(line[metric]) for line in lines if metric in line]


def _evaluated(lines: Sequence[Line]) -> Iterator[Change]:
    for metric in main_metrics(lines):
        # A partial result is of other rows than the rest.
        partial = f"{metric.partition('/')[0]}/partial"
        values = _series([line for line in lines if metric in line and not line.get(partial)], metric)
        if len(values) > 1 and math.isfinite(values[0]):
            yield Change(metric, values[0], values[-1], max(values))


def _trend(metric: str, values: Sequence[float]) -> Change | None:
    """Takes medians against the noise. That of the start is short, since the loss moves fastest there."""
    if len(values) < 2:
        return None
    first = values[: min(math.ceil(len(values) / 50), _WINDOW)]
    last = values[-min(math.ceil(len(values) / 10), _WINDOW) :]
    return Change(metric, median(first), median(last), max(values))


def _rise(metric: str, values: Sequence[float]) -> Change | None:
    """Finds a rise of the training loss that the noise of its batches does not explain."""
    if values and math.isinf(values[-1]):
        return Change(metric, values[0], math.inf, math.inf)
    if len(values) < 2 or min(values) < 0:  # a loss that can be negative has no scale to judge it by
        return None
    half = len(values) // 2
    size = min(half, _WINDOW)
    # Each is a level to start from, and the steps that must all be far above it.
    comparisons = [
        (values[0], values[-half:]),  # at once: only the first step's loss is that of the untrained model
        (median(values[:size]), values[-size:]),  # slowly
        (max(values[:-2] or values[:1]), values[-1:]),  # in the last steps
    ]
    for start, last in comparisons:
        if _is_far_above(min(last), start, noise=_BATCH_NOISE / math.sqrt(len(last))):
            return Change(metric, start, last[-1], max(values))
    # Or it has been very high for a good part of the run, and has not come back to its start.
    was_thrown_off = _longest_stretch(values, _BATCH_NOISE) >= max(len(values) / 5, 3)
    if _longest_stretch(values, 2 * _BATCH_NOISE) >= len(values) / 5:
        was_thrown_off = True
    if was_thrown_off and median(values[-size:]) > values[0]:
        return Change(metric, values[0], values[-1], max(values))
    return None


def _longest_stretch(values: Sequence[float], noise: float) -> int:
    """Counts the most steps in a row whose loss is far above that of the first."""
    stretches = groupby(values, key=lambda value: _is_far_above(value, values[0], noise))
    return max((len(list(stretch)) for is_high, stretch in stretches if is_high), default=0)


def _is_far_above(value: float, start: float, noise: float = 0.0) -> bool:
    return value > 1.5 * start + 0.5 + noise


def _vouch_for_the_end(set_losses: Sequence[Change], lines: Sequence[Line]) -> bool:
    """Tells whether some sets were evaluated after the last step, and each has either held its loss or lowered it."""
    latest = [change for change in set_losses if change.metric in lines[-1]]
    return bool(latest) and all(
        change.peak <= change.before * (1 + _CLEAR_FALL) or _has_fallen(change) for change in latest
    )


def _has_fallen(change: Change) -> bool:
    return change.after < change.before - _CLEAR_FALL * abs(change.before)


def _has_scored_higher(change: Change) -> bool:
    return change.metric.partition("/")[2] in _SCORES and change.before + _CLEAR_RISE <= change.after <= 1

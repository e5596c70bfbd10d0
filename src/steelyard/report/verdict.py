"""Judges a run from its metrics: what changed, whether its loss diverged, and whether it was too short.

The terminal and the report always agree, since both call `judge`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import median
from typing import Any, NamedTuple

from steelyard.errors import counted
from steelyard.report.metrics import is_number, main_metrics

FEW_STEPS = 10  # a run with fewer steps seldom learns anything
_RECENT_STEPS = 10
_BATCH_NOISE = 4  # how far the loss of one small batch may lie above another's
_CLEAR_FALL = 0.1  # a loss has clearly fallen if it has lost this fraction
_CLEAR_RISE = 0.1  # a score between 0 and 1 has clearly risen if it has gained this much
_FAR_FALL = 0.25  # such a score has fallen by more than noise if it has lost this much
_SCORES = ("pass@1", "acc", "preference_acc", "reward_acc", "rougeL", "bleu", "chrf", "exact_match", "tool_call_acc")
# Only objectives that compare answers log these, here or in TRL. They may raise the positive loss as they learn.
_COMPARISON_METRICS = ("chosen_reward", "rewards_chosen", "acc")
TRAINING_METRICS = ("step", "loss", "positive_loss", *_COMPARISON_METRICS)  # all that `judge` reads of a training step

Line = Mapping[str, Any]


class Change(NamedTuple):
    """A metric early and late in a run. A value that is not finite is stored as infinity."""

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
        training: The training loss over the first steps and over the last steps. None if there is only one step.
        changes: The main metrics of each set that was evaluated twice, at its first evaluation and at its last.
        divergence: The loss that shows that training diverged, if it did.
        worsened: The losses and scores of sets that ended far worse than they began, although training went well.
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
    """Judges a run by the lines of its `metrics.jsonl`. The run may be unfinished."""
    steps = lines[-1]["step"] if lines else 0
    compares_answers = any(name in line for line in lines[-_RECENT_STEPS:] for name in _COMPARISON_METRICS)
    # With negative weights, `loss` swings with the share of negative tokens in a step.
    watched = "loss"
    if not compares_answers and any("positive_loss" in line for line in lines):
        watched = "positive_loss"
    trend = _trend(watched, _series(lines, watched))
    has_fallen = trend is not None and _has_fallen(trend)

    changes = list(_evaluated(lines))
    set_losses = _set_losses(changes)
    divergence = _divergence(lines, watched, set_losses, has_fallen=has_fallen, compares_answers=compares_answers)

    has_learnt = has_fallen
    if changes:
        has_learnt = any(map(_has_fallen, set_losses)) or any(map(_has_scored_higher, changes))
    # A user's objective that goes below 0 may be meant to raise the cross-entropy.
    may_raise_losses = compares_answers or min(_series(lines, "loss"), default=0) < 0
    worsened = []
    if not divergence and not may_raise_losses:
        worsened = [change for change in set_losses if _is_far_above(change.after, change.before)]
    if has_fallen and not divergence:
        worsened += filter(_has_scored_far_lower, changes)
    return Verdict(
        steps=steps,
        training=_trend("loss", _series(lines, "loss")),
        changes=changes,
        divergence=divergence,
        worsened=worsened,
        too_few_steps=0 < steps < FEW_STEPS and not has_learnt and not divergence,
    )


def _set_losses(changes: Sequence[Change]) -> list[Change]:
    """Picks each set's loss on positive tokens. That is `positive_loss` if the set also has negative tokens."""
    names = {change.metric for change in changes}
    losses = [change for change in changes if change.metric.endswith(("/loss", "/positive_loss"))]
    return [change for change in losses if change.metric.removesuffix("loss") + "negative_loss" not in names]


def _divergence(
    lines: Sequence[Line], watched: str, set_losses: Sequence[Change], *, has_fallen: bool, compares_answers: bool
) -> Change | None:
    """Finds a loss that shows divergence. `watched` is the training loss to judge, and `has_fallen` its trend."""
    rise = _rise(watched, _series(lines, watched))
    # A set is scored on the same rows each time, so it can tell a real rise from a few hard batches.
    if rise and not (math.isfinite(rise.after) and _sets_ended_well(set_losses, lines)):
        return rise
    if not has_fallen:
        # If a set's loss spiked and came back only part of the way, the model has lost what it knew.
        for change in set_losses:
            if change.after > change.before and _is_far_above(change.peak, change.before):
                return change
        if compares_answers and not set_losses:
            return _rise("positive_loss", _series(lines, "positive_loss"))
    return next((change for change in set_losses if math.isinf(change.after)), None)


def _value(value: Any) -> float:
    """JSON files hold a value that is not finite as null."""
    return float(value) if is_number(value) else math.inf


def _series(lines: Sequence[Line], metric: str) -> list[float]:
    return [_value(line[metric]) for line in lines if metric in line]


def _evaluated(lines: Sequence[Line]) -> Iterator[Change]:
    for metric in main_metrics(lines):
        # A partial result covers different rows, so it cannot be compared with the others.
        partial = f"{metric.partition('/')[0]}/partial"
        values = _series([line for line in lines if metric in line and not line.get(partial)], metric)
        if len(values) > 1 and math.isfinite(values[0]):
            yield Change(metric, values[0], values[-1], max(values))


def _trend(metric: str, values: Sequence[float]) -> Change | None:
    """Compares medians of the first and last steps. It takes fewer first steps, since the loss moves fastest there."""
    if len(values) < 2:
        return None
    first = values[: min(math.ceil(len(values) / 50), _RECENT_STEPS)]
    last = values[-min(math.ceil(len(values) / 10), _RECENT_STEPS) :]
    return Change(metric, median(first), median(last), max(values))


def _rise(metric: str, values: Sequence[float]) -> Change | None:
    """Finds a rise of the training loss that the noise of its batches does not explain."""
    if values and math.isinf(values[-1]):
        return Change(metric, values[0], math.inf, math.inf)
    if len(values) < 2 or min(values) < 0:  # a loss that can be negative has no scale to judge it by
        return None
    half = len(values) // 2
    size = min(half, _RECENT_STEPS)
    # Each pair is a starting level, and the losses that must all be far above it.
    comparisons = [
        (values[0], values[-half:]),  # an immediate rise: only the first step has the untrained model's loss
        (median(values[:size]), values[-size:]),  # a slow rise
        (max(values[:-2] or values[:1]), values[-1:]),  # a rise in the last steps
    ]
    for start, last in comparisons:
        if _is_far_above(min(last), start, noise=_BATCH_NOISE / math.sqrt(len(last))):
            return Change(metric, start, last[-1], max(values))
    # Otherwise, look for a loss that stayed very high for a fifth of the run and has not come back to its start.
    stayed_high = _longest_stretch(values, _BATCH_NOISE) >= max(len(values) / 5, 3)
    stayed_very_high = _longest_stretch(values, 2 * _BATCH_NOISE) >= len(values) / 5
    if (stayed_high or stayed_very_high) and median(values[-size:]) > values[0]:
        return Change(metric, values[0], values[-1], max(values))
    return None


def _longest_stretch(values: Sequence[float], noise: float) -> int:
    """Returns the largest number of consecutive steps whose loss is far above the first step's."""
    stretches = groupby(values, key=lambda value: _is_far_above(value, values[0], noise))
    return max((len(list(stretch)) for is_high, stretch in stretches if is_high), default=0)


def _is_far_above(value: float, start: float, noise: float = 0.0) -> bool:
    return value > 1.5 * start + 0.5 + noise


def _sets_ended_well(set_losses: Sequence[Change], lines: Sequence[Line]) -> bool:
    """Tells whether some sets were evaluated after the last step, and each has either held its loss or lowered it."""
    latest = [change for change in set_losses if change.metric in lines[-1]]
    return bool(latest) and all(
        change.peak <= change.before * (1 + _CLEAR_FALL) or _has_fallen(change) for change in latest
    )


def _has_fallen(change: Change) -> bool:
    return change.after < change.before - _CLEAR_FALL * abs(change.before)


def _has_scored_higher(change: Change) -> bool:
    return change.metric.partition("/")[2] in _SCORES and change.before + _CLEAR_RISE <= change.after <= 1


def _has_scored_far_lower(change: Change) -> bool:
    return change.metric.partition("/")[2] in _SCORES and change.after + _FAR_FALL < change.before <= 1

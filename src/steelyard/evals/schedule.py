"""Decides when a set is evaluated during training. The training loop and the Trainers share this."""

from steelyard.errors import counted
from steelyard.evals.sets import EvalSet


def is_due(eval_set: EvalSet, step: int, *, ends_epoch: bool, is_last: bool) -> bool:
    """Whether a set is evaluated after `step`: at step 0, at the end, and between them by its `eval_every`."""
    every = eval_set.settings.eval_every
    if step == 0 or is_last:
        return True
    if isinstance(every, int):
        return step % every == 0
    return every == "epoch" and ends_epoch


def describe_schedule(eval_set: EvalSet, also: str | None = None) -> str:
    """Puts `is_due` into words. `also` names further times."""
    every = eval_set.settings.eval_every
    times = ["at step 0"]
    if isinstance(every, int):
        times.append(f"every {counted(every, 'step')}")
    elif every == "epoch":
        times.append("after each epoch")
    if also:
        times.append(also)
    return f"{', '.join(times)} and at the end"

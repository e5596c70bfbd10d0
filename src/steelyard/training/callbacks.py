"""Calls a user's functions after each step and each evaluation."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch

from steelyard.distributed.process_group import Ranks
from steelyard.evals.runner import evaluation_mode


@dataclass(frozen=True)
class Event:
    """The argument of a callback of `train`. A callback that returns True stops the run.

    Attributes:
        kind: `"step"` after an optimizer step, and `"evaluation"` after an evaluation.
        step: The number of steps so far, which is 0 for the first evaluation.
        metrics: A step's line of `metrics.jsonl`, or an evaluation's `NAME/METRIC`s.
        model: The model. While the callback runs, it is in eval mode and computes no gradients.
        tokenizer: The run's tokenizer.
        is_main: Whether this is rank 0. Every rank calls every callback.
    """

    kind: Literal["step", "evaluation"]
    step: int
    metrics: dict[str, Any]
    model: Any = field(repr=False)
    tokenizer: Any = field(repr=False)
    is_main: bool


class Callbacks:
    """Calls the callbacks, and remembers whether one has returned True on any rank."""

    def __init__(self, functions: list[Any], model: Any, tokenizer: Any, ranks: Ranks) -> None:
        self.functions = functions
        self.model = model
        self.tokenizer = tokenizer
        self.ranks = ranks
        self.should_stop = False

    def __call__(self, kind: Literal["step", "evaluation"], step: int, metrics: Mapping[str, Any]) -> None:
        if not self.functions or not metrics:
            return
        event = Event(kind, step, dict(metrics), self.model, self.tokenizer, self.ranks.is_main)
        with evaluation_mode(self.model):
            results = [function(event) for function in self.functions]
        self.ranks.barrier()
        self.should_stop |= self.ranks.any(any(map(_is_true, results)))


def _is_true(result: Any) -> bool:
    """Accepts only a boolean, so that a callback such as `lambda event: file.write(...)` does not stop the run."""
    is_boolean = isinstance(result, bool | np.bool_) or getattr(result, "dtype", None) == torch.bool
    return is_boolean and bool(result)

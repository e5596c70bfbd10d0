"""The learning rate, as a pure function of the step."""

import math

from steelyard.settings.training import LoopSettings


def learning_rate(step: int, total_steps: int, settings: LoopSettings) -> float:
    """Returns the rate of a step, counted from 1. Neither the first step nor the last is wasted on a rate of 0."""
    assert settings.lr is not None
    warmup = math.ceil(settings.warmup * total_steps if settings.warmup < 1 else settings.warmup)
    if step <= warmup:
        return settings.lr * step / warmup
    done = (step - warmup - 1) / (total_steps - warmup)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.lr * factors[settings.schedule]

"""Which examples make each step: a pure function of the data's size, the seed and the step."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from steelyard.batching.reads import Ints


@dataclass(frozen=True)
class Plan:
    """An epoch visits each of `size` examples once; its last step may be short."""

    size: int
    batch_size: int
    seed: int
    shuffle: bool

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.size / self.batch_size)

    def indices(self, step: int) -> list[int]:
        """The examples of a step. Steps count from 1."""
        epoch, within = divmod(step - 1, self.steps_per_epoch)
        return _order(self, epoch)[within * self.batch_size : (within + 1) * self.batch_size].tolist()


@lru_cache(maxsize=1)
def _order(plan: Plan, epoch: int) -> Ints:
    if not plan.shuffle:
        return np.arange(plan.size)
    # numpy promises that RandomState's stream never changes, which it does not promise of Generator.
    return np.random.RandomState([plan.seed, epoch]).permutation(plan.size)

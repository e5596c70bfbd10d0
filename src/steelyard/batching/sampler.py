"""Which examples make each step: a pure function of the sets' sizes, the seed and the step."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from steelyard.example import Ints


@dataclass(frozen=True)
class Sampler:
    """An epoch has as many examples as all sets together; its last step may be short.

    Without `shares` it visits each example once. With them it draws from each set in proportion, and a set is
    used up before any of its examples comes again.
    """

    sizes: tuple[int, ...]
    batch_size: int
    seed: int
    shuffle: bool
    shares: tuple[float, ...] | None = None

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(sum(self.sizes) / self.batch_size)

    @property
    def counts(self) -> list[int]:
        """How many examples each set gives to an epoch."""
        borders = np.cumsum([0, *(self.shares or self.sizes)])
        return np.diff(np.round(borders / borders[-1] * sum(self.sizes)).astype(np.int64)).tolist()

    def members(self, step: int) -> list[tuple[int, int]]:
        """Returns the set and the index of each example of a step. Steps count from 1."""
        epoch, within = divmod(step - 1, self.steps_per_epoch)
        chosen = _epoch(self, epoch)[within * self.batch_size : (within + 1) * self.batch_size]
        return [(set_index, index) for set_index, index in chosen.tolist()]

    def _order(self, size: int, *stream: int) -> Ints:
        # numpy promises that RandomState's stream never changes, which it does not promise of Generator.
        return np.random.RandomState([self.seed, *stream]).permutation(size) if self.shuffle else np.arange(size)


@lru_cache(maxsize=1)
def _epoch(sampler: Sampler, epoch: int) -> Ints:
    """Returns `[examples, 2]`: the set and the index of each example of an epoch, in order."""
    members, fractions = [], []
    for set_index, (size, count) in enumerate(zip(sampler.sizes, sampler.counts, strict=True)):
        first_pass, skipped = divmod(epoch * count, size)
        passes = range(first_pass, first_pass + (skipped + count) // size + 1)
        indices = np.concatenate([sampler._order(size, set_index, number) for number in passes])
        members.append(np.stack([np.full(count, set_index), indices[skipped : skipped + count]], axis=1))
        fractions.append((np.arange(count) + 0.5) / max(count, 1))  # spreads each set evenly over the epoch
    return np.concatenate(members)[np.argsort(np.concatenate(fractions), kind="stable")]

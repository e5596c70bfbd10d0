"""Chooses the examples of each step. The choice depends only on the sizes of the sets, the seed and the step."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from steelyard.example import Ints


@dataclass(frozen=True)
class Sampler:
    """Samples from several sets. An epoch has as many examples as all sets together, and its last step may be short.

    Without `shares`, an epoch visits each example once. With `shares`, it draws from the sets in those proportions,
    and it uses a set up before it repeats any example of that set.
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
        epoch, step_in_epoch = divmod(step - 1, self.steps_per_epoch)
        start = step_in_epoch * self.batch_size
        chosen = _epoch(self, epoch)[start : start + self.batch_size]
        return [(set_index, index) for set_index, index in chosen.tolist()]

    def _order(self, size: int, *stream: int) -> Ints:
        if not self.shuffle:
            return np.arange(size)
        # numpy promises that RandomState's stream never changes, which it does not promise of Generator.
        return np.random.RandomState([self.seed, *stream]).permutation(size)


@lru_cache(maxsize=1)
def _epoch(sampler: Sampler, epoch: int) -> Ints:
    """Returns `[examples, 2]`: the set and the index of each example of an epoch, in order."""
    members = []
    fractions = []
    for set_index, (size, count) in enumerate(zip(sampler.sizes, sampler.counts, strict=True)):
        # Earlier epochs have made some whole passes over this set, and used `skipped` examples of the next pass.
        first_pass, skipped = divmod(epoch * count, size)
        passes = range(first_pass, first_pass + (skipped + count) // size + 1)
        indices = np.concatenate([sampler._order(size, set_index, number) for number in passes])
        members.append(np.stack([np.full(count, set_index), indices[skipped : skipped + count]], axis=1))
        fractions.append((np.arange(count) + 0.5) / max(count, 1))  # spreads each set evenly over the epoch
    return np.concatenate(members)[np.argsort(np.concatenate(fractions), kind="stable")]

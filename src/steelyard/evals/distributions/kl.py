"""Estimates the KL divergence from a model that is no longer in memory, from a sample of its distributions."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.data.store.table import Examples, arrays_of, token_offsets, with_column
from steelyard.evals.runner import Runner, TokenScores
from steelyard.example import Floats
from steelyard.model.head import readouts

_ENTRIES_OF_A_SET = 2**22  # 32 MB
_FEWEST_ENTRIES = 16
_MOST_ENTRIES = 1024

Sample = Mapping[str, NDArray[Any]]  # what `readouts.sampled_tokens` gives for all weighted tokens


def entries_for(examples: Examples) -> int:
    """Chooses how many tokens to keep at each position: the fewer positions there are, the more."""
    return int(np.clip(_ENTRIES_OF_A_SET // max(token_offsets(examples)[-1], 1), _FEWEST_ENTRIES, _MOST_ENTRIES))


class Divergences:
    """The KL divergences of one loss set.

    Attributes:
        samples: A sample of each other model's distributions, by the name of its metric.
    """

    def __init__(self, examples: Examples) -> None:
        self.examples = examples
        self.samples: dict[str, Sample] = {}
        self._offsets = token_offsets(examples)

    def draw(self, runner: Runner, vocabulary: int) -> Sample:
        """Samples the distributions of the runner's model, among the first `vocabulary` tokens."""
        return runner.read(self.numbered, readouts.sampled_tokens(entries_for(self.examples), vocabulary))

    @cached_property
    def numbered(self) -> Examples:
        """The examples, with a column that numbers the set's weighted tokens. The readouts need that column."""
        numbers = []
        for index, start in enumerate(self._offsets[:-1].tolist()):
            numbers.append(start + np.cumsum(arrays_of(self.examples, index).weights != 0) - 1)
        return with_column(self.examples, readouts.NUMBER, numbers)

    def readout(self) -> readouts.Readout:
        """Reads the evaluated model's log-probabilities of the tokens of all samples, side by side."""
        return readouts.logprobs_of(np.concatenate([sample["tokens"] for sample in self.samples.values()], axis=1))

    def of_example(self, index: int, scores: TokenScores) -> dict[str, Floats]:
        """Returns each divergence at each weighted token of an example."""
        positions = slice(self._offsets[index], self._offsets[index + 1])
        results = {}
        start = 0
        for metric, sample in self.samples.items():
            other = sample["logprobs"][positions].astype(float)  # [positions, sampled tokens]
            own = scores.extras["logprobs"][:, start : start + other.shape[1]]
            # These weights make the sum an unbiased estimate: see `readouts.sampled_tokens`.
            weights = np.exp(np.maximum(other, sample["threshold"][positions, None]))
            with np.errstate(invalid="ignore"):
                results[metric] = np.where(np.isfinite(other), weights * (other - own), 0).sum(axis=1)
            start += other.shape[1]
        return results

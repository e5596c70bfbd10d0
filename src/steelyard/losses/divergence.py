"""The KL divergence from another model, of which only the top-k log-probabilities (its entries) are known.

All tokens outside the entries count as one token, which has the remaining probability. So the loss is 0 exactly
where the model agrees with the entries. Renormalising the entries instead would make the model too sure of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from steelyard.batching.targets import ShiftedExample, Targets
from steelyard.example import Entries, ExampleArrays
from steelyard.model.head.running import SoftLoss

REFERENCE_ENTRIES = "reference"
DEFAULT_ENTRIES = 16
# A smaller remaining probability is only rounding error, from entries that cover the whole vocabulary.
_SMALLEST_REST = 1e-5


@dataclass(frozen=True)
class Divergence:
    """A term of the loss: `KL(other || model)` at each position that has entries, times its absolute weight.

    Attributes:
        name: The key of the other model's entries in `ExampleArrays.entries`.
        cross_entropy_weight: Adds this many times the cross-entropy of the example's own token.
    """

    name: str
    examples: Sequence[ExampleArrays]
    denominator: float
    cross_entropy_weight: float = 0.0

    def on(self, targets: Targets, shifted: Sequence[ShiftedExample]) -> tuple[SoftLoss, float]:
        """Returns the cross-entropy for the LM head to compute, and a constant that turns it into the divergence.

        The constant is minus the entropy of the other model.
        """
        spans = dict(targets.by_example())
        width = max(self.examples[index].entries[self.name].tokens.shape[1] for index in spans)
        tokens = np.full((len(targets.target), width), -1)  # [targets, entries]
        tokens[:, 0] = targets.target
        probabilities = np.zeros((len(tokens), width + 1))  # the last column is for all other tokens together
        factors = np.zeros(len(tokens))
        for index, span in spans.items():
            example = self.examples[index]
            entries = example.entries[self.name]
            token_indices = shifted[index].position
            if example.source is None:  # a causal model predicts the token after each position
                token_indices = token_indices + 1
            at, of_targets, of_entries = np.intersect1d(token_indices, entries.at, return_indices=True)
            chosen = span.start + of_targets
            own_width = entries.tokens.shape[1]
            tokens[chosen, :own_width] = entries.tokens[of_entries]
            probabilities[chosen, :own_width] = np.exp(entries.logprobs[of_entries], dtype=float)
            factors[chosen] = np.abs(example.weights[at]) / self.denominator

        probabilities[:, :-1] *= tokens >= 0  # padding has no probability
        rest = 1 - probabilities.sum(axis=1)
        probabilities[:, -1] = np.where(rest < _SMALLEST_REST, 0, rest)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        constant = factors @ (probabilities * np.log(probabilities.clip(min=1e-300))).sum(axis=1)
        probabilities[:, 0] += self.cross_entropy_weight
        return SoftLoss(tokens, probabilities, factors), float(constant)


def stand_in_entries(example: ExampleArrays, count: int) -> Entries:
    """Makes entries of the right size, for a model that has no weights."""
    at = np.flatnonzero(example.weights)
    unused = np.full((len(at), count), -1)
    return Entries.of_top(at, example.tokens[at], np.zeros(len(at)), unused, np.zeros(unused.shape))

"""The KL divergence from another model, of which only some entries are known at each position.

All tokens outside the entries count as one, with the probability that the entries leave. So the loss is 0 exactly
where the model agrees with them. Renormalising the entries instead would make the model too sure of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from steelyard.batching.targets import ShiftedExample, Targets
from steelyard.example import Entries, ExampleArrays
from steelyard.model.head.running import SoftLoss

REFERENCE_ENTRIES = "reference"
DEFAULT_ENTRIES = 16
# Less than this is the rounding of entries that cover the whole vocabulary.
_SMALLEST_REST = 1e-5


@dataclass(frozen=True)
class Divergence:
    """A term of the loss: `KL(other || model)` at each position that has entries, times its absolute weight.

    Attributes:
        name: That of the entries.
        cross_entropy_weight: Adds this many times the cross-entropy of the example's own token.
    """

    name: str
    examples: Sequence[ExampleArrays]
    denominator: float
    cross_entropy_weight: float = 0.0

    def on(self, targets: Targets, rows: Sequence[ShiftedExample]) -> tuple[SoftLoss, float]:
        """Returns what to ask of the LM head, and the constant to add to its result: minus the other's entropy."""
        spans = dict(targets.by_example())
        width = max(self.examples[index].entries[self.name].tokens.shape[1] for index in spans)
        tokens = np.full((len(targets.target), width), -1)
        tokens[:, 0] = targets.target
        probabilities = np.zeros((len(tokens), width + 1))
        factors = np.zeros(len(tokens))
        for index, span in spans.items():
            example = self.examples[index]
            entries = example.entries[self.name]
            token_indices = rows[index].position + (example.source is None)
            at, of_targets, of_entries = np.intersect1d(token_indices, entries.at, return_indices=True)
            chosen = span.start + of_targets
            own_width = entries.tokens.shape[1]
            tokens[chosen, :own_width] = entries.tokens[of_entries]
            probabilities[chosen, :own_width] = np.exp(entries.logprobs[of_entries], dtype=float)
            factors[chosen] = np.abs(example.weights[at]) / self.denominator

        probabilities[:, :-1] *= tokens >= 0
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

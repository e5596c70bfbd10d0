"""`negatives: auto`: unlikelihood on each token of a marked span, and on a wholly bad answer as a whole.

Most tokens of a bad answer are ordinary language, which the model predicts well. A penalty on each token by itself
hits those hardest, and harms good text too. A penalty on the whole answer mostly lowers its least expected tokens.
"""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from steelyard.batching.targets import Targets
from steelyard.example import Floats
from steelyard.losses.base import Denominators, Objective
from steelyard.losses.objectives.rows import add_example_unlikelihood
from steelyard.losses.terms import token_loss


class SpansAndRows(Objective):
    def loss(self, targets: Targets, log_odds: Tensor, denominators: Denominators) -> Tensor:
        weights = self.normalised_weights(targets, denominators)
        in_bad_answer = self._in_bad_answer(targets, weights)
        loss = token_loss(log_odds, np.where(in_bad_answer, 0.0, weights), self.positive_loss)
        return add_example_unlikelihood(loss, targets, log_odds, np.where(in_bad_answer, weights, 0.0))

    def fused_weights(self, targets: Targets, denominators: Denominators) -> Floats | None:
        weights = self.normalised_weights(targets, denominators)
        return None if self._in_bad_answer(targets, weights).any() else weights

    def _in_bad_answer(self, targets: Targets, weights: Floats) -> NDArray[np.bool_]:
        """Marks the negative tokens of the answers that are bad as a whole, `[targets]`."""
        is_wholly_bad = np.array([example.is_wholly_bad for example in self.examples], dtype=bool)
        return is_wholly_bad[targets.example_index] & (weights < 0)


OBJECTIVE = SpansAndRows

"""`negatives: auto`: unlikelihood on each token of a marked span, and on a wholly bad answer as a whole.

Most tokens of a bad answer are ordinary language, which the model predicts well. Pushing each down by itself hits
those hardest, also in good text. Pushed down together, it is the least expected tokens that give way.
"""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from steelyard.batching.targets import Targets
from steelyard.example import Floats
from steelyard.losses.base import Denominators, Objective
from steelyard.losses.objectives.rows import row_unlikelihood
from steelyard.losses.terms import token_loss


class SpansAndRows(Objective):
    def loss(self, targets: Targets, log_odds: Tensor, denominators: Denominators) -> Tensor:
        weights = self.normalised_weights(targets, denominators)
        in_bad_row = self._in_bad_row(targets, weights)
        loss = token_loss(log_odds, np.where(in_bad_row, 0.0, weights), self.positive_loss)
        negatives = [span.start + np.flatnonzero(in_bad_row[span]) for _, span in targets.by_example()]
        if rows := [indices for indices in negatives if len(indices)]:
            loss = loss + row_unlikelihood(log_odds, rows, np.maximum(-weights, 0))
        return loss

    def fused_weights(self, targets: Targets, denominators: Denominators) -> Floats | None:
        weights = self.normalised_weights(targets, denominators)
        return None if self._in_bad_row(targets, weights).any() else weights

    def _in_bad_row(self, targets: Targets, weights: Floats) -> NDArray[np.bool_]:
        """Marks the negative tokens of the answers that are bad as a whole, `[targets]`."""
        is_wholly_bad = np.array([example.is_wholly_bad for example in self.examples], dtype=bool)
        return is_wholly_bad[targets.example_index] & (weights < 0)


OBJECTIVE = SpansAndRows

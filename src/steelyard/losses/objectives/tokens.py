"""`negatives: tokens`: cross-entropy on positive tokens, and unlikelihood on each negative token."""

from torch import Tensor

from steelyard.batching.targets import Targets
from steelyard.example import Floats
from steelyard.losses import terms
from steelyard.losses.base import Denominators, Objective


class TokenUnlikelihood(Objective):
    def loss(self, targets: Targets, log_odds: Tensor, denominators: Denominators) -> Tensor:
        return terms.token_loss(log_odds, self.normalised_weights(targets, denominators))

    def fused_weights(self, targets: Targets, denominators: Denominators) -> Floats:
        return self.normalised_weights(targets, denominators)


OBJECTIVE = TokenUnlikelihood

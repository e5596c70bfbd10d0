"""What the objectives on whole answers share: the cross-entropy term on the chosen ones."""

from typing import ClassVar

import numpy as np
from torch import Tensor

from steelyard.batching.targets import Targets
from steelyard.losses.base import Denominators, Objective, Unit
from steelyard.losses.terms import cross_entropy


class AnswerObjective(Objective):
    unit: ClassVar[Unit] = "answer"

    def denominators(self) -> dict[str, float]:
        positive = sum(float(example.weights.clip(min=0).sum()) for example in self.examples)
        return super().denominators() | {"positive_weight": positive}

    def sft_loss(self, targets: Targets, log_odds: Tensor, denominators: Denominators) -> Tensor:
        """Returns `sft_weight` times the weighted mean of `-log p` over the step's positive tokens."""
        weights = np.maximum(targets.weight, 0) / (denominators["positive_weight"] or 1)
        return cross_entropy(log_odds, self.settings.sft_weight * weights)

"""`objective: dft`: dynamic fine-tuning (Wu et al. 2025), which scales a token's cross-entropy by its probability.

Negative weights are trained as the default objective trains them.
"""

import torch.nn.functional as F
from torch import Tensor

from steelyard.losses.objectives.auto import SpansAndRows


class DynamicFineTuning(SpansAndRows):
    @staticmethod
    def positive_loss(log_odds: Tensor) -> Tensor:
        return -log_odds.detach().sigmoid() * F.logsigmoid(log_odds)


OBJECTIVE = DynamicFineTuning

"""`objective: dpo`: direct preference optimisation (Rafailov et al. 2023), with a weight on each token's log-ratio.

A pair's term is `-logsigmoid(beta * sum(w * (log p - log p_ref)))` over both answers, whose weights have opposite
signs. The tokens that both begin with are left out: with equal weights they would cancel.
"""

from collections.abc import Mapping

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from steelyard.batching.targets import Targets
from steelyard.data.groups.pairs import Pair, wins
from steelyard.example import Floats, Ints
from steelyard.losses.base import Denominators
from steelyard.losses.pairs import PairObjective
from steelyard.losses.terms import host_log_ratios, log_ratios, sums_at, tensor_like
from steelyard.settings.training import ObjectiveSettings


class DPO(PairObjective):
    used_settings = ("beta", "sft_weight")
    metric_names = ("reward_acc", "reward_margin", "chosen_reward", "rejected_reward")

    @classmethod
    def uses_reference(cls, settings: ObjectiveSettings) -> bool:
        return True

    def loss(self, targets: Targets, log_odds: Tensor, denominators: Denominators) -> Tensor:
        loss = self.sft_loss(targets, log_odds, denominators)
        spans = dict(targets.by_example())
        pairs = self.pairs_in(spans)
        if not pairs:
            return loss
        rewards = tensor_like(self.settings.beta * targets.weight, log_odds) * log_ratios(targets, log_odds)
        margins = sums_at(rewards, [_unshared_targets(pair, spans) for pair in pairs])  # [pairs]
        return loss - F.logsigmoid(margins).sum() / denominators["pairs"]

    def metrics(self, targets: Targets, log_odds: Floats, denominators: Denominators) -> dict[str, float]:
        rewards = self.settings.beta * targets.weight * host_log_ratios(targets, log_odds)
        by_example = {index: rewards[span] for index, span in targets.by_example()}
        totals = np.zeros(len(self.metric_names))
        for pair in self.pairs_in(by_example):
            chosen = sum(by_example[index].sum() for index in pair.chosen)
            rejected = sum(by_example[index].sum() for index in pair.rejected)
            margin = pair.margin(by_example)
            totals += (wins(margin), margin, chosen, -rejected)  # in the order of `metric_names`
        means = totals / (denominators["pairs"] or 1)
        return dict(zip(self.metric_names, means.tolist(), strict=True))


def _unshared_targets(pair: Pair, spans: Mapping[int, slice]) -> Ints:
    """Returns the indices of a pair's targets, without those that both answers begin with."""
    parts = [np.arange(spans[index].start + count, spans[index].stop) for index, count in pair.shared.items()]
    return np.concatenate(parts)


OBJECTIVE = DPO

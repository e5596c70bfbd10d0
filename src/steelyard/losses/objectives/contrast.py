"""`negatives: contrast`: a softmax of each chosen answer against the rejected answers to its prompt.

With `S` an answer's log-likelihood and `a` its weight, a chosen answer's term is
`-a * log(a * exp(S) / (a * exp(S) + sum(a' * exp(S'))))`, where the primes mark the rejected ones.

Chosen answers keep their cross-entropy. Negative examples outside any preference group are trained as by `rows`.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from steelyard.batching.targets import Targets
from steelyard.data.groups.ids import answer_start, is_chosen, preference_groups
from steelyard.data.groups.pairs import JoinedSets, check_group_sizes
from steelyard.data.store.table import Examples
from steelyard.errors import counted
from steelyard.example import ExampleArrays, Floats, Ints
from steelyard.logging import warn
from steelyard.losses.base import Denominators, token_denominators
from steelyard.losses.objectives.rows import RowUnlikelihood
from steelyard.losses.terms import sums_at, tensor_like
from steelyard.settings.training import ObjectiveSettings


class Contrast(RowUnlikelihood):
    @classmethod
    def group_ids(cls, examples: Iterable[ExampleArrays]) -> Ints:
        return preference_groups(list(examples))

    @classmethod
    def grouped(cls, joined: JoinedSets, settings: ObjectiveSettings, max_answers: int) -> Mapping[str, Examples]:
        group_ids, is_negative = cls.group_ids(joined), joined.columns["negative"] > 0
        if unpaired := int((is_negative & (group_ids < 0)).sum()):
            negatives = counted(int(is_negative.sum()), "negative example")
            warn(
                f"{unpaired:,} of {negatives} {'has' if unpaired == 1 else 'have'} no positive "
                "example with the same prompt. Those are trained as with negatives='rows'."
            )
        check_group_sizes(joined, group_ids, max_answers, "contrast", "Set negatives to 'rows'")
        return joined.with_groups(group_ids)

    def __init__(self, examples: list[ExampleArrays], settings: ObjectiveSettings) -> None:
        super().__init__(list(examples), settings)
        self.group = np.array([example.group for example in examples], dtype=np.int64)
        self.chosen = (self.group >= 0) & np.array(list(map(is_chosen, examples)), dtype=bool)
        self.rejected = (self.group >= 0) & ~self.chosen
        # An answer weighs as much as its heaviest token.
        self.answer_weight = np.array([np.abs(example.weights).max(initial=0) for example in examples])

        # An answer's likelihood is that of all its tokens, also the masked ones that a rejected answer starts with.
        starts = {self.group[index]: answer_start(examples[index]) for index in np.flatnonzero(self.chosen)}
        for index in np.flatnonzero(self.group >= 0):
            is_target = np.arange(len(examples[index].tokens)) >= starts[self.group[index]]
            self.examples[index] = examples[index]._replace(is_target=is_target)

    def denominators(self) -> dict[str, float]:
        not_rejected = (self.examples[index] for index in np.flatnonzero(~self.rejected))
        return token_denominators(not_rejected) | {"chosen_weight": float(self.answer_weight[self.chosen].sum())}

    def token_weights(self, targets: Targets) -> Floats:
        return np.where(self.rejected[targets.example_index], 0.0, targets.weight)

    def fused_weights(self, targets: Targets, denominators: Denominators) -> Floats | None:
        if (self.group[targets.example_index] >= 0).any():
            return None
        return super().fused_weights(targets, denominators)

    def loss(self, targets: Targets, log_odds: Tensor, denominators: Denominators) -> Tensor:
        loss = super().loss(targets, log_odds, denominators)
        spans = {index: span for index, span in targets.by_example() if self.group[index] >= 0}
        if not spans:
            return loss
        indices = [np.arange(span.start, span.stop) for span in spans.values()]
        scores = sums_at(F.logsigmoid(log_odds), indices)  # [answers]

        answers = list(spans)
        group, chosen, weight = self.group[answers], self.chosen[answers], self.answer_weight[answers]
        # [answers, answers]: the weight of answer j in the softmax of answer i, relative to that of i itself.
        competes = (group[:, None] == group) & chosen[:, None] & ~chosen
        relative_weight = competes * weight / weight[:, None] + np.eye(len(answers))
        margins = scores[None] - scores[:, None] + tensor_like(relative_weight, scores).log()
        strength = self.settings.negative_strength * chosen * weight / denominators["chosen_weight"]
        return loss + (tensor_like(strength, scores) * margins.logsumexp(dim=1)).sum()


OBJECTIVE = Contrast

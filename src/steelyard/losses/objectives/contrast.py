"""`negatives: contrast`: a softmax of each chosen answer against the rejected answers to its prompt.

With `S` an answer's log-likelihood and `a` its weight, a chosen answer's term is
`-a * log(a * exp(S) / (a * exp(S) + sum(a' * exp(S'))))`, where the primes mark the rejected ones.

Chosen answers keep their cross-entropy. Negative examples outside any preference group are trained as by `rows`.
"""

from collections.abc import Mapping

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from steelyard.batching.targets import Targets
from steelyard.data.groups.ids import any_in_group, group_ids, is_chosen
from steelyard.data.groups.joined import JoinedSets
from steelyard.data.groups.pairs import check_group_sizes
from steelyard.data.store.table import Examples
from steelyard.errors import counted
from steelyard.example import ExampleArrays, Floats, Ints
from steelyard.logging import warn
from steelyard.losses.base import Denominators, token_denominators
from steelyard.losses.objectives.rows import RowUnlikelihood
from steelyard.losses.terms import sums_at, tensor_like
from steelyard.settings.training import ObjectiveSettings

_COMPARED = "is_compared"  # a per-token column


class Contrast(RowUnlikelihood):
    @classmethod
    def group_ids(cls, joined: JoinedSets) -> Ints:
        columns = joined.columns
        is_trained = (columns["top_weight"] > 0) & (columns["answer_start"] < columns["length"])
        is_mixed = any_in_group(columns["has_bad_text"], columns["answer"]) & columns["is_good"]
        good = columns["is_good"] & ~is_mixed & is_trained
        return group_ids(columns, good, columns["is_bad"] & is_trained, pairs_apart=False)

    @classmethod
    def grouped(cls, joined: JoinedSets, settings: ObjectiveSettings, max_answers: int) -> Mapping[str, Examples]:
        groups = cls.group_ids(joined)
        is_negative = joined.columns["negative"] > 0
        if unpaired := int((is_negative & (groups < 0)).sum()):
            negatives = counted(int(is_negative.sum()), "negative example")
            verb = "has" if unpaired == 1 else "have"
            warn(
                f"{unpaired:,} of {negatives} {verb} no positive example with the same prompt. "
                "Those are trained as with negatives='rows'."
            )
        check_group_sizes(joined, groups, max_answers, "contrast", "Set negatives to 'rows'")
        return joined.with_groups(groups)

    def __init__(self, examples: list[ExampleArrays], settings: ObjectiveSettings) -> None:
        super().__init__(list(examples), settings)
        self.group = np.array([example.group for example in examples], dtype=np.int64)
        self.answer = np.array([example.answer for example in examples], dtype=np.int64)
        self.chosen = (self.group >= 0) & np.array(list(map(is_chosen, examples)), dtype=bool)
        self.rejected = (self.group >= 0) & ~self.chosen
        self.answer_weight: dict[int, float] = {}  # an answer weighs as much as its heaviest token
        for index, example in enumerate(examples):
            # An answer's likelihood is that of all its tokens, also those that have no weight.
            is_compared = (np.arange(len(example.tokens)) >= example.answer_start) & (self.group[index] >= 0)
            self.examples[index] = example._replace(
                is_target=is_compared | (example.weights != 0), columns={**example.columns, _COMPARED: is_compared}
            )
            heaviest = float(np.abs(example.weights[is_compared]).max(initial=0))
            answer = self.answer[index]
            self.answer_weight[answer] = max(self.answer_weight.get(answer, 0.0), heaviest)

    def denominators(self) -> dict[str, float]:
        by_token = []
        for example, is_rejected in zip(self.examples, self.rejected, strict=True):
            if is_rejected:  # its answer is trained only through the softmax
                example = example._replace(weights=example.weights[: example.answer_start])
            by_token.append(example)
        chosen_weight = sum(self.answer_weight[answer] for answer in np.unique(self.answer[self.chosen]))
        return token_denominators(by_token) | {"chosen_weight": chosen_weight}

    def token_weights(self, targets: Targets) -> Floats:
        in_rejected_answer = self.rejected[targets.example_index] & targets.columns[_COMPARED]
        return np.where(in_rejected_answer, 0.0, targets.weight)

    def fused_weights(self, targets: Targets, denominators: Denominators) -> Floats | None:
        if (self.group[targets.example_index] >= 0).any():
            return None
        return super().fused_weights(targets, denominators)

    def loss(self, targets: Targets, log_odds: Tensor, denominators: Denominators) -> Tensor:
        loss = super().loss(targets, log_odds, denominators)
        compared = np.flatnonzero(targets.columns[_COMPARED])
        if not len(compared):
            return loss
        answer_of_target = self.answer[targets.example_index[compared]]
        answers, first = np.unique(answer_of_target, return_index=True)
        targets_by_answer = [compared[answer_of_target == answer] for answer in answers]
        scores = sums_at(F.logsigmoid(log_odds), targets_by_answer)  # [answers]

        first_example = targets.example_index[compared[first]]
        group = self.group[first_example]
        chosen = self.chosen[first_example]
        weight = np.array([self.answer_weight[answer] for answer in answers])
        # [answers, answers]: the weight of answer j in the softmax of answer i, relative to that of i itself.
        competes = (group[:, None] == group) & chosen[:, None] & ~chosen
        relative_weight = competes * weight / weight[:, None] + np.eye(len(answers))
        margins = scores[None] - scores[:, None] + tensor_like(relative_weight, scores).log()
        # Only a chosen answer has a term of its own.
        strength = self.settings.negative_strength * chosen * weight / denominators["chosen_weight"]
        return loss + (tensor_like(strength, scores) * margins.logsumexp(dim=1)).sum()


OBJECTIVE = Contrast

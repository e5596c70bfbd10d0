"""`objective: choices`: a softmax over the log-likelihoods of a question's choices, as evaluation scores them.

Each choice is an example. A correct choice has the question's weight, and a wrong one has that weight negated.
"""

from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from steelyard.batching.layouts import padded
from steelyard.batching.targets import Targets
from steelyard.data.groups.joined import JoinedSets
from steelyard.data.store.table import Examples
from steelyard.devices import to_device
from steelyard.example import ExampleArrays, Floats, Ints
from steelyard.losses.answers import AnswerObjective
from steelyard.losses.base import Denominators
from steelyard.losses.terms import host_logprobs, sums_at, tensor_like
from steelyard.settings.training import ObjectiveSettings


class Choices(AnswerObjective):
    unit = "question"
    used_settings = ("sft_weight",)
    skipped = ("shared", "syntax")
    metric_names = ("acc",)

    @classmethod
    def grouped(cls, joined: JoinedSets, settings: ObjectiveSettings, max_answers: int) -> Mapping[str, Examples]:
        return joined.with_groups(joined.columns["row"])

    def __init__(self, examples: list[ExampleArrays], settings: ObjectiveSettings) -> None:
        super().__init__(examples, settings)
        self.question = np.array([example.group for example in examples], dtype=np.int64)
        self.weight = np.array([example.weights[example.weights != 0][0] for example in examples])  # signed

    def denominators(self) -> dict[str, float]:
        first = np.unique(self.question, return_index=True)[1]
        return super().denominators() | {"question_weight": float(np.abs(self.weight[first]).sum())}

    def loss(self, targets: Targets, log_odds: Tensor, denominators: Denominators) -> Tensor:
        choices, index, weight = self._table(targets)
        logliks = sums_at(F.logsigmoid(log_odds), choices)[to_device(index, log_odds.device)]  # [questions, choices]
        is_padding = to_device(weight == 0, logliks.device)
        is_not_correct = to_device(weight <= 0, logliks.device)
        of_all = logliks.masked_fill(is_padding, -torch.inf).logsumexp(dim=1)
        of_correct = logliks.masked_fill(is_not_correct, -torch.inf).logsumexp(dim=1)
        factors = tensor_like(weight.max(axis=1) / denominators["question_weight"], logliks)
        return (factors * (of_all - of_correct)).sum() + self.sft_loss(targets, log_odds, denominators)

    def metrics(self, targets: Targets, log_odds: Floats, denominators: Denominators) -> dict[str, float]:
        choices, index, weight = self._table(targets)
        logliks = np.array([host_logprobs(log_odds[choice]).sum() for choice in choices])[index]
        logliks[weight == 0] = -np.inf
        is_top = logliks == logliks.max(axis=1, keepdims=True)
        # Choices that tie for the top share the credit.
        correct = (is_top * weight.clip(min=0)).sum(axis=1) / is_top.sum(axis=1).clip(min=1)
        return {"acc": float(correct.sum()) / denominators["question_weight"]}

    def _table(self, targets: Targets) -> tuple[list[Ints], Ints, Floats]:
        """Arranges a micro-batch's choices by question.

        Returns the indices of each choice's targets, and two tables of shape `[questions, choices]`. The first has
        indices into that list, and the second has the choices' signed weights, padded with 0.
        """
        spans = dict(targets.by_example())
        question = self.question[list(spans)]
        weight = self.weight[list(spans)]
        index, mask = padded([np.flatnonzero(question == number) for number in np.unique(question)])
        choices = [np.arange(span.start, span.stop) for span in spans.values()]
        return choices, index, weight[index] * mask


OBJECTIVE = Choices

"""Shared code of the objectives on whole answers: the cross-entropy term, and advice for data without bad answers."""

from typing import ClassVar

import numpy as np
from torch import Tensor

from steelyard.batching.targets import Targets
from steelyard.data.groups.joined import JoinedSets
from steelyard.data.rows.unused import likely_label
from steelyard.data.store.schema import Skipped
from steelyard.data.store.table import meta_of, stats_of
from steelyard.losses.base import Denominators, Objective, Unit
from steelyard.losses.terms import cross_entropy

_ROWS_TO_FIND_LABEL = 1000


class AnswerObjective(Objective):
    """A loss with a term for each whole answer. The answer includes its EOS and its chat template's syntax."""

    unit: ClassVar[Unit] = "answer"
    skipped: ClassVar[Skipped] = ("context",)

    def denominators(self) -> dict[str, float]:
        positive = sum(float(example.weights.clip(min=0).sum()) for example in self.examples)
        return super().denominators() | {"positive_weight": positive}

    def sft_loss(self, targets: Targets, log_odds: Tensor, denominators: Denominators) -> Tensor:
        """Returns `sft_weight` times the weighted mean of `-log p` over the step's positive tokens."""
        weights = np.maximum(targets.weight, 0) / (denominators["positive_weight"] or 1)
        return cross_entropy(log_odds, self.settings.sft_weight * weights)


def how_to_mark_bad_rows(joined: JoinedSets) -> str:
    """Returns the remedy for data without a bad answer. It names the column that seems to hold the verdict."""
    for examples in joined.sets.values():
        sample = np.random.RandomState(0).permutation(len(examples))[:_ROWS_TO_FIND_LABEL]
        rows = (meta_of(examples, index) for index in sorted(sample.tolist()))
        if found := likely_label(rows, stats_of(examples).unused_columns):
            name, values = found
            return (
                f"The column {name!r} seems to hold the verdict, as in {' and '.join(values)}. Give it as a column "
                "label, which is true in a good row and false in a bad one."
            )
    return "Mark each bad row with label false, or give rows of chosen and rejected."

"""Preference accuracy and margin, for the chosen and rejected answers of a loss set."""

from collections.abc import Mapping

import numpy as np

from steelyard.data.groups.joined import JoinedSets
from steelyard.data.groups.pairs import pair_groups, pairs_of, wins
from steelyard.data.store.table import Examples, arrays_of, columns_of, skipping
from steelyard.evals.results import mean_and_stderr
from steelyard.example import ExampleArrays, Floats

_METRICS = ("preference_acc", "preference_margin", "reward_acc", "reward_margin")
_MAX_PAIRS_OF_A_PROMPT = 1024
NUM_STATS = 3 * len(_METRICS)  # a count, a sum and a sum of squares for each


class Preferences:
    """Compares whole answers, so it needs the scores of `examples`, which have their full weights.

    Attributes:
        reference: The reference model's log-probabilities for `examples`, in a run that has one and a `beta`.
    """

    def __init__(self, examples: Examples) -> None:
        self.examples, self._arrays = examples, []
        self.reference: list[Floats] | None = None
        self.beta = 1.0
        if columns_of(examples)["has_bad_text"].any():
            joined = JoinedSets({"": skipping(examples, ())})
            if ((group_ids := pair_groups(joined)) >= 0).any():
                (self.examples,) = joined.with_groups(group_ids).values()
                self._arrays = [arrays_of(self.examples, index) for index in range(len(examples))]
        self.pairs = pairs_of(self._arrays, _MAX_PAIRS_OF_A_PROMPT)

    def stats(self, logprobs: Mapping[int, Floats]) -> dict[int, Floats]:
        """Returns `[NUM_STATS]` for each group, under its first example.

        A group's pairs are not independent, so their mean counts as one observation.
        """
        weights = list(map(_answer_weights, self._arrays))
        # Signed per-token values by example: those of the preference margin, then those of the reward margin.
        signed = [{index: np.sign(w) * logprobs.get(index, 0) for index, w in enumerate(weights)}]
        if reference := self.reference:
            signed.append({i: self.beta * w * (logprobs.get(i, 0) - reference[i]) for i, w in enumerate(weights)})
        first_of_group: dict[int | None, int] = {}
        by_group: dict[int, list[list[float]]] = {}  # each [pairs, metrics]
        for pair in self.pairs:
            index = first_of_group.setdefault(self._arrays[pair.chosen[0]].group, pair.chosen[0])
            margins = map(pair.margin, signed)
            by_group.setdefault(index, []).append([value for margin in margins for value in (wins(margin), margin)])
        stats = {}
        for index, values in by_group.items():
            moments = np.mean(values, axis=0)[:, None] ** np.arange(3)  # [metrics, 3]: 1, the mean and its square
            stats[index] = np.pad(moments.ravel(), (0, NUM_STATS - moments.size))
        return stats


def _answer_weights(example: ExampleArrays) -> Floats:
    """Returns a weight for each scored token, which is 0 in the context."""
    targets = np.flatnonzero(example.weights)
    return np.where(targets >= example.answer_start, example.weights[targets], 0.0)


def preference_metrics(sums: Floats) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name, moments in zip(_METRICS, sums.reshape(-1, 3).tolist(), strict=True):
        metrics |= mean_and_stderr(name, *moments)
    return metrics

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
_NUM_MOMENTS = 3  # each metric has a count, a sum and a sum of squares
NUM_STATS = _NUM_MOMENTS * len(_METRICS)


class Preferences:
    """Compares whole answers, so it needs the scores of `examples`, which have their full weights.

    Attributes:
        reference_scores: The reference model's log-probabilities for `examples`. Only DPO and KTO fill it in.
    """

    def __init__(self, examples: Examples) -> None:
        self.examples = examples
        self._arrays: list[ExampleArrays] = []
        self.reference_scores: list[Floats] | None = None
        self.beta = 1.0
        if columns_of(examples)["has_bad_text"].any():
            joined = JoinedSets({"": skipping(examples, ())})
            group_ids = pair_groups(joined)
            if (group_ids >= 0).any():
                (self.examples,) = joined.with_groups(group_ids).values()
                self._arrays = [arrays_of(self.examples, index) for index in range(len(examples))]
        self.pairs = pairs_of(self._arrays, _MAX_PAIRS_OF_A_PROMPT)

    def stats(self, logprobs: Mapping[int, Floats]) -> dict[int, Floats]:
        """Returns `[NUM_STATS]` for each group of pairs. The key is the index of the group's first chosen example.

        A group's pairs are not independent, so their mean counts as one observation.
        """
        terms_of_margins = self._margin_terms(logprobs)
        first_of_group: dict[int | None, int] = {}
        by_group: dict[int, list[list[float]]] = {}  # each [pairs, metrics]
        for pair in self.pairs:
            index = first_of_group.setdefault(self._arrays[pair.chosen[0]].group, pair.chosen[0])
            values: list[float] = []
            for terms in terms_of_margins:
                margin = pair.margin(terms)
                values += [wins(margin), margin]
            by_group.setdefault(index, []).append(values)
        stats = {}
        for index, of_pairs in by_group.items():
            means = np.mean(of_pairs, axis=0)
            moments = means[:, None] ** np.arange(_NUM_MOMENTS)  # [metrics, 3]: 1, the mean and its square
            stats[index] = np.pad(moments.ravel(), (0, NUM_STATS - moments.size))
        return stats

    def _margin_terms(self, logprobs: Mapping[int, Floats]) -> list[dict[int, Floats]]:
        """Returns each example's signed per-token terms: of the preference margin, then of any reward margin."""
        preference = {}
        reward = {}
        for index, example in enumerate(self._arrays):
            weights = _answer_weights(example)
            own = logprobs.get(index, 0)
            preference[index] = np.sign(weights) * own
            if self.reference_scores:
                reward[index] = self.beta * weights * (own - self.reference_scores[index])
        return [preference, reward] if self.reference_scores else [preference]


def _answer_weights(example: ExampleArrays) -> Floats:
    """Returns a weight for each scored token, which is 0 in the context."""
    targets = np.flatnonzero(example.weights)
    return np.where(targets >= example.answer_start, example.weights[targets], 0.0)


def preference_metrics(sums: Floats) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name, moments in zip(_METRICS, sums.reshape(-1, _NUM_MOMENTS).tolist(), strict=True):
        metrics |= mean_and_stderr(name, *moments)
    return metrics

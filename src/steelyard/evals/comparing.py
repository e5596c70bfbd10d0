"""The paired difference between two models on one set."""

from typing import NamedTuple

import numpy as np

from steelyard.errors import SteelyardError
from steelyard.evals.results import Evaluation

_RESAMPLES = 2000


class Difference(NamedTuple):
    """The second model's value less the first's, with a 95% interval."""

    difference: float
    low: float
    high: float


def paired_differences(first: Evaluation, second: Evaluation, seed: int) -> dict[str, Difference]:
    """By a percentile bootstrap that draws the same rows for both models."""
    if [fields for fields, _ in first.results()] != [fields for fields, _ in second.results()]:
        raise SteelyardError("The two models were left with different rows. Set one max_length and long_rows auto.")

    def differences(counts: np.ndarray) -> dict[str, float]:
        one, other = (evaluation.metrics_of(counts @ evaluation.terms) for evaluation in (first, second))
        return {name: other[name] - one[name] for name in one if name in other and not name.endswith("_stderr")}

    rows, random = len(first.terms), np.random.RandomState(seed)
    draws = [differences(np.bincount(random.randint(rows, size=rows), minlength=rows)) for _ in range(_RESAMPLES)]
    return {
        name: Difference(value, *np.percentile([draw[name] for draw in draws if name in draw], [2.5, 97.5]).tolist())
        for name, value in differences(np.ones(rows)).items()
    }

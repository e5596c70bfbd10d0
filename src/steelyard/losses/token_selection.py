"""`keep_tokens`: trains only the tokens with the most excess loss over a reference model (Rho-1; Lin et al. 2024)."""

from collections.abc import Sequence

import numpy as np

from steelyard.data.store.builder import examples_from
from steelyard.distributed.process_group import Ranks
from steelyard.example import ExampleArrays
from steelyard.losses.base import REFERENCE_LOGPROBS, Score


def with_kept_tokens(
    examples: Sequence[ExampleArrays], share: float, score: Score, ranks: Ranks
) -> list[ExampleArrays]:
    """Keeps `share` of a step's positive tokens, and sets the others' weights to 0. All negative tokens are kept.

    Args:
        ranks: The ranks that hold the other examples of the step.
    """
    positives = [example._replace(weights=example.weights.clip(min=0)) for example in examples]
    places = [np.flatnonzero(example.weights) for example in positives]
    logprobs = score(examples_from(positives, "An example"))
    scored = zip(examples, places, logprobs, strict=True)
    excess = [example.columns[REFERENCE_LOGPROBS][at] - own for example, at, own in scored]
    by_rank = ranks.all_gather(np.concatenate([[], *excess]))
    step_excess = np.concatenate(by_rank)
    num_kept = max(round(share * len(step_excess)), 1)
    is_dropped = np.ones(len(step_excess), dtype=bool)
    is_dropped[np.argsort(-step_excess, kind="stable")[:num_kept]] = False

    start = sum(map(len, by_rank[: ranks.rank]))
    kept = []
    for example, at in zip(examples, places, strict=True):
        weights = example.weights.copy()
        weights[at[is_dropped[start : start + len(at)]]] = 0
        kept.append(example._replace(weights=weights))
        start += len(at)
    return kept

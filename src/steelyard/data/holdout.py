"""Splits training sets into rows to train on and rows to evaluate, with all rows of a prompt on one side."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.corrections import corrected
from steelyard.data.building import digest
from steelyard.data.dataset import Examples, arrays_of, columns_of, select
from steelyard.errors import SteelyardError
from steelyard.logging import warn


def held_out(sets: Mapping[str, Examples], share: float, seed: int) -> dict[str, tuple[Examples, Examples]]:
    """For each set, the examples to train on and those held out. A prompt of an earlier set keeps its side."""
    result = {}
    held_prompts = trained_prompts = np.zeros(0, dtype=np.uint64)
    for name, examples in sets.items():
        prompts = _prompt_digests(examples)
        group = _groups(examples, prompts)
        sizes = np.bincount(group)
        is_held, is_trained = (np.bincount(group, np.isin(prompts, own)) > 0 for own in (held_prompts, trained_prompts))
        if (is_held | is_trained).any():
            corrected("holdout")
        rank = np.random.RandomState(seed).permutation(len(sizes))
        # A prompt that most rows have would leave too little to train on.
        free = np.flatnonzero(~is_held & ~is_trained & (2 * sizes <= sizes.sum()))
        count = max(round(share * len(sizes)), 1) - int(is_held.sum())
        is_held[free[np.argsort(rank[free])][: max(count, 0)]] = True
        held = is_held[group]
        if held.all() or len(sizes) == 1:
            raise SteelyardError(f"holdout {share:g} leaves nothing to train on. Lower it, or add rows.")
        if not held.any():
            warn(f"No row of {name} is held out, since every one of its prompts is trained in another set.")
        result[name] = select(examples, ~held), select(examples, held)
        held_prompts = np.append(held_prompts, prompts[held])
        trained_prompts = np.append(trained_prompts, prompts[~held])
    return result


def _prompt_digests(examples: Examples) -> NDArray[np.uint64]:
    """A tokenised row's prompt is what precedes its first weight. Plain text is its own prompt."""
    index = columns_of(examples)
    prompts = np.where(index["prompt"] != 0, index["prompt"], index["digest"])
    for position in np.flatnonzero((index["prompt"] == 0) & (index["answer_start"] <= 0)).tolist():
        tokens, weights, source, _ = arrays_of(examples, position)
        first = int(np.flatnonzero(weights)[0])
        if source is not None or first > 1:
            prompts[position] = digest((tokens[:first] if source is None else source).tobytes())
    return prompts


def _groups(examples: Examples, prompts: NDArray[np.uint64]) -> NDArray[np.int64]:
    """For each example, the number of its group: examples are joined by a common row or a common prompt."""
    index = columns_of(examples)
    row, prompt = (np.unique(values, return_inverse=True)[1] for values in (index["row"], prompts))
    first_row, before = row, row + 1
    while not np.array_equal(first_row, before):
        before = first_row
        first_row = _least_in_group(_least_in_group(first_row, prompt), row)
    if not first_row.any() and row.any():
        warn("All rows have the same prompt, so holdout has to put that on both sides.")
        return row
    # The order of the groups decides which are drawn. Those with negative answers come last, by their prompts.
    has_negative = (index["prompt"] != 0) & np.isin(index["prompt"], index["prompt"][index["negative"] > 0])
    keys = np.where(has_negative, index["prompt"], row.astype(np.uint64))
    joined = _least_in_group(keys, first_row)
    if not np.array_equal(joined, keys):
        corrected("holdout")
    return np.unique(joined, return_inverse=True)[1]


def _least_in_group(values: NDArray[Any], group: NDArray[np.int64]) -> NDArray[Any]:
    least = np.full(group.max() + 1, values.max(), dtype=values.dtype)
    np.minimum.at(least, group, values)
    return least[group]

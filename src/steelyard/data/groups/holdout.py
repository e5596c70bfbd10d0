"""Splits sets into examples to train on and examples to evaluate, with each prompt's rows on one side."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from steelyard.data.groups.ids import answer_start, joined_groups, least_in_group
from steelyard.data.store.table import Examples, arrays_of, columns_of, digest, select
from steelyard.errors import SteelyardError
from steelyard.example import Ints
from steelyard.logging import warn

_SLACK_EXAMPLES = 16  # by which a holdout may always miss its share, to keep a prompt's rows together


def held_out(sets: Mapping[str, Examples], share: float, seed: int) -> dict[str, tuple[Examples, Examples]]:
    """Splits each set into examples to train on and examples to evaluate. All rows of a prompt land on one side."""
    result = {}
    held_prompts = trained_prompts = np.zeros(0, dtype=np.uint64)
    for name, examples in sets.items():
        prompts, wanted = _prompt_digests(examples), share * len(examples)
        group = _holdout_groups(examples, prompts, wanted)
        sizes = np.bincount(group)
        # An earlier set may have settled a prompt's side.
        is_held = np.bincount(group, np.isin(prompts, np.setdiff1d(held_prompts, trained_prompts))) > 0
        is_trained = np.bincount(group, np.isin(prompts, np.setdiff1d(trained_prompts, held_prompts))) > 0

        order = np.argsort(np.random.RandomState(seed).permutation(len(sizes)))
        order = order[(~is_held & ~is_trained & ~_is_too_large(sizes, wanted))[order]]
        count = max(max(round(share * len(sizes)), 1) - int(is_held.sum()), 0)
        totals = np.cumsum([sizes[is_held].sum(), *sizes[order]])  # the examples that each count would hold out
        count = min(count, len(order))
        if abs(totals[count] - wanted) > max(wanted / 2, _SLACK_EXAMPLES):  # the groups differ much in size
            count = max(int(np.abs(totals - wanted).argmin()), not is_held.any())
        is_held[order[:count]] = True

        held = is_held[group]
        if held.all() or len(sizes) == 1:
            raise SteelyardError(f"holdout {share:g} leaves nothing to train on. Lower it, or add rows.")
        if not held.any():
            warn(f"No row of {name} is held out, since every one of its prompts is trained in another set.")
        result[name] = select(examples, ~held), select(examples, held)
        held_prompts = np.append(held_prompts, prompts[held])
        trained_prompts = np.append(trained_prompts, prompts[~held])
    return result


def _is_too_large(sizes: Ints, wanted: float) -> NDArray[np.bool_]:
    """Tells the groups that would take far more than `wanted` examples, or most of them, from training."""
    total = sizes.sum()
    return (sizes > max(2 * wanted, wanted + _SLACK_EXAMPLES, total / 4)) | (2 * sizes > total)


def _prompt_digests(examples: Examples) -> NDArray[np.uint64]:
    """Returns a digest of each example's prompt. A tokenised row's is what precedes its first weight."""
    columns = columns_of(examples)
    prompts = np.where(columns["prompt"] != 0, columns["prompt"], columns["digest"])
    for position in np.flatnonzero((columns["prompt"] == 0) & (columns["answer_start"] <= 0)).tolist():
        example = arrays_of(examples, position)
        if example.source is not None:
            prompts[position] = digest(example.source.tokens.tobytes())
        elif answer_start(example) > 1:  # plain text stays its own prompt
            prompts[position] = digest(example.tokens[: answer_start(example)].tobytes())
    return prompts


def _holdout_groups(examples: Examples, prompts: NDArray[np.uint64], wanted: float) -> NDArray[np.int64]:
    """Numbers the groups of examples that a common row or a common prompt joins. Returns `[examples]`."""
    columns = columns_of(examples)
    row, prompt = (np.unique(values, return_inverse=True)[1] for values in (columns["row"], prompts))
    if (rewarded := columns["reward_group"] >= 0).any():  # a task's rollouts count as one row
        row = np.where(rewarded, least_in_group(row, columns["reward_group"] + 1), row)
    first_row = joined_groups(row, prompt)
    in_large_group = _is_too_large(np.bincount(first_row), wanted)[first_row]
    if (~in_large_group).sum() < wanted / 2 and (first_row != row).any():
        warn("Most rows have the same prompt as many others, so holdout has to put such prompts on both sides.")
        return np.unique(np.where(in_large_group, row, first_row), return_inverse=True)[1]
    # The order of the groups decides which are drawn. Those with negative answers come last, by their prompts.
    has_negative = (columns["prompt"] != 0) & np.isin(columns["prompt"], columns["prompt"][columns["negative"] > 0])
    keys = np.where(has_negative, columns["prompt"], row.astype(np.uint64))
    joined = least_in_group(keys, first_row)
    return np.unique(joined, return_inverse=True)[1]

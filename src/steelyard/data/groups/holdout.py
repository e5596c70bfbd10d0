"""Chooses the rows to hold out of training, with all rows of a prompt on one side."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steelyard.data.groups.ids import Flags, joined_groups, least_in_group
from steelyard.data.store.table import Examples, columns_of, select
from steelyard.errors import SteelyardError
from steelyard.example import Ints
from steelyard.logging import warn

_SLACK_ANSWERS = 16  # by which a holdout may always miss its share, to keep a prompt's rows together


class Candidates(NamedTuple):
    """The answers of a set that would be trained. Each field is `[answers]`."""

    row: Ints
    task: Ints  # rows that must stay together whatever their prompts, by the number of the first
    prompt_id: NDArray[np.uint64]  # where there is no prompt, a digest of the text
    is_bad: Flags

    @classmethod
    def of_examples(cls, examples: Examples) -> "Candidates":
        """Lists the candidates of a set that has no rows to read, since it came tokenised."""
        columns = columns_of(select(examples, columns_of(examples)["top_weight"] > 0))
        prompt_id = np.where(columns["prompt_id"] != 0, columns["prompt_id"], columns["digest"])
        is_bad = (columns["negative"] > 0) & (columns["prompt_id"] != 0)
        return cls(columns["row"], tasks_of(columns["row"], columns["reward_group"]), prompt_id, is_bad)

    def without(self, rows: Ints) -> "Candidates":
        kept = ~np.isin(self.row, rows)
        return Candidates(self.row[kept], self.task[kept], self.prompt_id[kept], self.is_bad[kept])


def tasks_of(row: Ints, reward_group: Ints) -> Ints:
    """Counts the rollouts of one reward group as one row."""
    if not (reward_group >= 0).any():
        return row
    return np.where(reward_group >= 0, least_in_group(row, reward_group + 1), row)


def held_out_rows(sets: Mapping[str, Candidates], share: float, seed: int) -> dict[str, Ints]:
    """Returns the numbers of each set's rows that are evaluated and not trained on."""
    result = {}
    held_prompts = trained_prompts = np.zeros(0, dtype=np.uint64)
    for name, candidates in sets.items():
        prompts = candidates.prompt_id
        if not len(prompts):  # encoding will say what is wrong with its rows
            result[name] = candidates.row
            continue
        wanted = share * len(prompts)
        group = _holdout_groups(candidates, wanted)
        sizes = np.bincount(group)
        # An earlier set may have settled a prompt's side.
        is_held = np.bincount(group, np.isin(prompts, np.setdiff1d(held_prompts, trained_prompts))) > 0
        is_trained = np.bincount(group, np.isin(prompts, np.setdiff1d(trained_prompts, held_prompts))) > 0

        order = np.argsort(np.random.RandomState(seed).permutation(len(sizes)))
        order = order[(~is_held & ~is_trained & ~is_too_large(sizes, wanted, len(prompts)))[order]]
        count = max(max(round(share * len(sizes)), 1) - int(is_held.sum()), 0)
        totals = np.cumsum([sizes[is_held].sum(), *sizes[order]])  # the answers that each count would hold out
        count = min(count, len(order))
        if abs(totals[count] - wanted) > max(wanted / 2, _SLACK_ANSWERS):  # the groups differ much in size
            count = max(int(np.abs(totals - wanted).argmin()), not is_held.any())
        is_held[order[:count]] = True

        held = is_held[group]
        if held.all() or len(sizes) == 1:
            raise SteelyardError(f"holdout {share:g} leaves nothing to train on. Lower it, or add rows.")
        if not held.any():
            warn(f"No row of {name} is held out, since every one of its prompts is trained in another set.")
        result[name] = np.unique(candidates.row[held])
        held_prompts = np.append(held_prompts, prompts[held])
        trained_prompts = np.append(trained_prompts, prompts[~held])
    return result


def is_too_large(sizes: Ints, wanted: float, total: int) -> NDArray[np.bool_]:
    """Tells the groups that would take far more than `wanted` answers, or most of them, from training."""
    return (sizes > max(2 * wanted, wanted + _SLACK_ANSWERS, total / 4)) | (2 * sizes > total)


def _holdout_groups(candidates: Candidates, wanted: float) -> Ints:
    """Numbers the groups of answers that a common task or a common prompt joins. Returns `[answers]`."""
    task = np.unique(candidates.task, return_inverse=True)[1]
    first_task = joined_groups(task, np.unique(candidates.prompt_id, return_inverse=True)[1])
    in_large_group = is_too_large(np.bincount(first_task), wanted, len(task))[first_task]
    if (~in_large_group).sum() < wanted / 2 and (first_task != task).any():
        warn("Most rows have the same prompt as many others, so holdout has to put such prompts on both sides.")
        return np.unique(np.where(in_large_group, task, first_task), return_inverse=True)[1]
    # The order of the groups decides which are drawn. Those with bad answers come last, by their prompts.
    has_bad_answer = np.isin(candidates.prompt_id, candidates.prompt_id[candidates.is_bad])
    keys = np.where(has_bad_answer, candidates.prompt_id, task.astype(np.uint64))
    return np.unique(least_in_group(keys, first_task), return_inverse=True)[1]

"""Chooses the rows to hold out of training. All the rows of a prompt go to the same side."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steelyard.data.groups.ids import Flags, joined_groups, least_in_group
from steelyard.data.store.table import Examples, columns_of, select
from steelyard.errors import SteelyardError
from steelyard.example import Ints
from steelyard.logging import warn

_SLACK_ANSWERS = 16  # a holdout may always miss its share by this many answers, to keep a prompt's rows together


class Candidates(NamedTuple):
    """The answers of a set that would be trained. Each field is `[answers]`."""

    row: Ints
    task: Ints  # rows of one task stay together whatever their prompts; a task has the number of its first row
    prompt_id: NDArray[np.uint64]  # a digest of the text if there is no prompt
    is_bad: Flags

    @classmethod
    def of_examples(cls, examples: Examples) -> "Candidates":
        """Lists the candidates of a set that was given already tokenised, and so has no rows to read."""
        columns = columns_of(select(examples, columns_of(examples)["top_weight"] > 0))
        prompt_id = np.where(columns["prompt_id"] != 0, columns["prompt_id"], columns["digest"])
        is_bad = (columns["negative"] > 0) & (columns["prompt_id"] != 0)
        return cls(columns["row"], tasks_of(columns["row"], columns["reward_group"]), prompt_id, is_bad)

    def without(self, rows: Ints) -> "Candidates":
        kept = ~np.isin(self.row, rows)
        return Candidates(self.row[kept], self.task[kept], self.prompt_id[kept], self.is_bad[kept])


def tasks_of(row: Ints, reward_group: Ints) -> Ints:
    """Returns each answer's task. The rollouts of a reward group share one, and any other row is its own task."""
    if not (reward_group >= 0).any():
        return row
    return np.where(reward_group >= 0, least_in_group(row, reward_group + 1), row)


def held_out_rows(sets: Mapping[str, Candidates], share: float, seed: int) -> dict[str, Ints]:
    """Returns the numbers of each set's rows that are evaluated and not trained on."""
    result = {}
    held_prompts = np.zeros(0, dtype=np.uint64)
    trained_prompts = np.zeros(0, dtype=np.uint64)
    for name, candidates in sets.items():
        prompts = candidates.prompt_id
        if not len(prompts):  # encoding will say what is wrong with its rows
            result[name] = candidates.row
            continue
        group = _holdout_groups(candidates, share * len(prompts))
        sizes = np.bincount(group)
        # An earlier set may already have decided a prompt's side.
        is_held = np.bincount(group, np.isin(prompts, np.setdiff1d(held_prompts, trained_prompts))) > 0
        is_trained = np.bincount(group, np.isin(prompts, np.setdiff1d(trained_prompts, held_prompts))) > 0
        is_held[_drawn_groups(sizes, is_held, is_trained, share, seed)] = True

        held = is_held[group]
        if held.all() or len(sizes) == 1:
            raise SteelyardError(f"holdout {share:g} leaves nothing to train on. Lower it, or add rows.")
        if not held.any():
            warn(f"No row of {name} is held out, since every one of its prompts is trained in another set.")
        result[name] = np.unique(candidates.row[held])
        held_prompts = np.append(held_prompts, prompts[held])
        trained_prompts = np.append(trained_prompts, prompts[~held])
    return result


def _drawn_groups(sizes: Ints, is_held: Flags, is_trained: Flags, share: float, seed: int) -> Ints:
    """Draws the groups to hold out, from those whose side is still open. The arrays are `[groups]`."""
    num_answers = int(sizes.sum())
    wanted = share * num_answers
    may_be_drawn = ~is_held & ~is_trained & ~is_too_large(sizes, wanted, num_answers)
    order = np.argsort(np.random.RandomState(seed).permutation(len(sizes)))
    order = order[may_be_drawn[order]]

    wanted_groups = max(round(share * len(sizes)), 1)
    count = max(wanted_groups - int(is_held.sum()), 0)
    count = min(count, len(order))
    totals = np.cumsum([sizes[is_held].sum(), *sizes[order]])  # the answers that each count would hold out
    if abs(totals[count] - wanted) > max(wanted / 2, _SLACK_ANSWERS):
        # The groups differ a lot in size, so the share is measured in answers instead of groups.
        min_count = 0 if is_held.any() else 1
        count = max(int(np.abs(totals - wanted).argmin()), min_count)
    return order[:count]


def is_too_large(sizes: Ints, wanted: float, total: int) -> Flags:
    """Whether holding out each group would take far more than `wanted` answers, or most of the answers."""
    return (sizes > max(2 * wanted, wanted + _SLACK_ANSWERS, total / 4)) | (2 * sizes > total)


def _holdout_groups(candidates: Candidates, wanted: float) -> Ints:
    """Numbers the groups of answers that are connected by a common task or prompt. Returns `[answers]`."""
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

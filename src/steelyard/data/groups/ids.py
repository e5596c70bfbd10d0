"""Finds the examples that belong together: a chat's branches, a row, and the answers that are compared."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.data.store.table import Examples, columns_of
from steelyard.example import ExampleArrays, Ints

Columns = Mapping[str, NDArray[Any]]
Flags = NDArray[np.bool_]


def joined_columns(sets: Sequence[Examples]) -> dict[str, NDArray[Any]]:
    """Returns the scalar columns of several sets end to end, each `[examples]`.

    No two sets share the number of a row, an answer or a reward group. These columns are added:
        is_good, is_bad: Whether the example's answer is good or bad. An answer with weights of both signs is good.
        starts_answer: Whether the example is the first one that holds any part of its answer.
    """
    tables = [columns_of(examples) for examples in sets]
    for number, table in enumerate(tables):
        for name in ("row", "answer", "reward_group"):
            table[name] = np.where(table[name] < 0, -1, table[name] * len(tables) + number)
    columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    columns["is_good"] = any_in_group(columns["has_good_text"], columns["answer"])
    columns["is_bad"] = any_in_group(columns["has_bad_text"], columns["answer"]) & ~columns["is_good"]
    with_answer = np.flatnonzero(columns["answer_start"] < columns["length"])
    _, first_of_answer = np.unique(columns["answer"][with_answer], return_index=True)
    columns["starts_answer"] = np.zeros(len(columns["answer"]), dtype=bool)
    columns["starts_answer"][with_answer[first_of_answer]] = True
    return columns


def group_ids(columns: Columns, good: Flags, bad: Flags, *, pairs_apart: bool) -> Ints:
    """Numbers the groups whose `good` answers are compared with their `bad` ones, and gives -1 to the rest.

    Rollouts are grouped as their rewards were, and other answers by their prompt ids. With `pairs_apart`, a row that
    has both good and bad answers is its own group, because an answer may win in one row and lose in another.
    """

    def has_both(group: Ints) -> Flags:
        return any_in_group(good, group) & any_in_group(bad, group)

    by_row = columns["prompt_id"] == 0
    if pairs_apart:
        by_row |= has_both(columns["row"])
    prompt = np.unique(columns["prompt_id"], return_inverse=True)[1]
    # Rows, prompts and reward groups each get a different remainder modulo 3, so their numbers cannot collide.
    group = np.where(by_row, 3 * columns["row"], 3 * prompt + 1)
    group = np.where(columns["reward_group"] >= 0, 3 * columns["reward_group"] + 2, group)
    return np.where(has_both(group) & (good | bad), group, -1)


def any_in_group(flags: NDArray[Any], group: NDArray[Any]) -> Flags:
    """Returns, for each example, whether any example of its group has the flag. All arrays are `[examples]`."""
    return np.isin(group, group[flags.astype(bool)])


def chat_starts(examples: Examples) -> NDArray[np.bool_]:
    """Returns `[examples]`: false for a chat's later branches, which follow its first."""
    chat = columns_of(examples)["chat"]
    return (chat < 0) | (np.diff(chat, prepend=-1) != 0)


def row_starts(examples: Examples) -> NDArray[np.bool_]:
    """Returns `[examples]`: true for the first example of each row."""
    return np.diff(columns_of(examples)["row"], prepend=-1) != 0


def joined_groups(first: Ints, second: Ints) -> Ints:
    """Merges two groupings, each `[examples]`, into connected components, numbered by their least id in `first`."""
    joined = first
    before = first + 1  # anything that differs, so that the loop runs
    while not np.array_equal(joined, before):
        before = joined
        joined = least_in_group(least_in_group(joined, second), first)
    return joined


def is_chosen(example: ExampleArrays) -> bool:
    """Whether an example's answer has any positive weight, which makes it one of its group's good answers."""
    return bool((example.weights[example.answer_start :] > 0).any())


def group_members(examples: Sequence[ExampleArrays]) -> list[list[int]]:
    """Lists the indices of each group, chosen answers first. An example in no group makes a group of one."""
    members: dict[int, list[int]] = {}
    for index, example in enumerate(examples):
        group = example.group
        if group is None or group < 0:
            group = -1 - index
        members.setdefault(group, []).append(index)
    return [sorted(indices, key=lambda index: not is_chosen(examples[index])) for indices in members.values()]


def least_in_group(values: NDArray[Any], group: Ints) -> NDArray[Any]:
    """Returns, for each example, the minimum of `values` over its group. All arrays are `[examples]`."""
    least = np.full(group.max() + 1, values.max(), dtype=values.dtype)
    np.minimum.at(least, group, values)
    return least[group]

"""Finds the examples that belong together: a chat's branches, and a preference group."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.data.store.table import Examples, columns_of
from steelyard.example import ExampleArrays, Ints


def answer_start(example: ExampleArrays) -> int:
    """Returns the index of the first weighted token. The example must have one."""
    return int(np.flatnonzero(example.weights)[0])


def prompt_tokens(example: ExampleArrays, length: int) -> tuple[bytes, bytes]:
    """Returns a key for the source and the first `length` tokens."""
    source = b"" if example.source is None else example.source.tokens.tobytes()
    return source, example.tokens[:length].tobytes()


def chat_starts(examples: Examples) -> NDArray[np.bool_]:
    """Returns `[examples]`: false for a chat's later branches, which follow its first."""
    chat = columns_of(examples)["chat"]
    return (chat < 0) | (np.diff(chat, prepend=-1) != 0)


def row_starts(examples: Examples) -> NDArray[np.bool_]:
    """Returns `[examples]`: true for the first example of each row."""
    return np.diff(columns_of(examples)["row"], prepend=-1) != 0


def joined_groups(first: Ints, second: Ints) -> Ints:
    """Merges two groupings, each `[examples]`, into connected components, numbered by their least id in `first`."""
    joined, before = first, first + 1
    while not np.array_equal(joined, before):
        before = joined
        joined = least_in_group(least_in_group(joined, second), first)
    return joined


def preference_groups(examples: Sequence[ExampleArrays]) -> Ints:
    """Numbers the prompts that have both chosen and rejected answers. Returns `[examples]`, with -1 for the rest.

    An answer is chosen if all its weights are positive, and rejected if all are negative. A rejected one, whose
    start may be masked, joins a prompt if it agrees with a chosen answer up to its own first weight.
    """
    chosen: dict[tuple[bytes, bytes], list[int]] = {}
    rejected, prompt_lengths = [], set()
    for index, example in enumerate(examples):
        has_positive, has_negative = (example.weights > 0).any(), (example.weights < 0).any()
        if has_negative and not has_positive:
            rejected.append(index)
        elif has_positive and not has_negative:
            length = answer_start(example)
            if example.source is not None or length > 1:  # plain text has no prompt
                chosen.setdefault(prompt_tokens(example, length), []).append(index)
                prompt_lengths.add(length)
    groups, longest_first = np.full(len(examples), -1), sorted(prompt_lengths, reverse=True)
    for index in rejected:
        example, start = examples[index], answer_start(examples[index])
        for length in (length for length in longest_first if length <= start):
            members = chosen.get(prompt_tokens(example, length), [])
            if any(np.array_equal(examples[member].tokens[:start], example.tokens[:start]) for member in members):
                if groups[members[0]] < 0:
                    groups[members] = members[0]
                groups[index] = members[0]
                break
    return groups


def is_chosen(example: ExampleArrays) -> bool:
    """Tells a preference group's chosen answers from its rejected ones."""
    return bool((example.weights > 0).any())


def with_group_ids(examples: Sequence[ExampleArrays], group_ids: Ints | None) -> list[ExampleArrays]:
    if group_ids is None:
        return list(examples)
    return [example._replace(group=group) for example, group in zip(examples, group_ids.tolist(), strict=True)]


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
    least = np.full(group.max() + 1, values.max(), dtype=values.dtype)
    np.minimum.at(least, group, values)
    return least[group]

"""Pairs chosen with rejected answers, for DPO and for preference accuracy."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, cycle, islice, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steelyard.batching.layouts import shared_length
from steelyard.data.groups.ids import is_chosen, joined_groups, preference_groups, prompt_tokens
from steelyard.data.store.table import Examples, arrays_of, columns_of, place_of, with_column
from steelyard.errors import SteelyardError
from steelyard.example import ExampleArrays, Floats, Ints


class JoinedSets:
    """The examples of several sets end to end, since a prompt's answers may lie in any of them."""

    def __init__(self, sets: Mapping[str, Examples]) -> None:
        self.sets, self._starts = sets, list(accumulate(map(len, sets.values()), initial=0))

    def __iter__(self) -> Iterator[ExampleArrays]:
        return (arrays_of(examples, index) for examples in self.sets.values() for index in range(len(examples)))

    @cached_property
    def columns(self) -> dict[str, NDArray[Any]]:
        """The scalar columns, each `[examples]`. No two sets share the number of a row, an answer or a reward group."""
        tables = [columns_of(examples) for examples in self.sets.values()]
        for name, (number, table) in product(("row", "answer", "reward_group"), enumerate(tables)):
            table[name] = np.where(table[name] < 0, -1, table[name] * len(tables) + number)
        return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}

    def place(self, position: int) -> str:
        set_index = bisect_right(self._starts, position) - 1
        return place_of(list(self.sets.values())[set_index], position - self._starts[set_index])

    def split(self, values: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Splits `[examples]` by set."""
        return dict(zip(self.sets, np.split(values, self._starts[1:-1]), strict=True))

    def with_groups(self, group_ids: Ints) -> dict[str, Examples]:
        return {name: with_column(self.sets[name], "group", ids) for name, ids in self.split(group_ids).items()}


def any_in_group(flags: NDArray[Any], group: Ints) -> NDArray[np.bool_]:
    """Tells for each example whether any example of its group has the flag. All are `[examples]`."""
    return np.isin(group, group[flags.astype(bool)])


def pair_groups(joined: JoinedSets) -> Ints:
    """Numbers the groups whose chosen answers are compared with their rejected ones, and gives -1 to the rest.

    A row of both is a group by itself, since an answer may win in one row and lose in another. Other rows are
    grouped as their rewards were, or else by their prompts.
    """
    columns = joined.columns
    chosen = any_in_group(columns["positive"], columns["answer"])
    rejected = any_in_group(columns["negative"], columns["answer"]) & ~chosen

    def has_both(group: Ints) -> NDArray[np.bool_]:
        return any_in_group(chosen, group) & any_in_group(rejected, group)

    def numbered(keys: NDArray[Any], has_key: NDArray[np.bool_]) -> Ints:
        return np.where(has_key, np.unique(keys, return_inverse=True)[1], len(keys) + np.arange(len(keys)))

    group = np.unique(columns["row"], return_inverse=True)[1]
    rewarded = columns["reward_group"] >= 0
    by_prompt = ~has_both(group) & ~rewarded
    group = joined_groups(group, numbered(columns["reward_group"], rewarded))
    if (by_prompt & rejected).any():
        # Tokenised rows have no text of their prompts, and truncated ones may not have the same tokens.
        by_tokens = np.full(len(group), -1)
        by_tokens[by_prompt] = preference_groups([each for each, is_in in zip(joined, by_prompt, strict=True) if is_in])
        group = joined_groups(group, numbered(by_tokens, by_tokens >= 0))
        group = joined_groups(group, numbered(columns["prompt"], by_prompt & (columns["prompt"] != 0)))
    return np.where(has_both(group) & (chosen | rejected), group, -1)


def check_group_sizes(joined: JoinedSets, group_ids: Ints, limit: int, objective: str, remedy: str) -> None:
    first_of_answer = np.unique(joined.columns["answer"], return_index=True)[1]
    groups, sizes = np.unique(group_ids[first_of_answer], return_counts=True)
    for group, size in zip(groups.tolist(), sizes.tolist(), strict=True):
        if group >= 0 and size > limit:
            raise SteelyardError(
                f"{size:,} answers have the prompt of {joined.place(int((group_ids == group).argmax()))}, and "
                f"{objective} needs them in one micro-batch. {remedy}, or raise batch_size."
            )


class Pair(NamedTuple):
    """A chosen and a rejected answer, each as the indices of its examples."""

    chosen: list[int]
    rejected: list[int]
    shared: dict[int, int]  # for each of the examples, how many of its first targets the other answer has too

    def margin(self, values: Mapping[int, Floats]) -> float:
        """Sums each example's signed values, `[targets]`, without those that both answers begin with."""
        return float(sum(values[index][count:].sum() for index, count in self.shared.items()))


def pairs_of(examples: Sequence[ExampleArrays], max_pairs: float = math.inf) -> list[Pair]:
    """Pairs every chosen answer with every rejected one of its group. Beyond `max_pairs`, with the next one alone."""
    groups: dict[int, dict[int | None, list[int]]] = {}
    for index, example in enumerate(examples):
        if example.group is not None and example.group >= 0:
            groups.setdefault(example.group, {}).setdefault(example.answer, []).append(index)
    pairs = []
    for answers in groups.values():
        all_chosen = [answer for answer in answers.values() if any(is_chosen(examples[i]) for i in answer)]
        all_rejected = [answer for answer in answers.values() if not any(is_chosen(examples[i]) for i in answer)]
        combinations: Iterable[tuple[list[int], list[int]]] = product(all_chosen, all_rejected)
        if len(all_chosen) * len(all_rejected) > max_pairs:
            count = max(len(all_chosen), len(all_rejected))
            combinations = islice(zip(cycle(all_chosen), cycle(all_rejected)), count)
        for chosen, rejected in combinations:
            shared = {index: _shared_targets(examples[index], examples, rejected) for index in chosen}
            shared |= {index: _shared_targets(examples[index], examples, chosen) for index in rejected}
            pairs.append(Pair(chosen, rejected, shared))
    return pairs


def wins(margin: float) -> float:
    """Returns 1 where the chosen answer is ahead, and a half for a tie, as all pairs are before the first step."""
    return float(np.sign(np.round(margin, 4)) + 1) / 2


def _shared_targets(example: ExampleArrays, examples: Sequence[ExampleArrays], others: list[int]) -> int:
    same_source = [examples[i] for i in others if prompt_tokens(examples[i], 0) == prompt_tokens(example, 0)]
    length = max((shared_length(example.tokens, other.tokens) for other in same_source), default=0)
    return int(np.count_nonzero(example.weights[:length]))

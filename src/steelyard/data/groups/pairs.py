"""Pairs chosen with rejected answers, for DPO and for preference accuracy."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle, islice, product
from typing import NamedTuple

import numpy as np

from steelyard.data.groups.ids import group_ids, is_chosen
from steelyard.data.groups.joined import JoinedSets
from steelyard.errors import SteelyardError
from steelyard.example import ExampleArrays, Floats, Ints, shared_length


def pair_groups(joined: JoinedSets) -> Ints:
    """Numbers the groups within which answers are paired. Returns `[examples]`, with -1 for those in none."""
    columns = joined.columns
    return group_ids(columns, columns["is_good"], columns["is_bad"], pairs_apart=True)


def check_group_sizes(joined: JoinedSets, groups_of_examples: Ints, limit: int, objective: str, remedy: str) -> None:
    first_of_answer = np.unique(joined.columns["answer"], return_index=True)[1]
    groups, sizes = np.unique(groups_of_examples[first_of_answer], return_counts=True)
    for group, size in zip(groups.tolist(), sizes.tolist(), strict=True):
        if group >= 0 and size > limit:
            raise SteelyardError(
                f"{size:,} answers have the prompt of {joined.place(int((groups_of_examples == group).argmax()))}, and "
                f"{objective} needs them in one micro-batch. {remedy}, or raise batch_size."
            )


class Pair(NamedTuple):
    """A chosen and a rejected answer, each as the indices of its examples."""

    chosen: list[int]
    rejected: list[int]
    shared: dict[int, int]  # for each example, the number of its leading targets that the other answer has too

    def margin(self, values: Mapping[int, Floats]) -> float:
        """Sums each example's signed values, `[targets]`, leaving out the targets that both answers begin with."""
        return float(sum(values[index][count:].sum() for index, count in self.shared.items()))


def pairs_of(examples: Sequence[ExampleArrays], max_pairs: float = math.inf) -> list[Pair]:
    """Pairs every chosen answer with every rejected one of its group.

    If that would give a group more than `max_pairs`, its chosen and rejected answers are paired in order instead,
    and the shorter list is repeated.
    """
    groups: dict[int, dict[int | None, list[int]]] = {}
    for index, example in enumerate(examples):
        if example.group is not None and example.group >= 0:
            groups.setdefault(example.group, {}).setdefault(example.answer, []).append(index)
    pairs = []
    for answers in groups.values():
        all_chosen = []
        all_rejected = []
        for answer in answers.values():
            if any(is_chosen(examples[index]) for index in answer):
                all_chosen.append(answer)
            else:
                all_rejected.append(answer)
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
    """Returns 1 if the chosen answer is ahead, 0 if it is behind, and 0.5 for a tie, as before DPO's first step."""
    return float(np.sign(np.round(margin, 4)) + 1) / 2


def _shared_targets(example: ExampleArrays, examples: Sequence[ExampleArrays], others: list[int]) -> int:
    same_source = [examples[i] for i in others if _source_key(examples[i]) == _source_key(example)]
    length = max((shared_length(example.tokens, other.tokens) for other in same_source), default=0)
    return int(np.count_nonzero(example.weights[:length]))


def _source_key(example: ExampleArrays) -> bytes:
    return example.source.key if example.source else b""

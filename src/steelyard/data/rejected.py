"""Keeps a rejected answer from pushing down the tokens that it shares with a right one."""

import os
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.data.tokenising import Tokenised


@dataclass(frozen=True)
class Columns:
    index: NDArray[Any]
    tokens: NDArray[np.int32]
    weights: NDArray[np.float64]


def mute_pair(chosen: Tokenised, rejected: Tokenised) -> None:
    """For the two answers of one row, before either is cut."""
    shared = len(os.path.commonprefix([chosen.tokens, rejected.tokens]))
    rejected.weights[:shared] = [0.0] * shared


def shared_starts(sets: Sequence[Columns]) -> Iterator[tuple[int, int, int]]:
    """For answers in separate rows: the set and the index of each rejected one, with the number of tokens up to
    where it first differs from every right answer to its prompt. An answer is rejected if none of it is positive."""
    index = np.concatenate([own.index for own in sets]) if len(sets) > 1 else sets[0].index
    firsts = np.cumsum([0, *(len(own.index) for own in sets)])
    answers = (index["answer_start"] >= 0) & (index["prompt"] != 0)
    right = answers & (index["positive"] > 0)
    rejected = answers & ~right & (index["negative"] > 0)
    contested = np.intersect1d(index["prompt"][rejected], index["prompt"][right])
    members = np.flatnonzero((rejected | right) & np.isin(index["prompt"], contested))
    members = members[np.argsort(index["prompt"][members], kind="stable")]

    def set_of(member: int) -> int:
        return int(np.searchsorted(firsts, member, "right")) - 1

    def answer_of(member: int) -> list[int]:
        entry, tokens = index[member], sets[set_of(member)].tokens
        return tokens[entry["start"] + entry["answer_start"] : entry["start"] + entry["length"]].tolist()

    for _, same_prompt in groupby(members.tolist(), key=lambda member: index["prompt"][member]):
        group = list(same_prompt)
        rights = sorted(answer_of(member) for member in group if right[member])
        for member in (member for member in group if rejected[member]):
            own, which = answer_of(member), set_of(member)
            place = bisect_left(rights, own)  # the longest shared start is with a neighbour in sorted order
            shared = max(len(os.path.commonprefix([own, other])) for other in rights[max(place - 1, 0) : place + 1])
            yield which, member - firsts[which], index["answer_start"][member] + shared


def mute(columns: Columns, position: int, count: int) -> None:
    """Makes an example's first tokens context."""
    entry = columns.index[position]
    weights = columns.weights[entry["start"] : entry["start"] + entry["length"]]
    weights[:count] = 0
    entry["negative"], entry["top_weight"] = np.count_nonzero(weights), np.abs(weights).max(initial=0)


def mute_within(columns: Columns) -> None:
    for _, position, count in shared_starts([columns]):
        mute(columns, position, count)

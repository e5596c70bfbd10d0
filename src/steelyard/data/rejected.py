"""Keeps a rejected answer from pushing down the tokens that it shares with a right one."""

import os
from bisect import bisect_left
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray


def mute_shared_starts(index: NDArray[Any], tokens: NDArray[np.int32], weights: NDArray[np.float64]) -> None:
    """Zeroes each rejected answer's weights until it first differs from every right answer to its prompt."""
    answers = (index["answer_start"] >= 0) & (index["prompt"] != 0)
    rejected = answers & index["rejected"]
    right = answers & (index["positive"] > 0) & (index["negative"] == 0)
    contested = np.intersect1d(index["prompt"][rejected], index["prompt"][right])
    members = np.flatnonzero((rejected | right) & np.isin(index["prompt"], contested))
    members = members[np.argsort(index["prompt"][members], kind="stable")]

    def answer_of(member: int) -> slice:
        entry = index[member]
        return slice(entry["start"] + entry["answer_start"], entry["start"] + entry["length"])

    for _, same_prompt in groupby(members.tolist(), key=lambda member: index["prompt"][member]):
        group = list(same_prompt)
        rights = sorted(tokens[answer_of(member)].tolist() for member in group if right[member])
        for member in (member for member in group if rejected[member]):
            own, own_weights = tokens[answer_of(member)].tolist(), weights[answer_of(member)]
            place = bisect_left(rights, own)  # the longest shared start is with a neighbour in sorted order
            neighbours = rights[max(place - 1, 0) : place + 1]
            own_weights[: max(len(os.path.commonprefix([own, other])) for other in neighbours)] = 0
            index["negative"][member] = np.count_nonzero(own_weights)
            index["top_weight"][member] = np.abs(own_weights).max(initial=0)

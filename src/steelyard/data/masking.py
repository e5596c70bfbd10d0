"""Keeps negative text from pushing down the tokens that positive text pulls up."""

import os
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.corrections import corrected
from steelyard.data.tokenize import TokenizedExample

_CHUNK_TOKENS = 2**20


@dataclass(frozen=True)
class Columns:
    index: NDArray[Any]
    tokens: NDArray[np.int32]
    weights: NDArray[np.float64]


def mute_pair(chosen: TokenizedExample, rejected: TokenizedExample) -> None:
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


def mask_conflicts(sets: Sequence[Columns], make_writable: Callable[[int], Columns]) -> None:
    """Gives weight 0 to the negative tokens that are positive in another example, of the same set or of another.

    `make_writable` gives the columns to change, for a set's index.
    """
    if not any(columns.index["negative"].any() for columns in sets):
        return
    sets = list(sets)
    for which, position, count in list(shared_starts(sets)):
        start = sets[which].index["start"][position]
        if sets[which].weights[start : start + count].any():
            sets[which] = make_writable(which)
            sets[which].weights[start : start + count] = 0
            _recount(sets[which], [position])
    for which, offsets in _pulled_both_ways(sets):
        corrected("shared_start")
        columns = make_writable(which)
        columns.weights[offsets] = 0
        order = np.argsort(columns.index["start"])
        _recount(columns, np.unique(order[np.searchsorted(columns.index["start"][order], offsets, "right") - 1]))


def _pulled_both_ways(sets: Sequence[Columns]) -> list[tuple[int, NDArray[np.int64]]]:
    """For each set, the offsets of its negative tokens that are positive somewhere after the very same tokens."""
    negatives = [(which, *chunk) for which, columns in enumerate(sets) for chunk in _prefix_hashes(columns, -1)]
    if not negatives:
        return []
    wanted = np.unique(np.concatenate([hashes for _, _, hashes in negatives]))
    is_positive = np.zeros(len(wanted), dtype=bool)
    for columns in sets:
        for _, hashes in _prefix_hashes(columns, 1):
            places = np.searchsorted(wanted, hashes) % len(wanted)
            is_positive[places[wanted[places] == hashes]] = True
    found = ((which, offsets[is_positive[np.searchsorted(wanted, hashes)]]) for which, offsets, hashes in negatives)
    return [(which, offsets) for which, offsets in found if len(offsets)]


def _prefix_hashes(columns: Columns, sign: int) -> Iterator[tuple[NDArray[np.int64], NDArray[np.uint64]]]:
    """In chunks: the offset of each token with this sign, and a hash of its example up to and including it.

    The hash is a running sum of scrambled (token, position) pairs. It starts at the source, if there is one.
    """
    index = columns.index
    index = index[index["positive"] > 0] if sign > 0 else index[(index["negative"] > 0) & ~index["exact_weights"]]
    ends = np.cumsum(index["length"].astype(np.int64) + index["source_length"])
    for chunk in np.split(index, np.flatnonzero(np.diff(ends // _CHUNK_TOKENS)) + 1) if len(index) else ():
        lengths = chunk["length"].astype(np.int64) + chunk["source_length"]
        firsts = np.cumsum(lengths) - lengths
        positions = np.arange(lengths.sum()) - np.repeat(firsts + chunk["source_length"], lengths)  # < 0 in a source
        offsets = np.repeat(chunk["start"], lengths) + positions
        terms = _scrambled((positions << 32) + columns.tokens[offsets])
        sums = np.cumsum(terms)
        hashes = sums - np.repeat(sums[firsts] - terms[firsts], lengths)
        chosen = (positions >= 0) & (sign * columns.weights[offsets] > 0)
        yield offsets[chosen], hashes[chosen]


def _scrambled(values: NDArray[np.int64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    bits = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def _recount(columns: Columns, positions: Iterable[int]) -> None:
    for position in positions:
        entry = columns.index[position]
        weights = columns.weights[entry["start"] : entry["start"] + entry["length"]]
        entry["negative"], entry["top_weight"] = np.count_nonzero(weights < 0), np.abs(weights).max(initial=0)


def mute_within(columns: Columns) -> None:
    mask_conflicts([columns], lambda _: columns)

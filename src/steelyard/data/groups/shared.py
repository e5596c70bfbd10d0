"""Masks the negative tokens that are positive elsewhere, so that no token is pulled both ways."""

import os
from bisect import bisect_left
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steelyard.data.store.table import Examples, TokenizedExample, arrays_of, batches_of, columns_of, flat, with_weights
from steelyard.example import Floats, Ints

Hashes = NDArray[np.uint64]


def mask_shared_start(chosen: TokenizedExample, rejected: TokenizedExample) -> None:
    """Masks the tokens that a row's rejected answer shares with its chosen one. Call it before either is truncated."""
    shared = len(os.path.commonprefix([chosen.tokens, rejected.tokens]))
    rejected.weights[:shared] = [0.0] * shared


def mask_conflicts(sets: Sequence[Examples]) -> list[Examples]:
    """Gives weight 0 to negative text for as long as it runs along positive text, of the same set or of another."""
    if not any(columns_of(examples)["negative"].any() for examples in sets):
        return list(sets)
    conflicts = _conflicting_prefixes(sets)
    return [
        _masked(examples, counts, conflicts) for examples, counts in zip(sets, _shared_answer_starts(sets), strict=True)
    ]


def unmasked(examples: Examples, *, with_start: bool = True) -> Examples:
    """Gives rejected answers back the weights of their syntax, their end and, `with_start`, their shared start."""

    def weights_of(batch: pa.RecordBatch) -> Floats:
        (masked, lengths), (values, counts) = flat(batch["weights"]), flat(batch["unmasked"])
        weights = masked.copy()
        weights[np.repeat(counts > 0, lengths)] = values
        if not with_start:
            num_weighted = np.append(0, np.cumsum(masked != 0))  # [tokens + 1]
            at_example_start = np.repeat(num_weighted[np.cumsum(lengths) - lengths], lengths)
            weights[num_weighted[1:] == at_example_start] = 0.0
        return weights

    return with_weights(examples, weights_of) if columns_of(examples)["rejected"].any() else examples


def _masked(examples: Examples, counts: Ints, conflicts: Hashes) -> Examples:
    """Masks each example's first `counts` tokens, and the negative tokens whose prefix hash is in `conflicts`."""
    remaining = iter(counts)

    def weights_of(batch: pa.RecordBatch) -> Floats:
        weights, lengths = flat(batch["weights"])
        shared = np.repeat(np.fromiter(remaining, int, len(batch)), lengths)
        in_shared_start = (_positions(lengths) < shared) & (weights < 0)
        in_conflict = _maskable(batch) & _is_among(_prefix_hashes(batch), conflicts)
        return np.where(in_shared_start | in_conflict, 0.0, weights)

    return with_weights(examples, weights_of)


def _shared_answer_starts(sets: Sequence[Examples]) -> list[Ints]:
    """Counts each rejected example's tokens up to where it differs from every chosen answer to its prompt.

    This goes by the prompt's text, and so holds where truncation has left two answers different parts of it.
    """
    tables = [columns_of(examples) for examples in sets]
    columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    borders = np.cumsum([0, *map(len, sets)])
    prompt, answer_start = columns["prompt"], columns["answer_start"]
    is_answer = (answer_start >= 0) & (prompt != 0)
    is_chosen = is_answer & (columns["positive"] > 0)
    is_rejected = is_answer & ~is_chosen & (columns["negative"] > 0)
    has_both = np.isin(prompt, np.intersect1d(prompt[is_rejected], prompt[is_chosen]))
    members = np.flatnonzero((is_chosen | is_rejected) & has_both)

    def answer_of(member: int) -> list[int]:
        set_index = int(np.searchsorted(borders, member, "right")) - 1
        return arrays_of(sets[set_index], member - borders[set_index]).tokens[answer_start[member] :].tolist()

    counts = np.zeros(len(prompt), dtype=np.int64)
    for _, same_prompt in groupby(members[np.argsort(prompt[members])].tolist(), key=prompt.__getitem__):
        group = list(same_prompt)
        chosen = sorted(answer_of(member) for member in group if is_chosen[member])
        for member in filter(is_rejected.__getitem__, group):
            answer = answer_of(member)
            place = bisect_left(chosen, answer)  # the longest shared start is with a neighbour in sorted order
            neighbours = chosen[max(place - 1, 0) : place + 1]
            counts[member] = answer_start[member] + max(len(os.path.commonprefix([answer, n])) for n in neighbours)
    return np.split(counts, borders[1:-1])


def _conflicting_prefixes(sets: Sequence[Examples]) -> Hashes:
    """Returns the sorted hashes of the prefixes whose last token is negative in one example and positive in another."""
    batches = [batch for examples in sets for batch in batches_of(examples)]
    negative = np.unique(np.concatenate([_prefix_hashes(batch)[_maskable(batch)] for batch in batches]))
    conflicts = []
    for batch in batches:
        positive = _prefix_hashes(batch)[flat(batch["weights"])[0] > 0]
        conflicts.append(np.unique(positive[_is_among(positive, negative)]))
    return np.unique(np.concatenate(conflicts))


def _maskable(batch: pa.RecordBatch) -> NDArray[np.bool_]:
    weights, lengths = flat(batch["weights"])
    return (weights < 0) & ~np.repeat(batch["exact_weights"].to_numpy(zero_copy_only=False), lengths)


def _prefix_hashes(batch: pa.RecordBatch) -> Hashes:
    """Returns `[tokens]`: a hash of each token's example up to and including it, with the source."""
    hashes, lengths = _running_hashes(batch["tokens"]), flat(batch["tokens"])[1]
    source_hashes, source_lengths = _running_hashes(batch["source"]), flat(batch["source"])[1]
    if len(source_hashes):
        hashes += np.repeat(_splitmix64(source_hashes[np.cumsum(source_lengths) - 1]), lengths)
    return hashes


def _running_hashes(column: pa.Array) -> Hashes:
    """Sums the hashes of (position, token) pairs along each list."""
    tokens, lengths = flat(column)
    sums = np.cumsum(np.append(np.uint64(0), _splitmix64((_positions(lengths) << 32) + tokens)))
    return sums[1:] - np.repeat(sums[np.cumsum(lengths) - lengths], lengths)


def _splitmix64(values: Ints | Hashes) -> Hashes:
    """Hashes each value by SplitMix64's output function."""
    bits = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def _positions(lengths: Ints) -> Ints:
    """Returns `[tokens]`: each token's position in its example."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def _is_among(hashes: Hashes, sorted_hashes: Hashes) -> NDArray[np.bool_]:
    """Tests membership as `np.isin` does, set_index would sort again for every batch."""
    return np.searchsorted(sorted_hashes, hashes, "right") > np.searchsorted(sorted_hashes, hashes)

"""Hashes every prefix of every example, to find equal starts without comparing examples pair by pair."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steelyard.data.store.columns import flat
from steelyard.example import Ints

Hashes = NDArray[np.uint64]


def prefix_hashes(batch: pa.RecordBatch, *, inclusive: bool) -> Hashes:
    """Returns `[tokens]`: a hash of the source and the tokens before each token. With `inclusive`, of that one too."""
    tokens, lengths = flat(batch["tokens"])
    own = _token_hashes(tokens, lengths)
    hashes = _running_sums(own, lengths)
    if not inclusive:
        hashes -= own
    source, source_lengths = flat(batch["source"])
    if len(source):
        source_sums = _running_sums(_token_hashes(source, source_lengths), source_lengths)
        source_hashes = source_sums[np.cumsum(source_lengths) - 1]  # [examples]
        hashes += np.repeat(_splitmix64(source_hashes), lengths)
    return hashes


def is_among(hashes: Hashes, sorted_hashes: Hashes) -> NDArray[np.bool_]:
    """Does what `np.isin` does, without sorting again for every batch."""
    if not len(sorted_hashes):
        return np.zeros(len(hashes), dtype=bool)
    return sorted_hashes.take(np.searchsorted(sorted_hashes, hashes), mode="clip") == hashes


def _token_hashes(tokens: Ints, lengths: Ints) -> Hashes:
    positions = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    return _splitmix64((positions << 32) + tokens)


def _running_sums(values: Hashes, lengths: Ints) -> Hashes:
    """Returns cumulative sums that start again at each example."""
    sums = np.cumsum(np.append(np.uint64(0), values))
    return sums[1:] - np.repeat(sums[np.cumsum(lengths) - lengths], lengths)


def _splitmix64(values: Ints | Hashes) -> Hashes:
    """Hashes each value by SplitMix64's output function."""
    bits = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))

"""Reads and writes the list columns of a record batch as flat NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steelyard.data.store.schema import Skipped
from steelyard.example import Floats, Ints


def sizes_and_signs(batch: pa.RecordBatch) -> dict[str, NDArray[Any]]:
    weights, lengths = flat(batch["weights"])
    in_answer = ~in_context(batch)
    return {
        "length": lengths,
        "source_length": flat(batch["source"])[1],
        "has_good_text": _counts((weights > 0) & in_answer, lengths) > 0,
        "has_bad_text": _counts((weights < 0) & in_answer, lengths) > 0,
    }


def weight_counts(batch: pa.RecordBatch, skipped: Skipped) -> dict[str, NDArray[Any]]:
    weights = shown_weights(batch, skipped)
    lengths = flat(batch["weights"])[1]
    top_weight = np.zeros(len(batch))
    top_weight[lengths > 0] = np.maximum.reduceat(np.abs(weights), _nonempty_starts(lengths))
    return {
        "positive": _counts(weights > 0, lengths),  # tokens
        "negative": _counts(weights < 0, lengths),
        "top_weight": top_weight,  # the largest |w|
    }


def _counts(flags: NDArray[np.bool_], lengths: Ints) -> Ints:
    """Counts the true flags of each example. `flags` is `[tokens]`, and `lengths` is `[examples]`."""
    counts = np.zeros(len(lengths), dtype=np.int64)
    counts[lengths > 0] = np.add.reduceat(flags, _nonempty_starts(lengths), dtype=np.int64)
    return counts


def _nonempty_starts(lengths: Ints) -> Ints:
    """Returns where each example begins. Empty ones are left out, because `reduceat` would give them a wrong value."""
    starts = np.cumsum(lengths) - lengths
    return starts[lengths > 0]


def shown_weights(batch: pa.RecordBatch, skipped: Skipped) -> Floats:
    """Returns the weights as `[tokens]`, with 0 on the kinds of token that are `skipped`."""
    weights = flat(batch["weights"])[0]
    for name in skipped:
        if name == "context":
            weights = np.where(in_context(batch), 0.0, weights)
        elif len(flat(batch[name])[0]):
            weights = np.where(mask_of(batch, name), 0.0, weights)
    return weights


def with_array(batch: pa.RecordBatch, name: str, values: Any) -> pa.RecordBatch:
    column = batch.schema.field(name)
    return batch.set_column(batch.schema.get_field_index(name), column, pa.array(values, column.type))


def mask_of(batch: pa.RecordBatch, name: str) -> NDArray[np.bool_]:
    """Returns one of `MASKS` as `[tokens]`."""
    values, sizes = flat(batch[name])
    lengths = flat(batch["tokens"])[1]
    mask = np.zeros(lengths.sum(), dtype=bool)
    mask[np.repeat(sizes > 0, lengths)] = values
    return mask


def with_mask(batch: pa.RecordBatch, name: str, mask: NDArray[np.bool_]) -> pa.RecordBatch:
    """Stores one of `MASKS`, as the reverse of `mask_of`."""
    lengths = flat(batch["tokens"])[1]
    is_used = _counts(mask, lengths) > 0
    values = mask[np.repeat(is_used, lengths)].astype(np.uint8)
    sizes = np.where(is_used, lengths, 0)  # A mask that marks nothing is stored as an empty list.
    return with_array(batch, name, list_array(values, sizes))


def in_context(batch: pa.RecordBatch) -> NDArray[np.bool_]:
    """Returns `[tokens]`: whether each token comes before its example's answer."""
    return is_before(batch["answer_start"].to_numpy(), flat(batch["tokens"])[1])


def is_before(places: Ints, lengths: Ints) -> NDArray[np.bool_]:
    """Returns `[tokens]`: whether each token comes before its example's place. Both arguments are `[examples]`."""
    places = np.minimum(places, lengths)
    # Each example is a run of True and then a run of False.
    run_lengths = np.stack([places, lengths - places], axis=1).ravel()
    return np.repeat(np.tile([True, False], len(lengths)), run_lengths)


def flat(column: pa.Array) -> tuple[NDArray[Any], Ints]:
    """Returns a list column's values, `[tokens]`, and its lengths, `[examples]`."""
    return column.flatten().to_numpy(), np.diff(column.offsets.to_numpy())


def list_array(values: NDArray[Any], lengths: Ints | Sequence[int]) -> pa.Array:
    """Builds a list column from its values and lengths, as the reverse of `flat`."""
    return pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths, dtype=np.int64)), values)

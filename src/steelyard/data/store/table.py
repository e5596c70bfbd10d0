"""Tokenised examples in an Arrow table, in memory or memory-mapped.

The table has a row for each example. A list column has a value for each token, and is sliced along with the tokens
all the way to the loss. Any other column has one value for the example.

The table keeps every token's full weight. A set of `Examples` shows those less the tokens that it skips.
"""

import copy
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b
from itertools import accumulate
from typing import Any, Literal, NamedTuple, overload

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steelyard.example import (
    SOURCE_INPUTS,
    Example,
    ExampleArrays,
    Floats,
    Ints,
    Source,
    source_inputs_of,
    trainable_weights,
)

MASKS = ("shared", "syntax")
SCHEMA = pa.schema(
    {
        "tokens": pa.large_list(pa.int32()),
        "weights": pa.large_list(pa.float64()),
        # A mask is empty where it marks nothing. It marks only negative tokens.
        "shared": pa.large_list(pa.uint8()),  # 1 for as long as bad text is identical to good text
        "syntax": pa.large_list(pa.uint8()),  # 1 on the EOS, end markers and template syntax, which good text needs too
        "source": pa.large_list(pa.int32()),  # empty for a causal model
        **dict.fromkeys(SOURCE_INPUTS, pa.large_list(pa.int8())),  # empty where the row has none
        "row": pa.int64(),  # counted from 0; a row may make several examples
        "answer": pa.int64(),  # counted from 0; a pair's row has two, and each may make several examples
        "reward_group": pa.int64(),  # the same for rollouts whose rewards were compared; else -1
        "chat": pa.int64(),  # the same for the branches of a chat, which follow each other; else -1
        "digest": pa.uint64(),  # of the source and the tokens
        "prompt_id": pa.uint64(),  # a digest of the answer's context, or 0
        "answer_start": pa.int32(),  # the example's length if it holds nothing of the answer
        "is_inferred": pa.bool_(),  # the row did not say where its answer starts
        "is_cut": pa.bool_(),  # it was too long, and may have lost some of its context
        "stops": pa.bool_(),  # whether an EOS or an end marker is trained
        "exact_weights": pa.bool_(),
    }
)

Skipped = tuple[Literal["shared", "syntax", "context"], ...]


@dataclass(slots=True)
class TokenizedExample:
    """An example on its way into the table. Its fields are those of `SCHEMA`."""

    tokens: list[int]
    weights: list[float]
    answer_start: int = 0
    end_tokens: Collection[int] = ()  # those that end its turns
    source: list[int] | None = None
    source_inputs: dict[str, list[int]] = field(default_factory=dict)
    syntax: list[bool] = field(default_factory=list)
    shared: list[bool] = field(default_factory=list)  # only an example that was stored before has it yet
    exact_weights: bool = False  # the user has set each token's weight and sign, so none is masked
    is_inferred: bool = False
    is_cut: bool = False
    quoted_eos: int = 0  # how often its text quotes the EOS, which has stayed text
    inner_eos: int = 0  # how many EOS tokens it has before its end, as a document

    def __post_init__(self) -> None:
        self.weights = trainable_weights(self.weights, has_source=self.source is not None)


@dataclass
class EncodingStats:
    """What encoding did, beyond what the examples show."""

    rows: int = 0
    skipped: int = 0
    max_length: int | None = None
    max_source_length: int | None = None
    long_rows: dict[str, int] = field(default_factory=dict)  # by the truncation that was applied
    stop_tokens: list[int] = field(default_factory=list)  # the trained end markers
    classes: list[str] = field(default_factory=list)  # those of the label column
    label_names: list[str] = field(default_factory=list)  # the same, where the column holds their numbers
    unused_columns: list[str] = field(default_factory=list)  # those that have no effect on the examples
    inner_eos: int = 0  # the EOS tokens inside documents
    tokenized_without_eos: int = 0  # the rows that came as tokens, and hold no EOS
    dropped_prompts: list[int] = field(default_factory=list)  # the prompt ids of the rows that were too long
    warnings: list[str] = field(default_factory=list)
    rows_digest: str | None = None  # of the rows as they were given, which no release changes
    is_plain_text: bool = False  # encoded for a loss, with no chat, no tokenised row and no negative weight


class Examples(Sequence[Example]):
    """The read-only sequence of `Example`s that `encode` returns.

    It can be indexed, sliced, compared, and added to another with `+`, which gives a list. Each `Example` is made on
    demand, so use `list(examples)` to edit some. A notebook shows the first few, coloured by weight.
    """

    def __init__(self, table: pa.Table, rows: Sequence[tuple[str, dict[str, Any]]], stats: EncodingStats) -> None:
        """`rows` has each row's place and meta."""
        self._table, self._rows, self._stats = _Table(table), rows, stats
        self._selected: Ints = np.arange(len(table))
        self._skipped: Skipped = ("shared", "syntax")  # as unlikelihood trains them
        self._decode: Callable[[list[int]], str] | None = None  # for notebooks

    def __len__(self) -> int:
        return len(self._selected)

    @overload
    def __getitem__(self, key: int) -> Example: ...
    @overload
    def __getitem__(self, key: slice) -> "Examples": ...
    def __getitem__(self, key: int | slice) -> "Example | Examples":
        if isinstance(key, slice):
            return select(self, key)
        arrays: Any = arrays_of(self, key)
        source, inputs = (arrays.source.tokens, arrays.source.inputs) if arrays.source else (None, {})
        example = Example(arrays.tokens, arrays.weights, source, dict(meta_of(self, key)), **inputs)
        vars(example)["_origin"] = self, key
        if self._decode:
            vars(example)["_decode"] = self._decode
        return example

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def __add__(self, other: Sequence[Example]) -> list[Example]:
        return [*self, *other]

    def __radd__(self, other: Sequence[Example]) -> list[Example]:
        return [*other, *self]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Examples | list):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))

    def __repr__(self) -> str:
        return f"<{len(self):,} examples, {lengths_of(self).sum():,} tokens>"

    def _repr_html_(self) -> str:
        return f"<p>{repr(self)[1:-1]}</p>" + "".join(example._repr_html_() for example in self[:5])


class _Table:
    """An Arrow table with NumPy views of it, which are far faster to index."""

    def __init__(self, table: pa.Table) -> None:
        self.arrow, self.batches = table, table.to_batches()
        self.starts = list(accumulate(map(len, self.batches), initial=0))
        self._list_names = [column.name for column in table.schema if pa.types.is_large_list(column.type)]
        self._weight_counts: dict[Skipped, dict[str, NDArray[Any]]] = {}

    def lists_at(self, index: int) -> dict[str, NDArray[Any]]:
        batch = bisect_right(self.starts, index) - 1
        row = index - self.starts[batch]
        return {name: values[offsets[row] : offsets[row + 1]] for name, (values, offsets) in self._views[batch].items()}

    @cached_property
    def scalars(self) -> dict[str, NDArray[Any]]:
        """The columns with one value for each example, and those that follow from its lists."""
        names = [name for name in self.arrow.column_names if name not in self._list_names]
        columns = {name: self.arrow[name].to_numpy() for name in names}
        return columns | self._by_batch(_sizes_and_signs)

    def weight_counts(self, skipped: Skipped) -> dict[str, NDArray[Any]]:
        if skipped not in self._weight_counts:
            self._weight_counts[skipped] = self._by_batch(lambda batch: _weight_counts(batch, skipped))
        return self._weight_counts[skipped]

    def _by_batch(self, derive: Callable[[pa.RecordBatch], dict[str, NDArray[Any]]]) -> dict[str, NDArray[Any]]:
        parts = [derive(batch) for batch in self.batches or [pa.RecordBatch.from_pylist([], SCHEMA)]]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    @cached_property
    def _views(self) -> list[dict[str, tuple[NDArray[Any], Ints]]]:
        return [
            {name: (batch[name].values.to_numpy(), batch[name].offsets.to_numpy()) for name in self._list_names}
            for batch in self.batches
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Table, (self.arrow,)


def _sizes_and_signs(batch: pa.RecordBatch) -> dict[str, NDArray[Any]]:
    weights, lengths = flat(batch["weights"])
    in_answer = ~in_context(batch)
    return {
        "length": lengths,
        "source_length": flat(batch["source"])[1],
        "has_good_text": _counts((weights > 0) & in_answer, lengths) > 0,
        "has_bad_text": _counts((weights < 0) & in_answer, lengths) > 0,
    }


def _weight_counts(batch: pa.RecordBatch, skipped: Skipped) -> dict[str, NDArray[Any]]:
    weights = _shown_weights(batch, skipped)
    lengths = flat(batch["weights"])[1]
    top_weight = np.zeros(len(batch))
    top_weight[lengths > 0] = np.maximum.reduceat(np.abs(weights), (np.cumsum(lengths) - lengths)[lengths > 0])
    return {
        "positive": _counts(weights > 0, lengths),  # tokens
        "negative": _counts(weights < 0, lengths),
        "top_weight": top_weight,  # the largest |w|
    }


def _counts(flags: NDArray[np.bool_], lengths: Ints) -> Ints:
    """Counts the flags, `[tokens]`, of each example."""
    counts = np.zeros(len(lengths), dtype=np.int64)
    counts[lengths > 0] = np.add.reduceat(flags, (np.cumsum(lengths) - lengths)[lengths > 0], dtype=np.int64)
    return counts


def _shown_weights(batch: pa.RecordBatch, skipped: Skipped) -> Floats:
    weights = flat(batch["weights"])[0]
    for name in skipped:
        if name == "context":
            weights = np.where(in_context(batch), 0.0, weights)
        elif len(flat(batch[name])[0]):
            weights = np.where(mask_of(batch, name), 0.0, weights)
    return weights


# The rest of the package goes through these functions, which keeps them off the class that users see.


def arrays_of(examples: Examples, index: int) -> ExampleArrays:
    """Returns one example's arrays. Where nothing is skipped, its masks are among its columns."""
    row = int(examples._selected[index])
    lists = examples._table.lists_at(row)
    scalars = examples._table.scalars
    tokens = lists.pop("tokens")
    weights = lists.pop("weights")
    answer_start = int(scalars["answer_start"][row])
    for name in MASKS:
        mask = lists.pop(name)
        if not examples._skipped:
            lists[name] = mask if len(mask) else np.zeros(len(tokens), dtype=np.uint8)
        elif len(mask) and name in examples._skipped:
            weights = np.where(mask, 0.0, weights)
    if "context" in examples._skipped:
        weights = np.pad(weights[answer_start:], (answer_start, 0))
    source = lists.pop("source")
    inputs = {name: values for name in SOURCE_INPUTS if len(values := lists.pop(name))}
    return ExampleArrays(
        tokens,
        weights,
        Source(source, inputs) if len(source) else None,
        columns=lists,
        group=int(scalars["group"][row]) if "group" in scalars else None,
        answer=int(scalars["answer"][row]),
        answer_start=answer_start,
    )


class Stored(NamedTuple):
    example: TokenizedExample
    prompt_id: int
    answer: tuple[int, int]  # identifies the table and the answer in it


def as_stored(example: Example, end_tokens: Collection[int]) -> Stored | None:
    """Returns all that the table knows of an example that was taken from one, unless the user has edited it since."""
    examples, index = vars(example).get("_origin", (None, 0))
    if examples is None:
        return None
    shown = arrays_of(examples, index)
    source = shown.source.tokens.tolist() if shown.source else None
    if (example.tokens, example.weights, example.source) != (shown.tokens.tolist(), shown.weights.tolist(), source):
        return None
    row = int(examples._selected[index])
    lists = examples._table.lists_at(row)
    scalars = examples._table.scalars
    tokenized = TokenizedExample(
        example.tokens,
        lists["weights"].tolist(),
        shown.answer_start,
        end_tokens,
        source,
        source_inputs_of(example),
        **{name: lists[name].astype(bool).tolist() for name in MASKS},
        **{name: scalars[name][row].item() for name in ("exact_weights", "is_inferred")},
    )
    return Stored(tokenized, int(scalars["prompt_id"][row]), (id(examples._table), int(scalars["answer"][row])))


def columns_of(examples: Examples) -> dict[str, NDArray[Any]]:
    """Returns the scalar columns, each `[examples]`, with those of `_sizes_and_signs` and `_weight_counts`."""
    columns = examples._table.scalars | examples._table.weight_counts(examples._skipped)
    return {name: values[examples._selected] for name, values in columns.items()}


def skipping(examples: Examples, skipped: Skipped = ("shared", "syntax")) -> Examples:
    """Shows the same examples with weight 0 on other tokens. Their full weights stay in the table."""
    view = copy.copy(examples)
    view._skipped = skipped
    return view


def lengths_of(examples: Examples) -> Ints:
    """Counts each example's tokens, with those of its source."""
    scalars = examples._table.scalars
    return (scalars["length"] + scalars["source_length"])[examples._selected]


def meta_of(examples: Examples, index: int) -> dict[str, Any]:
    return examples._rows[examples._table.scalars["row"][examples._selected[index]]][1]


def place_of(examples: Examples, index: int) -> str:
    return examples._rows[examples._table.scalars["row"][examples._selected[index]]][0]


def stats_of(examples: Examples) -> EncodingStats:
    return examples._stats


def with_stats(examples: Examples, stats: EncodingStats) -> Examples:
    changed = copy.copy(examples)
    changed._stats = stats
    return changed


def storage_of(examples: Examples) -> tuple[pa.Table, Sequence[Any]]:
    """Returns the whole table and each row's place and meta, whatever is selected of them."""
    return examples._table.arrow, examples._rows


def select(examples: Examples, chosen: Any) -> Examples:
    """Takes some examples by a slice, a mask or indices, without copying tokens."""
    selection = copy.copy(examples)
    selection._selected = examples._selected[chosen]
    return selection


def with_token_texts(examples: Examples, tokenizer: Any) -> Examples:
    """Lets a notebook show the examples' text in place of their token ids."""
    examples._decode = tokenizer.decode
    return examples


def batches_of(examples: Examples) -> Iterator[pa.RecordBatch]:
    """Yields the examples in order and with their full weights, a few hundred thousand tokens at a time."""
    table, selected = examples._table, examples._selected
    if not len(selected):
        return
    batch_of = np.searchsorted(table.starts, selected, "right") - 1
    for rows in np.split(selected, np.flatnonzero(np.diff(batch_of)) + 1):
        number = bisect_right(table.starts, rows[0]) - 1
        batch, rows = table.batches[number], rows - table.starts[number]
        yield batch if np.array_equal(rows, np.arange(len(batch))) else batch.take(rows)


def weights_by_batch(examples: Examples) -> Iterator[tuple[pa.RecordBatch, Floats]]:
    """Yields each of `batches_of` with the weights that the examples show, `[tokens]`."""
    return ((batch, _shown_weights(batch, examples._skipped)) for batch in batches_of(examples))


def with_batches(examples: Examples, batches: Iterable[pa.RecordBatch]) -> Examples:
    """Returns the same examples with the columns of `batches`, which are those of `batches_of` after a change."""
    changed = copy.copy(examples)
    changed._table, changed._selected = _Table(pa.Table.from_batches(batches)), np.arange(len(examples))
    return changed


def with_column(examples: Examples, name: str, values: NDArray[Any] | Sequence[NDArray[Any]]) -> Examples:
    """Adds a column: a scalar for each example, or for each an array as long as its tokens."""
    batches, start = [], 0
    for batch in batches_of(examples):
        part, start = values[start : start + len(batch)], start + len(batch)
        column = list_array(np.concatenate(part), list(map(len, part))) if np.ndim(part[0]) else pa.array(part)
        batches.append(batch.append_column(name, column))
    return with_batches(examples, batches)


def scaled_by(examples: Examples, factors: Floats) -> Examples:
    """Multiplies each example's weights by its factor, `[examples]`."""
    remaining = iter(factors)

    def scaled(batch: pa.RecordBatch) -> pa.RecordBatch:
        weights, lengths = flat(batch["weights"])
        weights = weights * np.repeat(np.fromiter(remaining, float, len(batch)), lengths) + 0.0  # never -0.0
        return with_array(batch, "weights", list_array(weights, lengths))

    return with_batches(examples, map(scaled, batches_of(examples)))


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
    return with_array(batch, name, list_array(mask[np.repeat(is_used, lengths)].astype(np.uint8), lengths * is_used))


def in_context(batch: pa.RecordBatch) -> NDArray[np.bool_]:
    """Returns `[tokens]`: whether each token comes before its example's answer."""
    return is_before(batch["answer_start"].to_numpy(), flat(batch["tokens"])[1])


def is_before(places: Ints, lengths: Ints) -> NDArray[np.bool_]:
    """Returns `[tokens]`: whether each token comes before its example's place. Both arguments are `[examples]`."""
    places = np.minimum(places, lengths)
    return np.repeat(np.tile([True, False], len(lengths)), np.stack([places, lengths - places], axis=1).ravel())


def flat(column: pa.Array) -> tuple[NDArray[Any], Ints]:
    """Returns a list column's values, `[tokens]`, and its lengths, `[examples]`."""
    return column.flatten().to_numpy(), np.diff(column.offsets.to_numpy())


def list_array(values: NDArray[Any], lengths: Ints | Sequence[int]) -> pa.Array:
    """Builds a list column from its values and lengths, as the reverse of `flat`."""
    return pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths, dtype=np.int64)), values)


def digest(content: bytes) -> int:
    return int.from_bytes(blake2b(content, digest_size=8).digest(), "little")

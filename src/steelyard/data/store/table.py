"""Tokenised examples in an Arrow table, in memory or memory-mapped.

The table keeps every token's full weight. `Examples` is a view of it, which shows weight 0 on the tokens that it skips.
"""

import copy
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, overload

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steelyard.data.store.columns import flat, list_array, shown_weights, sizes_and_signs, weight_counts, with_array
from steelyard.data.store.schema import MASKS, SCHEMA, EncodingStats, Skipped, TokenizedExample
from steelyard.example import (
    SOURCE_INPUTS,
    Entries,
    Example,
    ExampleArrays,
    Floats,
    Ints,
    Source,
    source_inputs_of,
)


class Examples(Sequence[Example]):
    """The read-only sequence of `Example`s that `encode` returns.

    It can be indexed, sliced, compared, and added to another with `+`, which gives a list. Each `Example` is made on
    demand, so use `list(examples)` to edit some. A notebook shows the first few, coloured by weight.
    """

    def __init__(self, table: pa.Table, rows: Sequence[tuple[str, dict[str, Any]]], stats: EncodingStats) -> None:
        """`rows` has each row's place and meta."""
        self._table = _Table(table)
        self._rows = rows
        self._stats = stats
        self._selected: Ints = np.arange(len(table))
        self._skipped: Skipped = ("shared", "syntax")  # Unlikelihood does not train these.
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
        source = None
        inputs = {}
        if arrays.source:
            source = arrays.source.tokens
            inputs = arrays.source.inputs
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
        self.arrow = table
        self.batches = table.to_batches()
        self.starts = list(accumulate(map(len, self.batches), initial=0))
        self._list_names = [column.name for column in table.schema if pa.types.is_large_list(column.type)]
        self.entry_names = [name.removesuffix(".at") for name in self._list_names if name.endswith(".at")]
        self._weight_counts: dict[Skipped, dict[str, NDArray[Any]]] = {}

    def lists_at(self, index: int) -> dict[str, NDArray[Any]]:
        batch = bisect_right(self.starts, index) - 1
        in_batch = index - self.starts[batch]
        lists = {}
        for name, (values, offsets) in self._views[batch].items():
            lists[name] = values[offsets[in_batch] : offsets[in_batch + 1]]
        return lists

    @cached_property
    def scalars(self) -> dict[str, NDArray[Any]]:
        """The columns with one value for each example, and those that follow from its lists."""
        names = [name for name in self.arrow.column_names if name not in self._list_names]
        columns = {name: self.arrow[name].to_numpy() for name in names}
        return columns | self._by_batch(sizes_and_signs)

    def weight_counts(self, skipped: Skipped) -> dict[str, NDArray[Any]]:
        if skipped not in self._weight_counts:
            self._weight_counts[skipped] = self._by_batch(lambda batch: weight_counts(batch, skipped))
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


# These are functions and not methods, to keep them off the class that users see.


def arrays_of(examples: Examples, index: int) -> ExampleArrays:
    """Returns one example's arrays. If nothing is skipped, its masks are among its columns."""
    in_table = int(examples._selected[index])
    lists = examples._table.lists_at(in_table)
    scalars = examples._table.scalars
    tokens = lists.pop("tokens")
    weights = lists.pop("weights")
    answer_start = int(scalars["answer_start"][in_table])
    for name in MASKS:
        mask = lists.pop(name)
        if not examples._skipped:
            lists[name] = mask if len(mask) else np.zeros(len(tokens), dtype=np.uint8)
        elif len(mask) and name in examples._skipped:
            weights = np.where(mask, 0.0, weights)
    if "context" in examples._skipped:
        weights = np.pad(weights[answer_start:], (answer_start, 0))
    source = lists.pop("source")
    del lists["parts"]
    entries = {name: _pop_entries(lists, name) for name in entry_names(examples)}
    inputs = {}
    for name in SOURCE_INPUTS:
        values = lists.pop(name)
        if len(values):
            inputs[name] = values
    return ExampleArrays(
        tokens,
        weights,
        Source(source, inputs) if len(source) else None,
        columns=lists,
        group=int(scalars["group"][in_table]) if "group" in scalars else None,
        answer=int(scalars["answer"][in_table]),
        answer_start=answer_start,
        is_wholly_bad=bool(scalars["is_wholly_bad"][in_table]),
        entries=entries,
    )


def _pop_entries(lists: dict[str, NDArray[Any]], name: str) -> Entries:
    """Takes the three flat columns that `with_entries` has stored, and restores their shape."""
    stored = Entries(*[lists.pop(f"{name}.{field}") for field in Entries._fields])
    count = len(stored.at)
    width = len(stored.tokens) // count if count else 1
    return Entries(stored.at, stored.tokens.reshape(count, width), stored.logprobs.reshape(count, width))


def entry_names(examples: Examples) -> list[str]:
    return examples._table.entry_names


def parts_of(examples: Examples, index: int) -> NDArray[np.uint8]:
    """Returns the number of each token's part, counted from 1 in `EncodingStats.parts`. It is empty without any."""
    return examples._table.lists_at(int(examples._selected[index]))["parts"]


class Stored(NamedTuple):
    example: TokenizedExample
    prompt_id: int
    answer: tuple[int, int]  # identifies the table and the answer in it
    stats: EncodingStats  # the table's, which name the example's parts


def as_stored(example: Example, end_tokens: Collection[int]) -> Stored | None:
    """Returns all that is stored of an example. Returns None if it came from no table, or the user has edited it."""
    examples, index = vars(example).get("_origin", (None, 0))
    if examples is None:
        return None
    shown = arrays_of(examples, index)
    source = shown.source.tokens.tolist() if shown.source else None
    if (example.tokens, example.weights, example.source) != (shown.tokens.tolist(), shown.weights.tolist(), source):
        return None
    in_table = int(examples._selected[index])
    lists = examples._table.lists_at(in_table)
    scalars = examples._table.scalars
    tokenized = TokenizedExample(
        example.tokens,
        lists["weights"].tolist(),
        shown.answer_start,
        end_tokens,
        source,
        source_inputs_of(example),
        parts=lists["parts"].tolist(),
        shared=lists["shared"].astype(bool).tolist(),
        syntax=lists["syntax"].astype(bool).tolist(),
        exact_weights=scalars["exact_weights"][in_table].item(),
        is_inferred=scalars["is_inferred"][in_table].item(),
        is_wholly_bad=scalars["is_wholly_bad"][in_table].item(),
    )
    answer = id(examples._table), int(scalars["answer"][in_table])
    return Stored(tokenized, int(scalars["prompt_id"][in_table]), answer, examples._stats)


def columns_of(examples: Examples) -> dict[str, NDArray[Any]]:
    """Returns the scalar columns, each `[examples]`, with those of `sizes_and_signs` and `weight_counts`."""
    columns = examples._table.scalars | examples._table.weight_counts(examples._skipped)
    return {name: values[examples._selected] for name, values in columns.items()}


def skipping(examples: Examples, skipped: Skipped = ("shared", "syntax")) -> Examples:
    """Returns a view of the same examples that skips these kinds of token. The table keeps their full weights."""
    view = copy.copy(examples)
    view._skipped = skipped
    return view


def lengths_of(examples: Examples) -> Ints:
    """Counts each example's tokens, with those of its source."""
    scalars = examples._table.scalars
    return (scalars["length"] + scalars["source_length"])[examples._selected]


def token_offsets(examples: Examples) -> Ints:
    """Returns where each example begins among the set's weighted tokens. The last item is the total."""
    columns = columns_of(examples)
    return np.append(0, np.cumsum(columns["positive"] + columns["negative"]))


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
    table = examples._table
    selected = examples._selected
    if not len(selected):
        return
    batch_of = np.searchsorted(table.starts, selected, "right") - 1
    for indices in np.split(selected, np.flatnonzero(np.diff(batch_of)) + 1):
        number = bisect_right(table.starts, indices[0]) - 1
        batch = table.batches[number]
        in_batch = indices - table.starts[number]
        is_whole_batch = np.array_equal(in_batch, np.arange(len(batch)))
        yield batch if is_whole_batch else batch.take(in_batch)


def weights_by_batch(examples: Examples) -> Iterator[tuple[pa.RecordBatch, Floats]]:
    """Yields each of `batches_of` with the weights that the examples show, `[tokens]`."""
    return ((batch, shown_weights(batch, examples._skipped)) for batch in batches_of(examples))


def with_batches(examples: Examples, batches: Iterable[pa.RecordBatch]) -> Examples:
    """Returns the same examples with the columns of `batches`, which are those of `batches_of` after a change."""
    changed = copy.copy(examples)
    changed._table = _Table(pa.Table.from_batches(batches))
    changed._selected = np.arange(len(examples))
    return changed


def with_column(examples: Examples, name: str, values: NDArray[Any] | Sequence[NDArray[Any]]) -> Examples:
    """Adds a column. `values` has a scalar for each example, or an array with a value for each of its tokens."""
    batches = []
    start = 0
    for batch in batches_of(examples):
        part = values[start : start + len(batch)]
        start += len(batch)
        is_list_column = np.ndim(part[0]) > 0
        if is_list_column:
            lengths = list(map(len, part))
            column = list_array(np.concatenate(part), lengths)
        else:
            column = pa.array(part)
        batches.append(batch.append_column(name, column))
    return with_batches(examples, batches)


def with_entries(examples: Examples, name: str, entries: Sequence[Entries]) -> Examples:
    """Adds a model's entries for each example. They are kept flat, in three list columns."""
    for number, field in enumerate(Entries._fields):
        examples = with_column(examples, f"{name}.{field}", [each[number].ravel() for each in entries])
    return examples


def scaled_by(examples: Examples, factors: Floats) -> Examples:
    """Multiplies each example's weights by its factor, `[examples]`."""
    remaining = iter(factors)

    def scaled(batch: pa.RecordBatch) -> pa.RecordBatch:
        weights, lengths = flat(batch["weights"])
        token_factors = np.repeat(np.fromiter(remaining, float, len(batch)), lengths)
        weights = weights * token_factors + 0.0  # Adding 0.0 turns -0.0 into 0.0.
        return with_array(batch, "weights", list_array(weights, lengths))

    return with_batches(examples, map(scaled, batches_of(examples)))

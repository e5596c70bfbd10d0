"""Examples in flat arrays, in memory or mapped from disk."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from steelyard.example import Example

# What is known of each example without touching its tokens.
INDEX = np.dtype(
    [
        ("start", "<i8"),
        ("length", "<i4"),
        ("row", "<i8"),  # counted from 0; a row may make several examples
        ("positive", "<i4"),  # tokens
        ("negative", "<i4"),
        ("top_weight", "<f8"),  # the largest |w|
        ("stops", "?"),  # whether an EOS or an end marker is trained
    ]
)


@dataclass
class Tally:
    """What encoding did, beyond what the examples show."""

    rows: int = 0
    skipped: int = 0
    max_length: int | None = None
    long_rows: dict[str, int] = field(default_factory=dict)  # by the policy that was applied
    stop_tokens: list[int] = field(default_factory=list)  # the trained end markers
    notices: list[str] = field(default_factory=list)


class Examples(Sequence[Example]):
    """A read-only sequence. Each `Example` is made on demand; use `list(examples)` to edit some."""

    def __init__(
        self,
        index: NDArray[Any],
        tokens: NDArray[np.int32],
        weights: NDArray[np.float64],
        records: Sequence[tuple[str, dict[str, Any]]],  # for each row, its place and meta
        tally: Tally,
    ) -> None:
        self._index, self._tokens, self._weights = index, tokens, weights
        self._records, self._tally = records, tally

    def __len__(self) -> int:
        return len(self._index)

    @overload
    def __getitem__(self, key: int) -> Example: ...
    @overload
    def __getitem__(self, key: slice) -> "Examples": ...
    def __getitem__(self, key: int | slice) -> "Example | Examples":
        if isinstance(key, slice):
            return select(self, key)
        entry = self._index[key]
        span = slice(entry["start"], entry["start"] + entry["length"])
        return Example(self._tokens[span], self._weights[span], meta=dict(self._records[entry["row"]][1]))  # type: ignore[arg-type]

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
        return f"<{len(self):,} examples, {self._index['length'].sum():,} tokens>"


# The rest of the package goes through these, which keeps them off the surface that users see.


def select(examples: Examples, chosen: Any) -> Examples:
    """Some of the examples, by a slice, a mask or indices, without copying tokens."""
    return Examples(
        examples._index[chosen], examples._tokens, examples._weights, examples._records, examples._tally
    )


def index_of(examples: Examples) -> NDArray[Any]:
    return examples._index


def tally_of(examples: Examples) -> Tally:
    return examples._tally


def place_of(examples: Examples, position: int) -> str:
    return examples._records[examples._index[position]["row"]][0]


class Builder:
    """Gathers examples in memory."""

    def __init__(self) -> None:
        self._index, self._tokens, self._weights = bytearray(), bytearray(), bytearray()
        self._records: list[tuple[str, dict[str, Any]]] = []
        self._size = 0

    def add_row(self, place: str, meta: dict[str, Any]) -> None:
        self._records.append((place, meta))

    def add_example(self, tokens: list[int], weights: list[float], stop_tokens: Sequence[int]) -> None:
        """An example of the row that was added last."""
        ids, values = np.array(tokens, dtype="<i4"), np.array(weights, dtype="<f8")
        values[:1] = 0
        positive = values > 0
        stops = any((positive & (ids == token)).any() for token in stop_tokens)
        counts = np.count_nonzero(positive), np.count_nonzero(values < 0)
        entry = (self._size, len(ids), len(self._records) - 1, *counts, np.abs(values).max(initial=0), stops)
        self._index += np.array(entry, dtype=INDEX).tobytes()
        self._tokens += ids.tobytes()
        self._weights += values.tobytes()
        self._size += len(ids)

    def finish(self, tally: Tally) -> Examples:
        arrays = (self._index, INDEX), (self._tokens, "<i4"), (self._weights, "<f8")
        index, tokens, weights = (np.frombuffer(*pair) for pair in arrays)
        return Examples(index, tokens, weights, self._records, tally)

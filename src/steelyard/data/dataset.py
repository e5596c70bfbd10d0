"""Examples in flat arrays, in memory or mapped from disk."""

import copy
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from steelyard.data.masking import Columns, mask_conflicts
from steelyard.example import Example

# What is known of each example without touching its tokens.
INDEX = np.dtype(
    [
        ("start", "<i8"),
        ("length", "<i4"),
        # A source lies just before `start`. In place of weights it has its global attention mask, or -1.
        ("source_length", "<i4"),
        ("row", "<i8"),  # counted from 0; a row may make several examples
        ("digest", "<u8"),  # of the tokens
        ("prompt", "<u8"),  # a digest of the prompt's text, or 0
        ("answer_start", "<i4"),  # -1 where no answer begins in the example
        ("positive", "<i4"),  # tokens
        ("negative", "<i4"),
        ("top_weight", "<f8"),  # the largest |w|
        ("stops", "?"),  # whether an EOS or an end marker is trained
        ("exact_weights", "?"),
    ]
)


@dataclass
class EncodingStats:
    """What encoding did, beyond what the examples show."""

    rows: int = 0
    skipped: int = 0
    max_length: int | None = None
    max_source_length: int | None = None
    long_rows: dict[str, int] = field(default_factory=dict)  # by the policy that was applied
    stop_tokens: list[int] = field(default_factory=list)  # the trained end markers
    classes: list[str] = field(default_factory=list)  # those of the label column
    label_names: list[str] = field(default_factory=list)  # the same, where the column holds their numbers
    notices: list[str] = field(default_factory=list)
    corrections: list[str] = field(default_factory=list)  # names in `CORRECTIONS`


class Examples(Sequence[Example]):
    """A read-only sequence. Each `Example` is made on demand; use `list(examples)` to edit some."""

    def __init__(
        self,
        index: NDArray[Any],
        tokens: NDArray[np.int32],
        weights: NDArray[np.float64],
        records: Sequence[tuple[str, dict[str, Any]]],  # for each row, its place and meta
        stats: EncodingStats,
    ) -> None:
        self._index, self._tokens, self._weights = index, tokens, weights
        self._records, self._tally = records, stats
        self._decode: Callable[[list[int]], str] | None = None  # for notebooks

    def __len__(self) -> int:
        return len(self._index)

    @overload
    def __getitem__(self, key: int) -> Example: ...
    @overload
    def __getitem__(self, key: slice) -> "Examples": ...
    def __getitem__(self, key: int | slice) -> "Example | Examples":
        if isinstance(key, slice):
            return select(self, key)
        view: Any = arrays_of(self, key)
        example = Example(view.tokens, view.weights, view.source, dict(meta_of(self, key)), view.global_attention_mask)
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


# The rest of the package goes through these, which keeps them off the surface that users see.


def select(examples: Examples, chosen: Any) -> Examples:
    """Some of the examples, by a slice, a mask or indices, without copying tokens."""
    selection = copy.copy(examples)
    selection._index = examples._index[chosen]
    return selection


def decoded_by(examples: Examples, tokenizer: Any) -> Examples:
    examples._decode = tokenizer.decode
    return examples


def muted_across(sets: Sequence[Examples]) -> list[Examples]:
    """The sets, with rejected answers also muted against the right answers of the other sets."""
    results = list(sets)

    def make_writable(which: int) -> Columns:
        if results[which] is sets[which]:  # which may be the user's, or mapped read-only
            results[which] = copy.copy(sets[which])
            results[which]._index, results[which]._weights = sets[which]._index.copy(), sets[which]._weights.copy()
        return _columns_of(results[which])

    mask_conflicts([_columns_of(examples) for examples in sets], make_writable)
    return results


def _columns_of(examples: Examples) -> Columns:
    return Columns(examples._index, examples._tokens, examples._weights)


def count_token(examples: Examples, token: int) -> NDArray[np.int64]:
    """How often each example holds a token, with its source."""
    index, offsets = examples._index, np.flatnonzero(examples._tokens == token)
    starts, stops = index["start"] - index["source_length"], index["start"] + index["length"]
    return np.searchsorted(offsets, stops) - np.searchsorted(offsets, starts)


def columns_of(examples: Examples) -> NDArray[Any]:
    return examples._index


def stats_of(examples: Examples) -> EncodingStats:
    return examples._tally


class ExampleArrays(NamedTuple):
    tokens: NDArray[np.int32]
    weights: NDArray[np.float64]
    source: NDArray[np.int32] | None
    global_attention_mask: NDArray[np.float64] | None


def lengths_of(examples: Examples) -> NDArray[np.int64]:
    """Each example's tokens, with those of its source."""
    return examples._index["length"].astype(np.int64) + examples._index["source_length"]


def arrays_of(examples: Examples, position: int) -> ExampleArrays:
    """An example's tokens and weights, without a copy."""
    start, length, source_length, *_ = examples._index[position].item()
    own, before = slice(start, start + length), slice(start - source_length, start)
    source, mask = (examples._tokens[before], examples._weights[before]) if source_length else (None, None)
    return ExampleArrays(
        examples._tokens[own], examples._weights[own], source, None if mask is None or mask[0] < 0 else mask
    )


def fingerprint_of(examples: Examples) -> str:
    """A digest of the tokens and weights, in order."""
    index, hasher = examples._index, hashlib.sha256()
    for name in ("length", "source_length"):
        hasher.update(index[name].tobytes())
    starts, stops = index["start"] - index["source_length"], index["start"] + index["length"]
    breaks = np.flatnonzero(starts[1:] != stops[:-1])  # neighbours are taken in one piece
    for column in (examples._tokens, examples._weights):
        for start, stop in zip(starts[np.append(0, breaks + 1)], stops[np.append(breaks, -1)], strict=True):
            hasher.update(column[start:stop].data)
    return hasher.hexdigest()[:16]


def meta_of(examples: Examples, position: int) -> dict[str, Any]:
    return examples._records[examples._index[position]["row"]][1]


def place_of(examples: Examples, position: int) -> str:
    return examples._records[examples._index[position]["row"]][0]

"""Treats several sets of examples as one, because a prompt's answers may be in any of them."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steelyard.data.groups.ids import joined_columns
from steelyard.data.store.table import Examples, arrays_of, batches_of, place_of, with_batches, with_column
from steelyard.example import ExampleArrays, Ints


class JoinedSets:
    """Several sets, concatenated. A position is an index into that concatenation."""

    def __init__(self, sets: Mapping[str, Examples]) -> None:
        self.sets = sets
        self._listed = list(sets.values())
        self._starts = list(accumulate(map(len, self._listed), initial=0))

    def __iter__(self) -> Iterator[ExampleArrays]:
        for examples in self._listed:
            for index in range(len(examples)):
                yield arrays_of(examples, index)

    def __getitem__(self, position: int) -> ExampleArrays:
        return arrays_of(*self._locate(position))

    @cached_property
    def columns(self) -> dict[str, NDArray[Any]]:
        """The result of `joined_columns`."""
        return joined_columns(self._listed)

    def place(self, position: int) -> str:
        return place_of(*self._locate(position))

    def batches(self) -> Iterator[tuple[str, pa.RecordBatch, slice]]:
        """Yields each set's batches, with the set's name and the positions of their examples."""
        start = 0
        for name, examples in self.sets.items():
            for batch in batches_of(examples):
                yield name, batch, slice(start, start + len(batch))
                start += len(batch)

    def split(self, values: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Splits `[examples]` by set."""
        return dict(zip(self.sets, np.split(values, self._starts[1:-1]), strict=True))

    def with_groups(self, group_ids: Ints) -> dict[str, Examples]:
        return {name: with_column(self.sets[name], "group", ids) for name, ids in self.split(group_ids).items()}

    def changed(self, change: Callable[[pa.RecordBatch, slice], pa.RecordBatch]) -> "JoinedSets":
        """Returns the sets with `change` applied to each batch. It is also passed the batch's positions."""
        batches: dict[str, list[pa.RecordBatch]] = {name: [] for name in self.sets}
        for name, batch, positions in self.batches():
            batches[name].append(change(batch, positions))
        return JoinedSets({name: with_batches(self.sets[name], each) for name, each in batches.items()})

    def _locate(self, position: int) -> tuple[Examples, int]:
        number = bisect_right(self._starts, position) - 1
        return self._listed[number], position - self._starts[number]

"""Feeds a Trainer from an `IterableDataset`, whose rows are encoded a window at a time."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from torch.utils.data import IterableDataset

from steelyard.data.formats.base import format_fields
from steelyard.data.readers.stream import Window, windows
from steelyard.errors import SteelyardError
from steelyard.example import ExampleArrays
from steelyard.hf import feeding
from steelyard.hf.formatting import RowFormatting
from steelyard.settings.training import TrainSettings
from steelyard.training.data.step_provider import NamedExample, renumbered
from steelyard.training.data.stream import WindowEncoder, check_streamable

_WINDOW_ROWS = 2000


class StreamedBatches(IterableDataset[dict[str, Any]]):
    """Yields one rank's batches in the stream's order. It starts again at the stream's end, so a run is one epoch.

    Every rank reads the whole stream, and takes its part of each batch.
    """

    def __init__(
        self, data: Any, tokenizer: Any, config: Any, settings: TrainSettings, formatting: RowFormatting, args: Any
    ) -> None:
        check_streamable(settings, "Set max_rows, to read that many rows before training")
        self._data, self._model, self._formatting, self._args = data, (tokenizer, config), formatting, args
        self._settings, self.objective = settings, settings.objective
        encoded = self._windows()
        if (first := next(encoded, None)) is None:
            raise SteelyardError("There are no rows in train_dataset.")
        self.stop_tokens, self.labels = first.stop_tokens, first.labels
        self._begun: Iterator[feeding.TrainItems] | None = chain([first], encoded)  # it may not be readable twice

    def __iter__(self) -> Iterator[dict[str, Any]]:
        encoded, args = self._begun or self._windows(), self._args
        self._begun = None
        items = (window.with_arrays(index) for window in encoded for index in range(len(window)))
        size = args.train_batch_size * (1 if args.accelerator_config.split_batches else args.world_size)
        while batch := list(islice(items, size)):
            yield feeding.collate(batch[args.process_index :: args.world_size])

    @staticmethod
    def arrays(draws: Sequence[Sequence[NamedExample]]) -> list[ExampleArrays]:
        return renumbered(draws)

    def _windows(self) -> Iterator[feeding.TrainItems]:
        encoder = WindowEncoder("train_dataset", self._encode)
        unread = windows(self._data, self._settings, _WINDOW_ROWS, format_fields())
        if (first := next(unread, None)) is not None:
            yield encoder.encode(first)  # no usable row at the very start points to a wrong setting, so it is an error
        while (items := encoder.next_usable(unread)) is not None:
            yield items

    def _encode(self, window: Window) -> tuple[feeding.TrainItems, int]:
        items = feeding.TrainItems(self._formatting(window.source, self._settings), *self._model, self._settings)
        return items, items.rows_left_out

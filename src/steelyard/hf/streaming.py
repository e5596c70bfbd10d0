"""Feeds a Trainer from an `IterableDataset`, whose rows are encoded one buffer at a time."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from torch.utils.data import IterableDataset

from steelyard.data.formats.base import format_fields
from steelyard.data.readers.stream import Buffer, read_buffers
from steelyard.errors import SteelyardError
from steelyard.example import ExampleArrays
from steelyard.hf import feeding
from steelyard.hf.formatting import RowFormatting
from steelyard.settings.training import TrainSettings
from steelyard.training.data.step_provider import NamedExample, renumbered
from steelyard.training.data.stream import BufferEncoder, check_streamable

_BUFFER_ROWS = 2000


class StreamedBatches(IterableDataset[dict[str, Any]]):
    """Yields one rank's batches in the stream's order. It starts again at the stream's end, so a run is one epoch.

    Every rank reads the whole stream, and takes its part of each batch.
    """

    def __init__(
        self, data: Any, tokenizer: Any, config: Any, settings: TrainSettings, formatting: RowFormatting, args: Any
    ) -> None:
        check_streamable(settings, "Set max_rows, to read that many rows before training")
        self.objective = settings.objective
        self._data = data
        self._tokenizer = tokenizer
        self._config = config
        self._settings = settings
        self._formatting = formatting
        self._args = args
        buffers = self._buffers()
        first = next(buffers, None)
        if first is None:
            raise SteelyardError("There are no rows in train_dataset.")
        self.stop_tokens = first.stop_tokens
        self.labels = first.labels
        # The first iteration goes on from here, since the stream may not be readable twice.
        self._begun: Iterator[feeding.TrainItems] | None = chain([first], buffers)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        args = self._args
        items = _items_in(self._begun or self._buffers())
        self._begun = None
        size = args.train_batch_size
        if not args.accelerator_config.split_batches:
            size *= args.world_size
        while batch := list(islice(items, size)):
            yield feeding.collate(batch[args.process_index :: args.world_size])

    @staticmethod
    def arrays(draws: Sequence[Sequence[NamedExample]]) -> list[ExampleArrays]:
        return renumbered(draws)

    def _buffers(self) -> Iterator[feeding.TrainItems]:
        encoder = BufferEncoder("train_dataset", self._encode)
        unread = read_buffers(self._data, self._settings, _BUFFER_ROWS, format_fields())
        first = next(unread, None)
        if first is not None:
            yield encoder.encode(first)  # no usable row at the very start points to a wrong setting, so it is an error
        while (items := encoder.next_usable(unread)) is not None:
            yield items

    def _encode(self, buffer: Buffer) -> tuple[feeding.TrainItems, int]:
        data = self._formatting(buffer.reader, self._settings)
        items = feeding.TrainItems(data, self._tokenizer, self._config, self._settings)
        return items, items.rows_left_out


def _items_in(buffers: Iterator[feeding.TrainItems]) -> Iterator[Any]:
    for buffer in buffers:
        for index in range(len(buffer)):
            yield buffer.with_arrays(index)

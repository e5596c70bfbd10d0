"""Reads data that may have no end, one buffer of rows at a time, and can go back to where a buffer began."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice
from typing import Any, NamedTuple

from steelyard.data.readers.opening import DataReader, open_reader
from steelyard.data.rows.fields import BadRow, Row
from steelyard.errors import SteelyardError, first_line
from steelyard.settings.data import DataSettings

_BUFFER_CHARACTERS = 2**25


class Position(NamedTuple):
    """A place in a stream. It can be stored as JSON."""

    epoch: int = 0
    rows: int = 0  # those before it in this epoch
    state: Any = None  # what `datasets` needs to go straight there


class Buffer(NamedTuple):
    """One buffer of a stream's rows."""

    reader: DataReader
    start: Position
    ends_epoch: bool
    is_last: bool  # the data cannot be read again


class _Chunk(NamedTuple):
    rows: list[Row | BadRow]
    start: Position
    ends_epoch: bool
    reader: DataReader


def read_buffers(
    data: Any, settings: DataSettings, size: int, expected: Collection[str], start: Position | None = None
) -> Iterator[Buffer]:
    """Yields `size` rows at a time, or fewer if they are long, epoch after epoch. It reads one buffer ahead.

    Args:
        expected: The columns by which a table's header is found.
        start: The start of an epoch, or of a buffer if that position has a `state`.
    """
    chunks = _chunks(data, settings, size, expected, start or Position())
    chunk = next(chunks, None)
    while chunk:
        following = next(chunks, None)
        # The last few rows might all be unusable, which would be an error if they had a buffer of their own.
        if following and following.ends_epoch and not chunk.ends_epoch:
            chunk = chunk._replace(rows=chunk.rows + following.rows, ends_epoch=True)
            following = next(chunks, None)
        yield Buffer(chunk.reader.holding(chunk.rows), chunk.start, chunk.ends_epoch, following is None)
        chunk = following


def _chunks(
    data: Any, settings: DataSettings, size: int, expected: Collection[str], start: Position
) -> Iterator[_Chunk]:
    # `set_epoch` is never called. It would shuffle again before a `skip`, and so let held-out rows into training.
    epochs = [start.epoch] if isinstance(data, Iterator) else count(start.epoch)
    for epoch in epochs:
        reader = open_reader(data, settings, streaming=True)
        stream = reader.stream
        if start.state is not None:
            stream.load_state_dict(start.state)
        done = start.rows
        remaining = settings.max_rows - done if settings.max_rows else None
        rows: Iterator[Row | BadRow] = islice(reader.readable_rows(expected), remaining)
        if start.rows:
            rows = (replace(row, place=f"row {number}") for number, row in enumerate(rows, start.rows))
        is_full = True
        while is_full:
            state = _state_of(stream) if done > start.rows else start.state
            position = Position(epoch, done, state)
            try:
                taken, is_full = _take(rows, size)
            except SteelyardError:
                raise
            except Exception as error:  # It comes from the network, or from the user's generator.
                raise SteelyardError(
                    f"Reading {reader.name} failed after {done:,} rows or more ({type(error).__name__}: "
                    f"{first_line(error)}). Fix it, or try again."
                ) from error
            if not taken and not done:
                return
            yield _Chunk(taken, position, not is_full, reader)
            done += len(taken)
        start = Position()


def _take(rows: Iterator[Row | BadRow], size: int) -> tuple[list[Row | BadRow], bool]:
    """Returns the next rows, and whether more may follow."""
    taken = []
    characters = 0
    for row in rows:
        taken.append(row)
        characters += len(repr(row))
        if len(taken) == size or characters >= _BUFFER_CHARACTERS:
            return taken, True
    return taken, False


def _state_of(stream: Any) -> Any:
    with suppress(AttributeError, TypeError):  # It has no state, or one that JSON cannot hold.
        return json.loads(json.dumps(stream.state_dict()))
    return None

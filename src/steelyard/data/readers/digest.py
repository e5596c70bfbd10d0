"""Hashes a set's rows as they were given, so that a resumed run can tell changed rows from changed tokenisation."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import blake2b
from typing import Any

from steelyard.data.readers.opening import DataReader
from steelyard.data.rows.fields import BadRow, Row
from steelyard.fileio import checksum


class RowsDigest:
    """Hashes the bytes of the files if the data has any, because the way that files are read may change too."""

    def __init__(self, reader: DataReader) -> None:
        self._files = reader.files
        self._hasher = blake2b(digest_size=8)

    def following(self, rows: Iterable[Row | BadRow]) -> Iterator[Row | BadRow]:
        """Yields the rows unchanged, and adds each to the digest."""
        for row in rows:
            if isinstance(row, Row) and not self._files:
                with suppress(ValueError, RecursionError):  # A row may contain itself.
                    self._hasher.update(json.dumps(row.fields, default=_as_json, skipkeys=True).encode())
            yield row

    def result(self) -> str:
        if self._files:
            return blake2b(repr(list(map(checksum, self._files))).encode(), digest_size=8).hexdigest()
        return self._hasher.hexdigest()


def digest_of(reader: DataReader, rows: Iterable[Row | BadRow]) -> str:
    digest = RowsDigest(reader)
    for _ in digest.following(rows):
        pass
    return digest.result()


def _as_json(value: Any) -> Any:
    """Converts an array to a list. Other objects give their type, since their text may hold a memory address."""
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__

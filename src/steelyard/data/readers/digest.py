"""Digests a set's rows as they were given, so that a resumed run can tell other rows from other tokenisation."""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import blake2b
from typing import Any

from steelyard.data.readers.opening import DataReader
from steelyard.data.rows.fields import BadRow, Row
from steelyard.fileio import checksum


class RowsDigest:
    """Takes the bytes of a source's files if it has any, since how those are read may change too."""

    def __init__(self, source: DataReader) -> None:
        self._files = source.files
        self._hasher = blake2b(digest_size=8)

    def following(self, rows: Iterable[Row | BadRow]) -> Iterator[Row | BadRow]:
        """Passes the source's rows on, and adds each to the digest."""
        for row in rows:
            if isinstance(row, Row) and not self._files:
                with suppress(ValueError, RecursionError):  # a row may hold itself
                    self._hasher.update(json.dumps(row.fields, default=_as_json, skipkeys=True).encode())
            yield row

    def result(self) -> str:
        if self._files:
            return blake2b(repr(list(map(checksum, self._files))).encode(), digest_size=8).hexdigest()
        return self._hasher.hexdigest()


def digest_of(source: DataReader, rows: Iterable[Row | BadRow]) -> str:
    digest = RowsDigest(source)
    deque(digest.following(rows), maxlen=0)
    return digest.result()


def _as_json(value: Any) -> Any:
    """Any other object's text may hold its address, which differs in each process."""
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__

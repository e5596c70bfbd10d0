"""Decodes a file into lines of text, and unpacks it first if it is gzipped."""

import gzip
import io
import math
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO

from steelyard.data.readers.encodings import encoding_of
from steelyard.data.rows.fields import MAX_ROW_CHARACTERS, TOO_LONG
from steelyard.errors import SteelyardError

_SAMPLE_BYTES = 2**22
_SAMPLE_CHARACTERS = 2**18
_CUTS_TO_TRY = 100
_GZIP = b"\x1f\x8b"
_MAX_EXPANSION = 200
_ALWAYS_ALLOWED_BYTES = 2**25
_CHECKED_BYTES = 2**23
_UNDECODED = re.compile("[\udc80-\udcff]")


class TextFile:
    """A file whose lines end in `\\n`, however they were saved. Bytes that do not decode are kept for `undecodable`."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self.encoding = encoding or encoding_of(_first_characters(path), str(path))

    def open(self) -> IO[str]:
        return io.TextIOWrapper(open_bytes(self.path), self.encoding, errors="surrogateescape")

    def sample(self) -> str:
        with self.open() as file:
            return file.read(_SAMPLE_CHARACTERS).lstrip("\ufeff")

    def lines(self) -> Iterator[str]:
        with self.open() as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise SteelyardError(f"{self.place(number)}: the line has {TOO_LONG}")
                # Files that were joined have a byte-order mark wherever one of them began.
                yield line.lstrip("\ufeff")

    def place(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def undecodable(self, text: str) -> str | None:
        """Returns the error message for a row with bytes that are not in the file's encoding."""
        if text.isascii():
            return None
        found = _UNDECODED.search(text)
        if not found:
            return None
        byte = ord(found.group()) - 0xDC00
        return f"the byte 0x{byte:02x} is not {self.encoding}. Save the file as UTF-8, or set encoding."


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == _GZIP
    return gzip.open(path) if zipped else path.open("rb")  # type: ignore[return-value]


def first_bytes(path: Path, count: int) -> bytes:
    with open_bytes(path) as file:
        return file.read(count)


def check_expansion(path: Path) -> None:
    """Refuses a gzip file whose start unpacks to far more than real data would, before any row is read."""
    with path.open("rb") as packed:
        if packed.read(2) != _GZIP:
            return
        packed.seek(0)
        size = 0
        with gzip.open(packed) as file:
            while packed.tell() < _CHECKED_BYTES and (block := file.read(_SAMPLE_BYTES)):
                size += len(block)
                check_unpacked_size(path, packed.tell(), size)


def check_unpacked_size(path: Path, packed: int, unpacked: int) -> None:
    if unpacked > max(_MAX_EXPANSION * packed, _ALWAYS_ALLOWED_BYTES):
        raise SteelyardError(
            f"{path} unpacks to over {_MAX_EXPANSION} times its size, the limit. If that is expected, unpack it first."
        )


def _first_characters(path: Path) -> bytes:
    """Returns a file's first bytes. They must end between two characters, or their encoding would not be found."""
    start = first_bytes(path, _SAMPLE_BYTES)
    if len(start) < _SAMPLE_BYTES:
        return start
    # A byte below "0" always ends a character, except in UTF-16 and UTF-32. For those, prefer a multiple of 4 or 2.
    ends = (end for end in range(len(start), 0, -1) if start[end - 1] < ord("0"))
    return start[: max(islice(ends, _CUTS_TO_TRY), key=lambda end: math.gcd(end, 4), default=None)]

"""Bytes to lines of text: gzip, byte-order marks, UTF-16 and Windows code pages."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from steelyard.data.rows import MAX_ROW_CHARACTERS, TOO_LONG
from steelyard.errors import SteelyardError
from steelyard.notices import notice

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_CODE_PAGES = [*(f"cp{number}" for number in (*range(1250, 1257), 932, 949, 950)), "gb18030"]
_BLOCK = 2**20
_UNDECODED = re.compile("[\udc80-\udcff]")


class TextFile:
    """Lines end in `\\n` however they were saved. Bytes that do not decode are kept for `undecodable`."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self.encoding = encoding or _detect(path)

    def open(self) -> IO[str]:
        return io.TextIOWrapper(open_bytes(self.path), self.encoding, errors="surrogateescape")

    def sample(self) -> str:
        with self.open() as file:
            return file.read(_BLOCK // 4).lstrip("\ufeff")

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
        """The complaint about a row with bytes that are not in the file's encoding."""
        if text.isascii() or not (found := _UNDECODED.search(text)):
            return None
        byte = ord(found.group()) - 0xDC00
        return f"the byte 0x{byte:02x} is not {self.encoding}. Save the file as UTF-8, or set encoding."


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")  # type: ignore[return-value]


def first_bytes(path: Path, count: int) -> bytes:
    with open_bytes(path) as file:
        return file.read(count)


def _detect(path: Path) -> str:
    start = first_bytes(path, 4096)
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) // 50, 8 * min(even, odd), 1):
        return "utf-16-le" if odd > even else "utf-16-be"
    if even + odd > max(len(start) // 50, 1):
        raise SteelyardError(f"{path} is not text. Give JSON Lines, JSON, CSV, TSV, Parquet or plain text.")
    sample = _first_lines_beyond_ascii(path)
    as_utf8 = sample.decode("utf-8", errors="surrogateescape")
    undecoded = len(_UNDECODED.findall(as_utf8))
    decoded = len(as_utf8) - len(as_utf8.encode("ascii", errors="ignore")) - undecoded
    # Text in a code page is seldom valid UTF-8 by chance, so a mix is UTF-8 with some damaged rows.
    if undecoded <= 2 * decoded:
        return "utf-8"
    encoding = _code_page(sample, path)
    word = re.findall(r"\w{0,12}[^\x00-\x7f]\S{0,12}", sample.decode(encoding, errors="replace"))[0]
    notice(f"{path} is not UTF-8, and is read as {encoding}, which gives {word!r}. If that is wrong, set encoding.")
    return encoding


def _first_lines_beyond_ascii(path: Path) -> bytes:
    sample = b""
    with open_bytes(path) as file:
        # Reading on to the line's end keeps a character from being cut in two.
        while len(sample) < _BLOCK // 8 and (block := file.read(_BLOCK) + file.readline(_BLOCK)):
            if not block.isascii():
                sample += b"".join(line for line in block.splitlines(keepends=True) if not line.isascii())
            elif len(block) == 2 * _BLOCK:  # no rows here; the reader will refuse the line or stream it
                break
    return sample


def _code_page(sample: bytes, path: Path) -> str:
    from charset_normalizer import from_bytes

    # Western text has single accented letters among plain ones, and statistics on so few are unreliable.
    runs = re.findall(rb"[\x80-\xff]+", sample)
    western = sample.decode("cp1252", errors="replace")
    foreign = re.search(r"\ufffd|[a-z][¹³¿¾¼¥£][a-z]", western)  # such as Polish letters, misread
    if sum(map(len, runs)) < 1.6 * len(runs) and not foreign:
        return "cp1252"
    if (best := from_bytes(sample, cp_isolation=_CODE_PAGES).best()) is None:
        raise SteelyardError(f"{path} is not UTF-8, and its encoding is unclear. Set encoding, as in cp1251.")
    return best.encoding

"""Data files, told apart by what they hold more than by their names."""

import csv
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

from steelyard.data.files.arrow import parquet_rows
from steelyard.data.files.decoding import TextFile, first_bytes
from steelyard.data.files.json_rows import json_rows, looks_like_json
from steelyard.data.files.tables import find_layout, table_rows
from steelyard.data.files.text_rows import text_rows
from steelyard.data.rows import BadRow, Row
from steelyard.errors import SteelyardError, first_line
from steelyard.settings.data import ReadSettings

_JSON, _TABLE, _TEXT = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".tab"), (".txt", ".text")
DATA_SUFFIXES = (*_JSON, *_TABLE, *_TEXT, ".parquet")
_OTHER_KINDS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an old Office file. Save it as CSV",
    b"%PDF-": "a PDF. Extract its text",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def file_rows(path: Path, settings: ReadSettings, expected: Collection[str]) -> Iterator[Row | BadRow]:
    """`expected` are plain names of columns, by which a table's header is known."""
    try:
        start = first_bytes(path, 32)
        for signature, kind in _OTHER_KINDS.items():
            if start.startswith(signature):
                raise SteelyardError(f"{path} is {kind}.")
        if (start.startswith(b"PAR1") and b"\0" in start) or (
            suffix_of(path) == ".parquet" and start.startswith(b"PAR1")
        ):
            yield from parquet_rows(path)
        else:
            yield from _text_file_rows(TextFile(path, settings.encoding), settings, expected)
    except (OSError, EOFError, zlib.error, UnicodeError, csv.Error) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise SteelyardError(f"{path} cannot be read ({reason}). Check that the file is whole.") from None


def _text_file_rows(file: TextFile, settings: ReadSettings, expected: Collection[str]) -> Iterator[Row | BadRow]:
    suffix, sample = suffix_of(file.path), file.sample()
    if not sample.strip():
        return iter(())
    if looks_like_json(sample, claimed=suffix in _JSON):
        return json_rows(file)
    layout = find_layout(sample, expected)
    if layout and (suffix in _TABLE or (layout.recognised and (len(layout.names) > 1 or suffix not in _TEXT))):
        return table_rows(file, layout)
    return json_rows(file) if suffix in _JSON else text_rows(file, settings.text_rows)

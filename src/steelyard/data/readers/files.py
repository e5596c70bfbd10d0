"""Chooses the reader for a file. Its content counts for more than its name."""

import csv
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

from steelyard.data.readers.arrow_files import arrow_rows, is_arrow, is_parquet
from steelyard.data.readers.csv_files import csv_rows, find_layout, is_table_and_not_prose
from steelyard.data.readers.decoding import TextFile, check_expansion, first_bytes
from steelyard.data.readers.json_files import json_rows, looks_like_json
from steelyard.data.readers.text_files import text_rows
from steelyard.data.readers.xlsx_files import is_workbook, xlsx_rows
from steelyard.data.rows.fields import BadRow, Row
from steelyard.errors import SteelyardError, first_line
from steelyard.logging import warn_once
from steelyard.settings.data import ReadSettings

_JSON = (".jsonl", ".ndjson", ".json")
_TSV = (".tsv", ".tab")
_TEXT = (".txt", ".text")
DATA_SUFFIXES = (*_JSON, ".csv", *_TSV, *_TEXT, ".parquet")
# If a folder has other data too, these are probably its original or its cache, and not more data.
OTHER_DATA_SUFFIXES = (".xlsx", ".arrow", ".feather")
TABLE_SUFFIXES = (".csv", *_TSV, ".parquet", *OTHER_DATA_SUFFIXES)
_OTHER_KINDS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an old Office file. Save it as CSV or .xlsx",
    b"%PDF-": "a PDF. Extract its text",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def file_rows(path: Path, settings: ReadSettings, expected: Collection[str]) -> Iterator[Row | BadRow]:
    """Yields a file's rows. `expected` are plain names of columns, by which a table's header is found."""
    try:
        check_expansion(path)
        start = first_bytes(path, 32)
        if start.startswith(b"PK") and is_workbook(path):
            yield from xlsx_rows(path, settings, expected)
            return
        for signature, kind in _OTHER_KINDS.items():
            if start.startswith(signature):
                raise SteelyardError(f"{path} is {kind}.")
        if is_parquet(start, suffix_of(path)) or is_arrow(start):
            yield from arrow_rows(path)
        else:
            yield from _text_file_rows(TextFile(path, settings.encoding), settings, expected)
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, UnicodeError, csv.Error) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise SteelyardError(f"{path} cannot be read ({reason}). Check that the file is whole.") from None


def _text_file_rows(file: TextFile, settings: ReadSettings, expected: Collection[str]) -> Iterator[Row | BadRow]:
    suffix = suffix_of(file.path)
    sample = file.sample()
    if not sample.strip():
        return iter(())
    if looks_like_json(sample, claimed=suffix in _JSON):
        if settings.columns:
            warn_once(f"columns does not apply to {file.path}, which is JSON.")
        return json_rows(file)
    if layout := find_layout(sample, expected, settings.columns, is_tsv=suffix in _TSV):
        is_table = layout.header.recognised > 0
        if suffix in _TEXT:
            is_table = is_table_and_not_prose(layout)
        if is_table or settings.columns or suffix in (".csv", *_TSV):
            return csv_rows(file, layout, expected)
    return json_rows(file) if suffix in _JSON else text_rows(file, settings.text_rows)

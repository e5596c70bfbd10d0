"""Excel workbooks. A cell gives its value as text, as in a CSV file."""

import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing
from datetime import datetime, time
from itertools import chain, islice
from pathlib import Path
from typing import Any

from steelyard.data.readers.decoding import check_unpacked_size
from steelyard.data.readers.tables import (
    SAMPLE_ROWS,
    Record,
    TableReader,
    could_be_names,
    find_header,
    given_header,
    guessed_header,
    trimmed,
    warn_of_titles,
)
from steelyard.data.rows.fields import BadRow, Row, shown
from steelyard.errors import SteelyardError, first_line
from steelyard.logging import warn
from steelyard.settings.data import ReadSettings


def is_workbook(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return "xl/workbook.xml" in archive.namelist()


def xlsx_rows(path: Path, settings: ReadSettings, expected: Collection[str]) -> Iterator[Row | BadRow]:
    records = _records(path, settings.subset)
    sample = list(islice(records, SAMPLE_ROWS))
    if not sample:
        return
    header = given_header(sample, settings.columns) if settings.columns else find_header(sample, expected)
    if not header.recognised and not could_be_names(header.names):
        header = guessed_header(sample, expected, path)
    warn_of_titles([" ".join(cells) for line, cells in sample if line < header.line], path)
    first_row = header.line + 1 if header.is_in_file else header.line

    def padded_records() -> Iterator[tuple[str, list[str]]]:
        for line, cells in chain(sample, records):
            if line >= first_row:
                yield f"{path}, line {line}", cells + [""] * (len(header.names) - len(cells))

    yield from TableReader(header, path, None).rows(padded_records())


def _records(path: Path, sheet_name: str | None) -> Iterator[Record]:
    """Yields the rows of one sheet that are not empty."""
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            check_unpacked_size(path, path.stat().st_size, sum(part.file_size for part in archive.infolist()))
        with path.open("rb") as file, closing(load_workbook(file, read_only=True, data_only=True)) as workbook:
            sheet = _sheet(workbook.worksheets, sheet_name, path)
            sheet.reset_dimensions()  # Some programs save a wrong size.
            for line, values in enumerate(sheet.iter_rows(values_only=True), start=1):
                cells = trimmed(list(map(_text, values)))
                if cells:
                    yield line, cells
    except SteelyardError:
        raise
    except Exception as error:  # zip, XML and openpyxl each have exceptions of their own
        raise SteelyardError(f"{path} cannot be read ({first_line(error)}). Check that it is whole.") from None


def _sheet(sheets: list[Any], name: str | None, path: Path) -> Any:
    titles = [sheet.title for sheet in sheets]
    if name is not None:
        if name not in titles:
            raise SteelyardError(f"{path} has no sheet {name!r}. Set subset to one of: {', '.join(titles)}.")
        return sheets[titles.index(name)]
    filled = [sheet for sheet in sheets if any(map(any, sheet.iter_rows(values_only=True)))] or sheets
    if len(filled) > 1:
        others = shown([sheet.title for sheet in filled[1:]])
        warn(f"{path}: only the sheet {filled[0].title!r} is read, and not {others}. To choose one, set subset.")
    return filled[0]


def _text(value: Any) -> str:
    from openpyxl.utils.escape import unescape

    if value is None or isinstance(value, str):
        return unescape(value or "").replace("\r\n", "\n")
    if isinstance(value, datetime):
        is_midnight = value.time() == time()
        return value.date().isoformat() if is_midnight else value.isoformat()
    if isinstance(value, float):
        return f"{value:.15g}"  # Excel shows 15 digits, which hides the rounding errors of its sums.
    return str(value).lower()

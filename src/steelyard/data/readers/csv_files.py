"""Reads CSV and TSV files as spreadsheets and people save them, and finds their delimiter and their quoting."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from steelyard.data.readers.decoding import TextFile
from steelyard.data.readers.tables import (
    SAMPLE_ROWS,
    Header,
    Record,
    TableReader,
    could_be_names,
    find_header,
    given_header,
    guessed_header,
    trimmed,
    usual_width,
    warn_of_titles,
)
from steelyard.data.rows.fields import MAX_ROW_CHARACTERS, BadRow, Row


@dataclass(frozen=True)
class CsvLayout:
    delimiter: str
    padded: bool  # whether a space follows each delimiter
    header: Header
    records: list[Record]  # the first few


def find_layout(sample: str, expected: Collection[str], columns: list[str] | None, *, is_tsv: bool) -> CsvLayout | None:
    """Finds the delimiter and the header that give the most expected names, or else the most rows of equal width."""
    stated = re.match(r'"?sep=(.)"?\n', sample)  # Excel's way to state the delimiter
    delimiters = "\t,;|" if is_tsv else ",\t;|"  # On a tie, the first one wins.
    if stated:
        delimiters = stated.group(1)
    lines = [f"{line}\n" for line in sample.split("\n")]
    layouts = []
    for delimiter in delimiters:
        records = []
        for line, cells in islice(_records(lines, delimiter=delimiter), SAMPLE_ROWS):
            if isinstance(cells, list) and trimmed(cells) and not (stated and line == 1):
                records.append((line, trimmed(cells)))
        if records:
            layouts.append(_layout(delimiter, records, expected, columns))
    if not layouts:
        return None
    if columns:
        return max(layouts, key=lambda layout: sum(len(cells) == len(columns) for _, cells in layout.records))
    best = max(layouts, key=_rank)
    has_names = best.header.line == 1 and could_be_names(best.header.names) and not best.padded
    if is_tsv and not best.header.recognised and not has_names:
        return layouts[0]  # Use tabs. The commas are part of the file's sentences.
    return best


def _layout(delimiter: str, records: list[Record], expected: Collection[str], columns: list[str] | None) -> CsvLayout:
    if columns:
        return CsvLayout(delimiter, False, given_header(records, columns), records)
    header = find_header(records, expected)
    cells = dict(records)[header.line]
    padded = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
    if padded:
        header = replace(header, names=[name.strip('"') for name in header.names])
    return CsvLayout(delimiter, padded, header, records)


def _rank(layout: CsvLayout) -> tuple[int, bool, int]:
    """Scores a layout. A header of one name says nothing of the delimiter, so the file's extension decides."""
    width, even_rows = usual_width(layout.records)
    has_several = len(layout.header.names) > 1
    if not has_several or width <= 1:
        even_rows = 0
    return layout.header.recognised, has_several, even_rows


def is_table_and_not_prose(layout: CsvLayout) -> bool:
    """Whether a `.txt` file is a table. Prose with commas may happen to contain the name of a column."""
    header = layout.header
    if not header.recognised or len(header.names) < 2:
        return False
    if header.recognised > 1 or layout.delimiter == "\t":
        return True
    is_even = all(len(cells) <= len(header.names) for _, cells in layout.records)
    return header.line == layout.records[0][0] and could_be_names(header.names) and is_even and not layout.padded


def csv_rows(file: TextFile, layout: CsvLayout, expected: Collection[str]) -> Iterator[Row | BadRow]:
    header = layout.header
    if not header.recognised and not could_be_names(header.names):
        header = guessed_header(layout.records, expected, file.path)
        layout = replace(layout, padded=False, header=header)
    above = (line.strip(f" \n{layout.delimiter}") for line in islice(file.lines(), header.line - 1))
    warn_of_titles([line for line in above if line and not line.strip('"').startswith("sep=")], file.path)
    dialect: dict[str, Any] = {"delimiter": layout.delimiter, "skipinitialspace": layout.padded}
    if layout.delimiter == "\t" and _is_unquoted(file, header):
        dialect["quoting"] = csv.QUOTE_NONE
    reader = TableReader(header, file.path, layout.delimiter)
    last_line = ""

    def lines() -> Iterator[str]:
        nonlocal last_line
        for last_line in islice(file.lines(), header.line - 1, None):  # noqa: UP028
            yield last_line

    def checked(cells: list[str] | str) -> list[str] | str:
        if isinstance(cells, str):
            return cells
        # Some programs leave out a row's empty last cells. If this one has not done so, a short row was cut off.
        is_short = 0 < len(trimmed(cells)) <= len(cells) < len(header.names)
        if is_short and not last_line.endswith("\n") and not reader.short_rows:
            return (
                f"the file ends after {len(cells)} of this row's {len(header.names)} cells, so it seems to be cut off. "
                "Copy it again; or if it is whole, end it with a line break."
            )
        return file.undecodable("".join(cells)) or cells

    header_records = 1 if header.is_in_file else 0
    records = islice(_records(lines(), **dialect), header_records, None)
    yield from reader.rows((file.place(header.line - 1 + line), checked(cells)) for line, cells in records)


def _is_unquoted(file: TextFile, header: Header) -> bool:
    """Whether a TSV file has no quoting. Then a cell may begin with a quote that is never closed."""

    def body() -> Iterator[str]:
        return islice(file.lines(), header.line - 1, None)

    one_row_a_line = len({line.count("\t") for line in body() if line.strip()}) == 1
    if not one_row_a_line:
        return False
    for _, cells in _records(body(), delimiter="\t"):
        if isinstance(cells, str):  # The quotes do not pair up.
            return True
        if len(header.names) > 1 and any("\n" in cell for cell in cells):  # A quote would swallow the next row.
            return True
    return False


def _records(lines: Iterable[str], **dialect: Any) -> Iterator[tuple[int, list[str] | str]]:
    """Yields each record's first line, with its cells or with an error message."""
    reader = csv.reader(lines, strict=True, **dialect)
    while True:
        line = reader.line_num + 1
        limit = csv.field_size_limit(MAX_ROW_CHARACTERS)  # The limit is global, so it is restored below.
        record: list[str] | str | None
        try:
            record = next(reader, None)
        except csv.Error as error:
            record = f"its quotes do not pair up ({error}). Double a quote that is inside a quoted cell."
        finally:
            csv.field_size_limit(limit)
        if record is None:
            return
        yield line, record

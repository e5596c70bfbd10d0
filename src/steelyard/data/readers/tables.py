"""Finds a table's header and rows in the cells of a CSV file or a spreadsheet. Every cell stays a string."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from string import ascii_uppercase

from steelyard.data.rows.fields import BadRow, Row, RowWarnings, plain_name, shown
from steelyard.data.weights.marks import WEIGHT_KEYS
from steelyard.errors import SteelyardError, counted
from steelyard.logging import refuse_unless_resuming, warn

Record = tuple[int, list[str]]  # a line's number, and its cells
SAMPLE_ROWS = 50
_LONGEST_NAME = 99  # in characters
_POINT_OR_THOUSANDS = re.compile(r"\s*[+-]?[1-9]\d{0,2}\.\d{3}\s*")
_DECIMAL_COMMA = re.compile(r"\s*[^\s.,]*,[^\s.,]*\s*")
_TOTAL = re.compile(r"(?i)\s*((grand |sub-?)?totals?|sum):?\s*")
_NUMBER = re.compile(r"[-+\s\d.,%]*\d[\s%]*")


@dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    recognised: int  # how many of the names are expected ones
    is_in_file: bool = True  # if False, `line` is the line of the first row


def find_header(records: Sequence[Record], expected: Collection[str]) -> Header:
    """Finds the record with the most expected names, or else the first of the usual width."""
    hits = []
    for _, cells in records:
        hits.append(len([cell for cell in cells if len(cell) <= _LONGEST_NAME and plain_name(cell) in expected]))
    width, _ = usual_width(records)
    first_full = next(index for index, (_, cells) in enumerate(records) if len(cells) >= width)
    # Below the first full record, a header has to look like names. Otherwise it is a row that mentions one.
    for index in range(first_full + 1, len(records)):
        if not could_be_names(records[index][1]):
            hits[index] = 0
    best = hits.index(max(hits)) if any(hits) else first_full
    line, cells = records[best]
    return Header(line, [cell.strip() for cell in cells], hits[best])


def usual_width(records: Sequence[Record]) -> tuple[int, int]:
    """Returns the commonest number of cells, and how many records have it."""
    return Counter(len(cells) for _, cells in records).most_common(1)[0]


def could_be_names(cells: Sequence[str]) -> bool:
    """Whether cells look like names of columns, and not like a row of sentences or numbers."""
    names = [cell for cell in cells if cell]
    if names == [str(number) for number in range(len(names))] and len(names) > 1:  # pandas' default
        return True
    return all(len(name.split()) <= 3 and not re.search(r"[.?!=:,]$|, |^[-+.\d]+$", name) for name in names)


def given_header(records: Sequence[Record], columns: list[str]) -> Header:
    line, cells = records[0]
    is_in_file = list(map(plain_name, cells)) == list(map(plain_name, columns))
    return Header(line, columns, len(columns), is_in_file)


def guessed_header(records: Sequence[Record], expected: Collection[str], path: Path) -> Header:
    """Guesses the column names of a table that has no header."""
    width = max(len(cells) for _, cells in records)
    names = [f"column {number}" for number in range(1, width + 1)]
    if any(plain_name(name) in expected for name in names):
        return Header(records[0][0], names, 0, is_in_file=False)
    letters = list(ascii_uppercase[: max(width - 2, 0)])
    if len(letters) > 1 and all(cells[-1].strip() in letters for _, cells in records):  # as MMLU is published
        names = ["question", *letters, "answer"]
    elif width <= 2 and all(len(cells) == width for _, cells in records):
        names = ["text"] if width == 1 else ["prompt", "completion"]
    warn(f"{path} seems to have no header, so its columns are read as {', '.join(names)}. To name them, set columns.")
    return Header(records[0][0], names, 0, is_in_file=False)


class TableReader:
    """Makes rows of the records below a header. `delimiter` is None for a spreadsheet."""

    def __init__(self, header: Header, path: Path, delimiter: str | None) -> None:
        self._header = header
        self._delimiter = delimiter
        self._names = [name or f"column {number}" for number, name in enumerate(header.names, start=1)]
        for name, count in Counter(self._names).items():
            if count > 1:
                raise SteelyardError(f"{path}, line {header.line}: two columns are named {name!r}. Rename one.")
        self._weight_columns = [name for name in self._names if plain_name(name) in WEIGHT_KEYS]
        # For "," and ".", the first weight that uses the mark. A point counts only if it could mark thousands.
        self._decimal_marks: dict[str, str] = {}
        self._warnings = RowWarnings()
        self.short_rows = 0

    def rows(self, records: Iterable[tuple[str, list[str] | str]]) -> Iterator[Row | BadRow]:
        """Makes rows from records. Each is a place, with its cells or with an error message."""
        above: list[str] = []
        for place, cells in records:
            self._warnings.place = place
            if isinstance(cells, str):
                yield BadRow(cells, place)
            elif [cell.strip() for cell in trimmed(cells)] == self._header.names:
                warn(f"{place} repeats the header, and is not read as a row.")
            elif _is_row_of_totals(cells, above):
                warn(f"{place} holds totals, and is not read as a row.")
            elif trimmed(cells):
                above = cells
                yield self._row(cells, place)
        self._warnings.emit()

    def _row(self, cells: list[str], place: str) -> Row | BadRow:
        names = self._names
        if len(trimmed(cells)) > len(names):
            problem = f"it has {len(trimmed(cells))} cells for {counted(len(names), 'column')}."
            if self._delimiter is None:
                return BadRow(f"{problem} Name every column.", place)
            return BadRow(f"{problem} Put double quotes around a cell that holds {self._delimiter!r}.", place)
        if len(cells) < len(names) / 2 or (len(cells) == 1 and len(names) > 1):
            problem = f"it has {counted(len(cells), 'cell')} for {len(names)} columns."
            return BadRow(f"{problem} Remove it, or put double quotes around a cell that spans lines.", place)
        if len(cells) < len(names):
            self.short_rows += 1
            self._warnings.add("A row has fewer cells than the header, and the rest count as empty. Is it cut off?")
        fields = dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))
        for name in self._weight_columns:
            # Where semicolons separate cells, commas mark decimals, and points may mark thousands.
            if self._delimiter == ";" and _POINT_OR_THOUSANDS.fullmatch(fields[name]):
                problem = f"{name} is {shown(fields[name])}, whose point may mark decimals or thousands."
                return BadRow(f"{problem} Write it with a decimal comma, or as plain digits.", place)
            if self._delimiter != ";":
                self._check_decimal_mark(name, fields[name], place)
            elif _DECIMAL_COMMA.fullmatch(fields[name]):
                fields[name] = fields[name].replace(",", ".")
        return Row(fields, place)

    def _check_decimal_mark(self, name: str, weight: str, place: str) -> None:
        has_point = _POINT_OR_THOUSANDS.fullmatch(weight)
        mark = "." if has_point else ","
        if mark in self._decimal_marks or not (has_point or re.search(r"\d,\d", weight)):
            return
        self._decimal_marks[mark] = f"{shown(weight)} ({place})"
        if len(self._decimal_marks) == 2:
            comma = self._decimal_marks[","]
            point = self._decimal_marks["."]
            problem = f"{name} has a decimal comma in {comma}, so the point in {point} may mark decimals or thousands."
            refuse_unless_resuming(SteelyardError(f"{problem} Use one decimal mark throughout."))


def _is_row_of_totals(cells: list[str], above: list[str]) -> bool:
    """Whether a row is the word "Total" and numbers, and is empty in a column in which the row `above` has text."""
    filled = (cell for cell in cells if cell.strip())
    if not _TOTAL.fullmatch(next(filled, "")):
        return False
    others = list(filled)
    above_gaps = []
    for upper, cell in zip_longest(above, cells, fillvalue=""):
        if upper.strip() and not cell.strip():
            above_gaps.append(upper)
    return bool(others) and all(map(_NUMBER.fullmatch, others)) and not all(map(_NUMBER.fullmatch, above_gaps))


def warn_of_titles(titles: Sequence[str], path: Path) -> None:
    if titles:
        warn(f"{path}: {counted(len(titles), 'line')} above the header not read, from {shown(titles[0])}.")


def trimmed(cells: list[str]) -> list[str]:
    """Drops the blank cells that spreadsheets leave at the end."""
    end = len(cells)
    while end and not cells[end - 1].strip(" \t\xa0\x1a"):
        end -= 1
    return cells[:end]

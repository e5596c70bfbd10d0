"""CSV and TSV as spreadsheets and people save them. Every cell stays a string."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from steelyard.data.files.decoding import TextFile
from steelyard.data.rows import MAX_ROW_CHARACTERS, BadRow, Row, plain_name, shown
from steelyard.errors import SteelyardError, counted
from steelyard.notices import notice

_DELIMITERS = ",\t;|"
_SAMPLE_ROWS = 50


@dataclass(frozen=True)
class Layout:
    delimiter: str
    padded: bool  # whether a space follows each delimiter
    lines_above: int
    names: list[str]
    recognised: int  # how many of the names are expected ones


def find_layout(sample: str, expected: Collection[str]) -> Layout | None:
    """The delimiter and the header that give the most expected names, or else the most even rows."""
    stated = re.match(r'"?sep=(.)"?\n', sample)
    lines = sample.split("\n")
    candidates = []
    for delimiter in stated.group(1) if stated else _DELIMITERS:
        parsed = islice(_records((f"{line}\n" for line in lines), delimiter=delimiter), _SAMPLE_ROWS)
        records = [(line, _trimmed(cells)) for line, cells in parsed if isinstance(cells, list)]
        records = [(line, cells) for line, cells in records if cells and not (stated and line == 1)]
        if not records:
            continue
        hits = [sum(plain_name(cell) in expected for cell in cells if len(cell) < 100) for _, cells in records]
        width, even = Counter(len(cells) for _, cells in records).most_common(1)[0]
        first_full = next(i for i, (_, cells) in enumerate(records) if len(cells) >= width)
        header = hits.index(max(hits)) if any(hits) else first_full
        line, names = records[header]
        padded = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
        names = [name.strip().strip('"') if padded else name.strip() for name in names]
        layout = Layout(delimiter, padded, line - 1, names, hits[header])
        candidates.append(((hits[header], len(names) > 1, even * (width > 1)), layout))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def table_rows(file: TextFile, layout: Layout) -> Iterator[Row | BadRow]:
    names = [name or f"column {number}" for number, name in enumerate(layout.names, start=1)]
    for name, count in Counter(names).items():
        if count > 1:
            raise SteelyardError(f"{file.place(layout.lines_above + 1)}: two columns are named {name!r}. Rename one.")
    above = [line.strip(f" \n{layout.delimiter}") for line in islice(file.lines(), layout.lines_above)]
    if titles := [line for line in above if line and not line.strip('"').startswith("sep=")]:
        notice(f"{file.path}: {counted(len(titles), 'line')} above the header not read, from {shown(titles[0])}.")
    dialect: dict[str, Any] = {"delimiter": layout.delimiter, "skipinitialspace": layout.padded}
    if layout.delimiter == "\t" and _is_unquoted(file, layout):
        dialect["quoting"] = csv.QUOTE_NONE
    records = _records(islice(file.lines(), layout.lines_above, None), **dialect)
    next(records)
    for line, cells in records:
        place = file.place(layout.lines_above + line)
        if isinstance(cells, str):
            yield BadRow(cells, place)
        elif [cell.strip() for cell in _trimmed(cells)] == layout.names:
            notice(f"{place} repeats the header, and is not read as a row.")
        elif _trimmed(cells):
            yield _row(cells, names, layout.delimiter, file, place)


def _row(cells: list[str], names: list[str], delimiter: str, file: TextFile, place: str) -> Row | BadRow:
    if problem := file.undecodable("".join(cells)):
        return BadRow(problem, place)
    if len(_trimmed(cells)) > len(names):
        problem = f"it has {len(_trimmed(cells))} cells for {counted(len(names), 'column')}."
        return BadRow(f"{problem} Put double quotes around a cell that holds {delimiter!r}.", place)
    fields: dict[str, Any] = dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))
    if len(cells) < len(names) / 2 or (len(cells) == 1 and len(names) > 1):
        problem = f"it has {counted(len(cells), 'cell')} for {len(names)} columns."
        return BadRow(f"{problem} Remove it, or put double quotes around a cell that spans lines.", place)
    # Where semicolons separate cells, commas mark decimals, and points may mark thousands.
    for name in (name for name in names if delimiter == ";" and plain_name(name) == "weight"):
        if re.fullmatch(r"\s*[+-]?[1-9]\d{0,2}\.\d{3}\s*", fields[name]):
            problem = f"{name} is {shown(fields[name])}, whose point may mark decimals or thousands."
            return BadRow(f"{problem} Write it with a decimal comma, or as plain digits.", place)
        fields[name] = fields[name].replace(",", ".")
    return Row(fields, place)


def _is_unquoted(file: TextFile, layout: Layout) -> bool:
    """Some TSV files do not quote: there a cell may begin with a quote that it does not end with."""

    def body() -> Iterator[str]:
        return islice(file.lines(), layout.lines_above, None)

    one_row_a_line = len({line.count("\t") for line in body() if line.strip()}) == 1
    return one_row_a_line and any(
        isinstance(cells, str) or (any("\n" in cell for cell in cells) and len(layout.names) > 1)
        for _, cells in _records(body(), delimiter="\t")
    )


def _records(lines: Iterable[str], **dialect: Any) -> Iterator[tuple[int, list[str] | str]]:
    """Each record's first line, with its cells or with a complaint."""
    reader = csv.reader(lines, strict=True, **dialect)
    while True:
        line = reader.line_num + 1
        limit = csv.field_size_limit(MAX_ROW_CHARACTERS)  # one for the whole process, so only borrowed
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


def _trimmed(cells: list[str]) -> list[str]:
    """Without the blank cells that spreadsheets leave at the end."""
    end = len(cells)
    while end and not cells[end - 1].strip(" \t\xa0\x1a"):
        end -= 1
    return cells[:end]

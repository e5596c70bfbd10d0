"""Reads plain text as rows."""

from collections.abc import Iterator
from itertools import groupby

from steelyard.data.readers.decoding import TextFile
from steelyard.data.rows.fields import MAX_ROW_CHARACTERS, TOO_LONG, BadRow, Row
from steelyard.errors import SteelyardError


def text_rows(file: TextFile, unit: str) -> Iterator[Row | BadRow]:
    """Yields a row of `text` for each line or paragraph that is not blank, or one for the file."""

    def group_of(numbered: tuple[int, str]) -> int:
        number, line = numbered
        return {"line": number, "paragraph": bool(line.strip()), "file": 0}[unit]

    for _, group in groupby(enumerate(file.lines(), start=1), key=group_of):
        lines = []
        length = 0
        place = ""
        for number, line in group:
            place = place or file.place(number)
            lines.append(line)
            length += len(line)
            if length > MAX_ROW_CHARACTERS + 1:
                raise SteelyardError(f"{place}: the {unit} has {TOO_LONG}")
        text = "".join(lines).rstrip("\n")
        if text.strip():
            problem = file.undecodable(text)
            yield BadRow(problem, place) if problem else Row({"text": text}, place)

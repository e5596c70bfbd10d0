"""Plain text."""

from collections.abc import Iterator
from itertools import groupby

from steelyard.data.files.decoding import TextFile
from steelyard.data.rows import BadRow, Row


def text_rows(file: TextFile, unit: str) -> Iterator[Row | BadRow]:
    """A row of `text` for each line or paragraph that is not blank, or one for the file."""

    def group_of(numbered: tuple[int, str]) -> int:
        number, line = numbered
        return {"line": number, "paragraph": bool(line.strip()), "file": 0}[unit]

    for _, group in groupby(enumerate(file.lines(), start=1), key=group_of):
        numbers, lines = zip(*group, strict=True)
        text, place = "".join(lines).rstrip("\n"), file.place(numbers[0])
        if text.strip():
            yield (BadRow(problem, place) if (problem := file.undecodable(text)) else Row({"text": text}, place))

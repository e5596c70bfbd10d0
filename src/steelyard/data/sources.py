"""Whatever a user gives as data, as a stream of rows."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from steelyard.data.rows import BadRow, Row, shown
from steelyard.errors import SteelyardError


def read_rows(data: Any) -> Iterator[Row | BadRow]:
    if isinstance(data, str | os.PathLike):
        if not Path(data).is_file():
            raise SteelyardError(f"{data}: there is no such file. Check the path.")
        return _json_lines(Path(data))
    if not isinstance(data, Iterable) or isinstance(data, Mapping):
        raise SteelyardError(
            f"Data of type {type(data).__name__} cannot be read. Give a path or a list of dicts."
        )
    return (_row(item, f"row {index}") for index, item in enumerate(data))


def _row(item: Any, place: str) -> Row | BadRow:
    if isinstance(item, Mapping):
        return Row(dict(item), place)
    return BadRow(f'the row is {shown(item)}. Give an object such as {{"text": "..."}}.', place)


def _json_lines(path: Path) -> Iterator[Row | BadRow]:
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if line.strip():
                try:
                    yield _row(json.loads(line), f"{path}, line {number}")
                except ValueError as error:
                    yield BadRow(f"this is not JSON ({error}).", f"{path}, line {number}")

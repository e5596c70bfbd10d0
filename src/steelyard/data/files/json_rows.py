"""JSON Lines, and JSON documents that hold rows."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from steelyard.data.files.decoding import TextFile
from steelyard.data.rows import MAX_NESTING, MAX_ROW_CHARACTERS, TOO_LONG, BadRow, Row, RowError, row_of, shown
from steelyard.errors import SteelyardError
from steelyard.notices import notice

_TOO_DEEP = f"it is nested deeper than {MAX_NESTING} levels, the limit. Flatten it."
_WRAPPER_KEYS = ("data", "rows", "train", "examples", "records", "items")
_BETWEEN_ROWS = re.compile(r"[\s,]*")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((repeated, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise RowError(f"the field {shown(repeated)} is given twice. Remove one.")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


def looks_like_json(sample: str, *, claimed: bool) -> bool:
    """`claimed` is whether the file's name says so."""
    return bool(re.match(r"\s*[\[{]" if claimed else r'\s*(\[\s*)?\{\s*"', sample))


def json_rows(file: TextFile) -> Iterator[Row | BadRow]:
    return _line_rows(file) if _has_a_row_a_line(file) else _document_rows(file)


def _has_a_row_a_line(file: TextFile) -> bool:
    """Judged by the first two lines, of which the first may be broken."""
    with file.open() as text:
        lines = (line.lstrip("\ufeff") for line in iter(lambda: text.readline(MAX_ROW_CHARACTERS), ""))
        first, second = [*islice(filter(str.strip, lines), 2), "", ""][:2]
    if not second or not first.endswith("\n"):
        return False
    first = first.strip().rstrip(",")
    if first.startswith("["):
        return first.endswith("]")
    return first.endswith("}") or not first.startswith("{") or (second.startswith("{") and not first.endswith("["))


def _line_rows(file: TextFile) -> Iterator[Row | BadRow]:
    for number, line in enumerate(file.lines(), start=1):
        if not (text := line.strip().rstrip(",\x1a")):
            continue
        try:
            yield _checked(_DECODER.decode(text), text, file, number)
        except (ValueError, RecursionError) as error:
            yield BadRow(_complaint(error), file.place(number))


def _document_rows(file: TextFile) -> Iterator[Row | BadRow]:
    """An array of rows, objects one after another, or an object around an array. It is read whole."""
    with file.open() as stream:
        text = stream.read().lstrip("\ufeff")
    position = len(text) - len(text.lstrip())
    in_array = text.startswith("[", position)
    position += in_array
    line, counted, items = 1, 0, 0
    while (position := _BETWEEN_ROWS.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        if in_array and text[position] == "]" and not text[position + 1 :].strip():
            return
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, stop = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise SteelyardError(f"{file.place(getattr(error, 'lineno', line))}: {_complaint(error)}") from None
        alone = not in_array and not items and not text[stop:].strip()
        if alone and (inner := _wrapped_rows(value, file)) is not None:
            yield from (_checked(item, "", file, line, index) for index, item in enumerate(inner))
        else:
            yield _checked(value, text[position:stop], file, line, items if in_array and line == 1 else None)
        position, items = stop, items + 1
    if in_array:
        raise SteelyardError(f"{file.path}: the array is never closed. Check that the file is whole.")


def _wrapped_rows(document: Any, file: TextFile) -> list[Any] | None:
    """The rows of `{"data": [...]}`, or of columns as pandas writes them."""
    if not isinstance(document, dict) or not document:
        return None
    keys = [key for key in _WRAPPER_KEYS if isinstance(document.get(key), list)]
    if len(keys) == 1 and all(isinstance(item, dict) for item in document[keys[0]]):
        if len(document) > 1:
            notice(f"{file.path}: only {keys[0]!r} is read of {shown(list(document))}.")
        return document[keys[0]]
    columns = list(document.values())
    if all(isinstance(c, dict) and c.keys() == columns[0].keys() and all(map(str.isdecimal, c)) for c in columns):
        return [{name: column[row] for name, column in document.items()} for row in columns[0]]
    return None


def _checked(value: Any, source: str, file: TextFile, line: int, index: int | None = None) -> Row | BadRow:
    place = file.place(line) if index is None else f"{file.path}, item {index}"
    if len(source) > MAX_ROW_CHARACTERS:
        return BadRow(f"it has {TOO_LONG}", place)
    if (not source or source.count("[") + source.count("{") > MAX_NESTING) and _too_deep(value):
        return BadRow(_TOO_DEEP, place)
    return BadRow(problem, place) if (problem := file.undecodable(source)) else row_of(value, place)


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)]
    return True


def _complaint(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    if isinstance(error, json.JSONDecodeError):
        return (
            f"this is not JSON ({error.msg.removesuffix(' at')} at column {error.colno}). Check its quotes and commas."
        )
    return str(error)

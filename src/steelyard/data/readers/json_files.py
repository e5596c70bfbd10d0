"""JSON Lines, and JSON documents that hold rows."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import IO, Any

from steelyard.data.readers.decoding import TextFile
from steelyard.data.rows.fields import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    BadRow,
    Row,
    RowError,
    is_message_list,
    plain_name,
    row_of,
    shown,
)
from steelyard.errors import SteelyardError
from steelyard.logging import warn

_TOO_DEEP = f"it is nested deeper than {MAX_NESTING} levels, the limit. Flatten it."
_WRAPPER_KEYS = ("data", "rows", "train", "examples", "records", "items")
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_MAX_OBJECT_CHARACTERS = 2**30
_MAX_CONTAINERS = 10_000_000
_NEAR_THE_END = 16  # An error within this many characters of the buffer's end may be a value that continues after it.


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((repeated, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise RowError(f"the field {shown(repeated)} is given twice. Remove one.")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


def looks_like_json(sample: str, *, claimed: bool) -> bool:
    """Whether text begins as JSON does. `claimed` is whether the file's name says so."""
    pattern = r"\s*[\[{]" if claimed else r'\s*(\[\s*){0,2}\{\s*"'
    return bool(re.match(pattern, sample))


def json_rows(file: TextFile) -> Iterator[Row | BadRow]:
    return _line_rows(file) if _is_json_lines(file) else _document_rows(file)


def _is_json_lines(file: TextFile) -> bool:
    """Decides from its first two lines whether a file is JSON Lines. The first line may be broken."""
    with file.open() as text:
        lines = (line.lstrip("\ufeff") for line in iter(lambda: text.readline(MAX_ROW_CHARACTERS), ""))
        filled_lines = filter(str.strip, lines)
        first = next(filled_lines, "")
        second = next(filled_lines, "")
    if not second and ".jsonl" in file.path.suffixes and first.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):  # The only line is either one chat or an array of rows.
            items = json.loads(first)
            return is_message_list(items) and any(message.get("role") == "assistant" for message in items)
    if not second or not first.endswith("\n"):
        return False
    first = first.strip().rstrip(",")
    if first.startswith("["):
        return first.endswith("]")
    return first.endswith("}") or not first.startswith("{") or (second.startswith("{") and not first.endswith("["))


def _line_rows(file: TextFile) -> Iterator[Row | BadRow]:
    for number, line in enumerate(file.lines(), start=1):
        text = line.strip().rstrip(",\x1a")
        if not text:
            continue
        try:
            yield _checked(_DECODER.decode(text), text, file, number)
        except (ValueError, RecursionError) as error:
            yield BadRow(_error_message(error), file.place(number))


class _Buffer:
    """A long document. From `position` on, it keeps enough text in memory for the longest row that is allowed."""

    def __init__(self, stream: IO[str]) -> None:
        self.stream = stream
        self.text = ""
        self.position = 0
        self.line = 1
        self.ended = False

    def move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def next_character(self) -> str:
        """Skips what lies between rows, and returns the next character. That is empty at the document's end."""
        while True:
            self.move_to(_BETWEEN_ROWS.match(self.text, self.position).end())  # type: ignore[union-attr]
            if self.ended or len(self.text) - self.position > MAX_ROW_CHARACTERS:
                return self.text[self.position : self.position + 1]
            self.extend(MAX_ROW_CHARACTERS // 4)

    def extend(self, count: int) -> None:
        more = self.stream.read(count)
        self.text = self.text[self.position :] + more
        self.position = 0
        self.ended = len(more) < count

    def cut_short(self, error: Exception) -> bool:
        """Whether parsing failed because the value runs past the buffer."""
        if self.ended or not isinstance(error, json.JSONDecodeError):
            return False
        return error.pos > len(self.text) - _NEAR_THE_END or error.msg.startswith("Unterminated string")


def _document_rows(file: TextFile) -> Iterator[Row | BadRow]:
    """Reads an array of rows, objects one after another, or one object around the rows."""
    with file.open() as stream:
        buffer = _Buffer(stream)
        in_array = buffer.next_character() == "["
        if in_array:
            buffer.position += 1
        for index in count():
            character = buffer.next_character()
            if not character and in_array:
                raise SteelyardError(f"{file.path}: the array is never closed. Check that the file is whole.")
            if not character:
                return
            if in_array and character == "]" and not buffer.text[buffer.position + 1 :].strip():
                return
            line = buffer.line
            may_hold_rows = not in_array and index == 0
            value, text = _next_value(buffer, file, may_hold_rows=may_hold_rows)
            rows = None
            if may_hold_rows and not buffer.next_character():
                rows = _wrapped_rows(value, file)
            if rows is not None:
                for number, item in enumerate(rows):
                    yield _checked(item, "", file, line, number)
            elif in_array and line == 1:  # If the array is all on one line, the index says more than the line.
                yield _checked(value, text, file, line, index)
            else:
                yield _checked(value, text, file, line)


def _next_value(buffer: _Buffer, file: TextFile, *, may_hold_rows: bool) -> tuple[Any, str]:
    """Returns the value at the buffer's position, and its text. An object around the rows has to be read whole."""
    try:
        value, stop = _DECODER.raw_decode(buffer.text, buffer.position)
    except (ValueError, RecursionError) as error:
        if not buffer.cut_short(error):
            line = buffer.line + buffer.text.count("\n", buffer.position, getattr(error, "pos", 0))
            raise SteelyardError(f"{file.place(line)}: {_error_message(error)}") from None
        if not may_hold_rows:
            raise SteelyardError(f"{file.place(buffer.line)}: the row has {TOO_LONG}") from None
        buffer.extend(_MAX_OBJECT_CHARACTERS)
        if not buffer.ended or buffer.text.count("[") + buffer.text.count("{") > _MAX_CONTAINERS:
            raise SteelyardError(
                f"{file.path} is one object of over {_MAX_OBJECT_CHARACTERS:,} characters or {_MAX_CONTAINERS:,} "
                "lists and objects, the limit. Save it as JSON Lines, with each row on a line of its own."
            ) from None
        return _next_value(buffer, file, may_hold_rows=False)
    text = buffer.text[buffer.position : stop]
    buffer.move_to(stop)
    return value, text


def _wrapped_rows(document: Any, file: TextFile) -> list[Any] | None:
    """Returns the rows of `{"data": [...]}`, of a list for each column, or as pandas writes them."""
    if not isinstance(document, dict) or not document:
        return None
    keys = [key for key in _WRAPPER_KEYS if isinstance(document.get(key), list)]
    if len(keys) == 1 and all(isinstance(item, dict) for item in document[keys[0]]):
        if len(document) > 1:
            warn(f"{file.path}: of the keys {shown(list(document))}, only {keys[0]!r} is read.")
        return document[keys[0]]
    values = list(document.values())
    if all(_is_pandas_column(column, values[0]) for column in values):  # pandas' orient="columns"
        return [{name: column[row] for name, column in document.items()} for row in values[0]]
    if all(map(str.isdecimal, document)) and all(isinstance(row, dict) for row in values):  # orient="index"
        return values
    if not all(isinstance(column, list) for column in values) or ".jsonl" in file.path.suffixes:
        return None
    if document.keys() - {"index"} == {"columns", "data"} and all(isinstance(row, list) for row in document["data"]):
        # pandas' orient="split"
        return [dict(zip(map(str, document["columns"]), row, strict=False)) for row in document["data"]]
    if any(_is_one_rows_list(name, items) for name, items in document.items()):
        return None
    if len(set(map(len, values))) > 1:
        warn(f"{file.path} holds lists of different lengths, so it is read as one row, and not as columns.")
        return None
    return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]


def _is_pandas_column(column: Any, first_column: Any) -> bool:
    """Whether a value maps the same row numbers to cells as the first column does."""
    return isinstance(column, dict) and column.keys() == first_column.keys() and all(map(str.isdecimal, column))


def _is_one_rows_list(name: str, items: list[Any]) -> bool:
    """Whether a list is one row's tokens, pieces or messages, and so not a column."""
    if plain_name(name) in ("input_ids", "pieces", "segments", "messages", "conversations"):
        return not all(isinstance(item, list) for item in items)
    return any(isinstance(item, dict) and "role" in item for item in items)


def _checked(value: Any, text: str, file: TextFile, line: int, index: int | None = None) -> Row | BadRow:
    """Makes a row of a parsed value. `text` is its JSON, or is empty if the value was part of a larger one."""
    place = file.place(line) if index is None else f"{file.path}, item {index}"
    if len(text) > MAX_ROW_CHARACTERS:
        return BadRow(f"it has {TOO_LONG}", place)
    may_be_too_deep = not text or text.count("[") + text.count("{") > MAX_NESTING
    if may_be_too_deep and _too_deep(value):
        return BadRow(_TOO_DEEP, place)
    problem = file.undecodable(text)
    return BadRow(problem, place) if problem else row_of(value, place)


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    return True


def _error_message(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    if isinstance(error, json.JSONDecodeError):
        problem = error.msg.removesuffix(" at")
        return f"this is not JSON ({problem} at column {error.colno}). Check its quotes and commas."
    return str(error)

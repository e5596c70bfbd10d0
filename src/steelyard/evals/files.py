"""Evaluated rows on disk."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from steelyard.errors import SteelyardError
from steelyard.json_lines import json_line

# Takes a row's number, and the row with its results.
Sink = Callable[[int, Mapping[str, Any]], None]


def write_rows(rows: Iterable[Mapping[str, Any]], path: Path) -> None:
    """The file appears only once it is whole."""
    partial = path.with_name(f"{path.name}.partial")
    with _writing(path):
        with partial.open("w", encoding="utf-8") as file:
            file.writelines(map(json_line, rows))
        partial.replace(path)


@contextmanager
def rows_so_far(path: Path | None) -> Iterator[Sink | None]:
    """Rows as they come, in a file beside `path` that outlives only a failure."""
    if path is None:
        yield None
        return
    so_far, mode = path.with_name(f"{path.name}.so-far"), "w"

    def add(number: int, row: Mapping[str, Any]) -> None:
        nonlocal mode
        with _writing(so_far), so_far.open(mode, encoding="utf-8") as file:
            file.write(json_line({"row_number": number, **row}))
        mode = "a"

    yield add
    if mode == "a":
        so_far.unlink(missing_ok=True)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise SteelyardError(
            f"out: cannot write {path} ({error.strerror}). Check its space and permissions."
        ) from error

"""Evaluated rows on disk."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from steelyard.fileio import json_line, new_file, write_atomic, writing

# Takes a row's number, and the row with its results.
Sink = Callable[[int, Mapping[str, Any]], None]


def write_rows(rows: Iterable[Mapping[str, Any]], path: Path) -> None:
    """The file appears only once it is whole."""
    write_atomic(path, map(json_line, rows))


@contextmanager
def rows_so_far(path: Path | None) -> Iterator[Sink | None]:
    """Rows as they come, in a file beside `path` that outlives only a failure."""
    if path is None:
        yield None
        return
    so_far = path.with_name(f"{path.name}.so-far")
    file: IO[str] | None = None

    def add(number: int, row: Mapping[str, Any]) -> None:
        nonlocal file
        with writing(so_far.parent):
            if file is None:
                so_far.parent.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(new_file(so_far))
            file.write(json_line({"row_number": number, **row}))
            file.flush()

    with ExitStack() as stack:
        yield add
    if file is not None:
        so_far.unlink(missing_ok=True)

"""Writes evaluated rows to a file, without ever replacing an input or one of the user's own files."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from steelyard.data.readers.files import TABLE_SUFFIXES
from steelyard.data.readers.inputs import first_input_in
from steelyard.errors import SteelyardError
from steelyard.evals.results import Sink
from steelyard.fileio import LEFTOVERS, json_line, new_file, write_atomic, writing
from steelyard.ledger import Ledger

SO_FAR = ".so-far"
_LEDGER = ".results.jsonl"
_OTHER_FORMATS = (*TABLE_SUFFIXES, ".gz")


@dataclass(frozen=True)
class RowsFile:
    """A file for rows with their results. With a `ledger`, a later call can tell that it may be replaced."""

    path: Path
    ledger: Ledger | None = None

    def write(self, rows: Iterable[Mapping[str, Any]]) -> None:
        write = self.ledger.write if self.ledger else write_atomic
        write(self.path, map(json_line, rows))


def results_file(out: str | None, name: str, inputs: Iterable[Path]) -> RowsFile | None:
    """Returns the file of a set in the folder `out`. It may replace only the unedited results of an earlier call."""
    if not out:
        return None
    folder = Path(out).expanduser()
    path = folder / f"{name}.results.jsonl"
    check_no_input(path, inputs)
    ledger = Ledger(folder / _LEDGER)
    if os.path.lexists(path) and not ledger.has(path):
        raise SteelyardError(
            f"out: the results of {name} would replace {path}, which Steelyard has no record of or which was edited. "
            "Move it away, or choose another folder."
        )
    return RowsFile(path, ledger)


def new_rows_file(out: str | None, inputs: Iterable[Path], *, may_be_parquet: bool = False) -> RowsFile | None:
    """Returns the file that the setting `out` names, which must not exist yet."""
    if not out:
        return None
    path = Path(out).expanduser()
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS and not (may_be_parquet and suffix == ".parquet"):
        raise SteelyardError(f"out: the rows are written as JSON Lines, and not as {suffix}. End the name in .jsonl.")
    if os.path.lexists(path):
        raise SteelyardError(f"out: {out} exists. Name a new file.")
    check_no_input(path, inputs)
    return RowsFile(path)


def check_no_input(path: Path, inputs: Iterable[Path]) -> None:
    written = [path.with_name(path.name + suffix) for suffix in ("", SO_FAR, *LEFTOVERS)]
    if lost := first_input_in(written, inputs):
        raise SteelyardError(f"out: writing {path} would replace {lost}, which is an input. Change out.")


@contextmanager
def rows_so_far(path: Path | None) -> Iterator[Sink | None]:
    """Writes rows to `PATH.so-far` as they finish.

    That file is kept only if the block fails. If writing to it is what failed, as on a full disk, it is removed too.
    """
    if path is None:
        yield None
        return
    so_far = path.with_name(path.name + SO_FAR)
    file: IO[str] | None = None

    def close(*, keep: bool) -> None:
        if file is None:
            return
        with suppress(OSError):  # every row was flushed, or else that failure is already being reported
            file.close()
        if not keep:
            so_far.unlink(missing_ok=True)

    def add(number: int, row: Mapping[str, Any]) -> None:
        nonlocal file
        with writing(path):
            try:
                if file is None:
                    so_far.parent.mkdir(parents=True, exist_ok=True)
                    file = new_file(so_far)
                file.write(json_line({"row_number": number, **row}))
                file.flush()
            except OSError:
                close(keep=False)
                raise

    try:
        yield add
    except BaseException:
        close(keep=True)
        raise
    close(keep=False)

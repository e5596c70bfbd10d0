"""Writes scored rows as they come, as JSON Lines or as Parquet."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetWriter

from steelyard.data.readers.arrow_files import column_rows
from steelyard.data.scores.columns import ENTROPIES, LOGPROBS, TOKEN_IDS, TOP_LOGPROBS, TOP_TOKEN_IDS
from steelyard.evals.result_files import SO_FAR
from steelyard.fileio import flush, json_line, new_file, rename, writing

Rows = Sequence[Mapping[str, Any]]
_TYPES = {
    "loss": pa.float64(),
    TOKEN_IDS: pa.list_(pa.int32()),
    LOGPROBS: pa.list_(pa.float32()),
    ENTROPIES: pa.list_(pa.float32()),
    TOP_TOKEN_IDS: pa.list_(pa.list_(pa.int32())),
    TOP_LOGPROBS: pa.list_(pa.list_(pa.float32())),
}


@contextmanager
def score_file(path: Path, given: Rows) -> Iterator[Callable[[Rows], None]]:
    """Yields a function that takes the new columns of the next rows of `given`.

    The file is named `PATH.so-far` until it is complete. After an error or an interrupt, it is still a valid file.
    """
    so_far = path.with_name(path.name + SO_FAR)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file_class = _ParquetFile if path.suffix.lower() == ".parquet" else _JsonLinesFile
        file = file_class(so_far, given)

    def write(scores: Rows) -> None:
        with writing(path):
            file.write(scores)

    with closing(file):
        yield write
    with writing(path):
        flush(so_far)
        rename(so_far, path)


class _JsonLinesFile:
    def __init__(self, path: Path, given: Rows) -> None:
        self._file = new_file(path)
        self._given = iter(given)

    def write(self, scores: Rows) -> None:
        self._file.writelines(json_line({**next(self._given), **columns}) for columns in scores)
        self._file.flush()

    def close(self) -> None:
        with suppress(OSError):  # every row was flushed, or else that failure is already being reported
            self._file.close()


class _ParquetFile:
    def __init__(self, path: Path, given: Rows) -> None:
        path.unlink(missing_ok=True)
        self._path = path
        names = dict.fromkeys(chain.from_iterable(given))
        self._given = {str(name): _column([row.get(name) for row in given]) for name in names}
        self._written = 0
        self._writer: ParquetWriter | None = None

    def write(self, scores: Rows) -> None:
        columns = {name: column.slice(self._written, len(scores)) for name, column in self._given.items()}
        columns |= {name: pa.array([row[name] for row in scores], _TYPES[name]) for name in scores[0]}
        table = pa.table(columns)
        if self._writer is None:
            self._writer = ParquetWriter(self._path, table.schema, compression="zstd", use_dictionary=False)
        self._writer.write_table(table)
        self._written += len(scores)

    def close(self) -> None:
        if self._writer:
            with writing(self._path):
                self._writer.close()


def _column(values: list[Any]) -> pa.Array:
    """Stores values in a type of their own if they read back unchanged from it, and otherwise as JSON text.

    Arrow gives all objects of a column the same keys in one order, which would change a tool call's tokens.
    """
    plain = json.loads(json_line({"values": values}))["values"]
    with suppress(pa.ArrowException, OverflowError):
        column = pa.array(plain)
        (read,) = column_rows([{"values": column.to_pylist()}])
        is_nested = pa.types.is_nested(column.type)
        is_same = not is_nested or json.dumps(read.fields["values"]) == json.dumps(plain)
        if is_same and "struct<>" not in str(column.type):  # Parquet has no empty object
            return column
    return pa.array([each if each is None or isinstance(each, str) else json.dumps(each) for each in plain])

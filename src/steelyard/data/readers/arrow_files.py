"""Rows that were stored in columns: Parquet and Arrow files, and `datasets`."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from steelyard.data.rows.fields import Row
from steelyard.errors import SteelyardError, first_line

BATCH_ROWS = 1000


def is_parquet(start: bytes, suffix: str) -> bool:
    return start.startswith(b"PAR1") and (b"\0" in start or suffix == ".parquet")


def is_arrow(start: bytes) -> bool:
    """Whether bytes begin Arrow's file format, which is also Feather's, or the stream that `datasets` writes."""
    return start.startswith((b"ARROW1\0", b"\xff\xff\xff\xff"))


def arrow_rows(path: Path) -> Iterator[Row]:
    """Yields the rows of a Parquet or an Arrow file."""
    with _opened(path) as (_, batches):
        yield from column_rows(_records(batches), f"{path}, ")


def _records(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """Converts a slice at a time to Python objects, because one batch may be the whole file."""
    for batch in batches:
        for start in range(0, len(batch), BATCH_ROWS):
            yield from batch.slice(start, BATCH_ROWS).to_pylist()


def stored_label_names(path: Path) -> dict[str, list[str]]:
    """Returns the names that `datasets` keeps in a file for its `ClassLabel` columns."""
    with suppress(OSError, KeyError, TypeError, ValueError), _opened(path) as (schema, _):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {column: feature["names"] for column, feature in features.items() if "names" in feature}
    return {}


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Iterable[Any]]]:
    """Yields the file's schema and its record batches."""
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with path.open("rb") as file:
            start = file.read(6)
            file.seek(0)
            if start.startswith(b"PAR1"):
                reader = ParquetFile(file)
                yield reader.schema_arrow, reader.iter_batches(BATCH_ROWS)
            elif start == b"ARROW1":
                reader = pyarrow.ipc.open_file(file)
                yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
            else:
                reader = pyarrow.ipc.open_stream(file)
                yield reader.schema, reader
    except pyarrow.ArrowException as error:
        raise SteelyardError(f"{path} cannot be read ({first_line(error)}). Check that it is whole.") from None


def column_rows(records: Iterable[dict[str, Any]], prefix: str = "") -> Iterator[Row]:
    for index, record in enumerate(records):
        yield Row({name: _as_in_json(value) for name, value in record.items()}, f"{prefix}row {index}")


def _as_in_json(value: Any) -> Any:
    """Turns dates into text, and drops null keys. Arrow gives every object in a column the keys of all the others."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {key: _as_in_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_as_in_json(item) for item in value]
    if hasattr(value, "tolist"):
        return _as_in_json(value.tolist())
    return value.isoformat() if hasattr(value, "isoformat") else str(value)

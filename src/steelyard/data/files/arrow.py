"""Rows that were stored in columns: Parquet files and `datasets`."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from steelyard.data.rows import Row
from steelyard.errors import SteelyardError, first_line

BATCH_ROWS = 1000


def parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            batches = file.iter_batches(BATCH_ROWS)
            yield from column_rows((row for batch in batches for row in batch.to_pylist()), f"{path}, ")
    except pyarrow.ArrowException as error:
        raise SteelyardError(f"{path} cannot be read ({first_line(error)}). Check that it is whole.") from None


def parquet_label_names(path: Path) -> dict[str, list[str]]:
    """The names that `datasets` keeps in a file for its `ClassLabel` columns."""
    import pyarrow
    from pyarrow.parquet import read_schema

    try:
        features = json.loads(read_schema(path).metadata[b"huggingface"])["info"]["features"]
        return {column: feature["names"] for column, feature in features.items() if "names" in feature}
    except (pyarrow.ArrowException, OSError, KeyError, TypeError, ValueError):
        return {}


def column_rows(records: Iterable[dict[str, Any]], prefix: str = "") -> Iterator[Row]:
    for index, record in enumerate(records):
        yield Row({name: _as_in_json(value) for name, value in record.items()}, f"{prefix}row {index}")


def _as_in_json(value: Any) -> Any:
    """Columns give every object the keys of all the others, as nulls; those go. Dates become text."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {key: _as_in_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_as_in_json(item) for item in value]
    if hasattr(value, "tolist"):
        return _as_in_json(value.tolist())
    return value.isoformat() if hasattr(value, "isoformat") else str(value)

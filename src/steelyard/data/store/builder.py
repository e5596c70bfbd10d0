"""Builds the table of examples, in memory or on disk, and saves and memory-maps it."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from steelyard.data.store.schema import SCHEMA, EncodingStats, TokenizedExample, digest
from steelyard.data.store.table import Examples, stats_of, storage_of
from steelyard.data.tokens.inference import first_weight, token_prompt_id
from steelyard.example import SOURCE_INPUTS, ExampleArrays
from steelyard.fileio import checksum

_ROWS_SCHEMA = pa.schema({"place_and_meta": pa.large_string()})  # as JSON
_TABLE_FILES = ("examples.arrow", "rows.arrow")
SAVED_FILES = (*_TABLE_FILES, "stats.json")
_BATCH_TOKENS = 2**18
_NO_SOURCE = np.zeros(0, dtype="<i4")
_NO_SOURCE_INPUTS = dict.fromkeys(SOURCE_INPUTS, np.zeros(0, dtype=np.int8))
_NO_MASK = np.zeros(0, dtype=np.uint8)


class ExamplesBuilder:
    """Collects examples into a table. With a `folder` the table is written there as it grows, and meta must be JSON."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._writers = _open_writers(folder, SCHEMA) if folder else []
        self._batches: list[pa.RecordBatch] = []
        self._rows: list[tuple[str, dict[str, Any]]] = []
        self._pending: list[dict[str, Any]] = []
        self._row_count = 0
        self._answer_count = 0
        self._pending_tokens = 0

    def add_row(self, place: str, meta: dict[str, Any]) -> None:
        self._rows.append((place, meta))
        self._row_count += 1

    def add_answer(
        self, parts: Iterable[TokenizedExample], prompt_id: int, chat: int = -1, reward_group: int = -1
    ) -> None:
        """Adds an answer of the row that was added last, as one example or several."""
        for example in parts:
            self._add_example(example, prompt_id=prompt_id, chat=chat, reward_group=reward_group)
        self._answer_count += 1

    def reopen_answer(self) -> None:
        """Makes the next `add_answer` continue the last one, in another row."""
        self._answer_count -= 1

    def _add_example(self, example: TokenizedExample, **ids: int) -> None:
        tokens = np.array(example.tokens, dtype="<i4")
        source = np.array(example.source, dtype="<i4") if example.source else _NO_SOURCE
        weights = np.array(example.weights, dtype=np.float64)
        trained_tokens = tokens[weights > 0][::-1].tolist()  # reversed, because an end token is usually last
        entry = {
            "tokens": tokens,
            "weights": weights,
            "shared": np.array(example.shared, dtype=np.uint8) if example.shared else _NO_MASK,
            "syntax": np.array(example.syntax, dtype=np.uint8) if example.syntax else _NO_MASK,
            "parts": np.array(example.parts, dtype=np.uint8) if example.parts else _NO_MASK,
            "source": source,
            **_NO_SOURCE_INPUTS,
            **{name: np.array(values, dtype=np.int8) for name, values in example.source_inputs.items()},
            "row": self._row_count - 1,
            "answer": self._answer_count,
            **ids,
            "digest": digest(source.tobytes() + tokens.tobytes()),
            "answer_start": min(example.answer_start, len(tokens)),
            "is_inferred": example.is_inferred,
            "is_cut": example.is_cut,
            "stops": any(map(example.end_tokens.__contains__, trained_tokens)),
            "exact_weights": example.exact_weights,
            "is_wholly_bad": example.is_wholly_bad,
        }
        self._pending.append(entry)
        self._pending_tokens += len(tokens) + len(source)
        if self._pending_tokens >= _BATCH_TOKENS:
            self._flush()

    def finish(self, stats: EncodingStats) -> Examples:
        self._flush()
        self.close()
        if self._folder:
            return _mapped(self._folder, stats)
        return Examples(pa.Table.from_batches(self._batches, SCHEMA), self._rows, stats)

    def close(self) -> None:
        while self._writers:
            self._writers.pop().close()

    def _flush(self) -> None:
        if self._pending:
            batch = pa.RecordBatch.from_pylist(self._pending, SCHEMA)
            if self._folder:
                self._writers[0].write(batch)
            else:
                self._batches.append(batch)
        self._pending = []
        self._pending_tokens = 0
        if self._folder:
            self._writers[1].write(pa.record_batch([list(map(json.dumps, self._rows))], schema=_ROWS_SCHEMA))
            self._rows = []


def examples_from(arrays: Iterable[ExampleArrays], place: str) -> Examples:
    """Stores arrays as a table. Each gets a row of its own at `place`, and its answer is inferred from its weights."""
    builder = ExamplesBuilder()
    for tokens, weights, source, *_ in arrays:
        source_tokens = source.tokens.tolist() if source else None
        example = TokenizedExample(tokens.tolist(), weights.tolist(), source=source_tokens)
        if source:
            example.source_inputs = {name: values.tolist() for name, values in source.inputs.items()}
        else:
            example.answer_start = first_weight(example.weights, untrainable=1)
        example.is_inferred = True
        builder.add_row(place, {})
        builder.add_answer([example], token_prompt_id(example))
    return builder.finish(EncodingStats())


def save_examples(examples: Examples, folder: Path) -> None:
    """Writes examples that a builder has made in another folder, with a checksum of each file."""
    stored, rows = storage_of(examples)
    assert isinstance(rows, _JsonRows)
    for writer, table in zip(_open_writers(folder, stored.schema), (stored, rows.table), strict=True):
        with writer:
            writer.write(table)
    checksums = {name: checksum(folder / name) for name in _TABLE_FILES}
    (folder / "stats.json").write_text(json.dumps({"stats": asdict(stats_of(examples)), "checksums": checksums}))


def is_memory_mapped(examples: Examples) -> bool:
    return isinstance(storage_of(examples)[1], _JsonRows)


def load_examples(folder: Path) -> Examples | None:
    """Memory-maps what `save_examples` wrote. Returns None if a file is missing or damaged."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        saved = json.loads((folder / "stats.json").read_text())
        if all(checksum(folder / name) == saved["checksums"][name] for name in _TABLE_FILES):
            return _mapped(folder, EncodingStats(**saved["stats"]))
    return None


def _open_writers(folder: Path, schema: pa.Schema) -> list[Any]:
    schemas = (schema, _ROWS_SCHEMA)
    return [pa.ipc.new_file(str(folder / name), kind) for name, kind in zip(_TABLE_FILES, schemas, strict=True)]


def _mapped(folder: Path, stats: EncodingStats) -> Examples:
    examples_file, rows_file = _TABLE_FILES
    return Examples(_map_table(folder / examples_file), _JsonRows(_map_table(folder / rows_file)), stats)


def _map_table(path: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()


class _JsonRows(Sequence[Any]):
    def __init__(self, table: pa.Table) -> None:
        self.table = table
        self._column = table.column(0)

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, row: Any) -> Any:
        return json.loads(self._column[int(row)].as_py())

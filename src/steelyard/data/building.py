"""Gathers examples into flat arrays, in memory or in a folder."""

import io
import json
from collections.abc import Sequence
from dataclasses import asdict
from hashlib import blake2b
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from steelyard.corrections import recording_corrections
from steelyard.data.dataset import INDEX, EncodingStats, Examples
from steelyard.data.masking import Columns, mute_within
from steelyard.data.tokenize import TokenizedExample
from steelyard.fileio import checksum

_COLUMNS: dict[str, Any] = {"index": INDEX, "tokens": "<i4", "weights": "<f8", "records": "u1", "record_ends": "<i8"}
STORED_FILES = (*_COLUMNS, "tally.json")


def digest(content: bytes) -> int:
    return int.from_bytes(blake2b(content, digest_size=8).digest(), "little")


def prompt_digest(prompt: str) -> int:
    return digest(prompt.rstrip().encode()) if prompt.strip() else 0


class ExamplesBuilder:
    """With a `folder`, nothing is held in memory, and meta must be JSON."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._files: dict[str, IO[bytes]] = {
            name: (folder / name).open("wb") if folder else io.BytesIO() for name in _COLUMNS
        }
        self._records: list[tuple[str, dict[str, Any]]] = []
        self._rows = self._tokens = 0

    def add_row(self, place: str, meta: dict[str, Any]) -> None:
        self._rows += 1
        if self._folder:
            self._files["records"].write(json.dumps([place, meta]).encode())
            self._files["record_ends"].write(self._files["records"].tell().to_bytes(8, "little"))
        else:
            self._records.append((place, meta))

    def add_example(self, example: TokenizedExample, prompt: int = 0) -> None:
        """An example of the row that was added last."""
        source = example.source or []
        weights = example.weights if source else [0.0, *example.weights[1:]][: len(example.weights)]
        tokens, values = np.array(source + example.tokens, dtype="<i4").tobytes(), np.array(weights, dtype="<f8")
        if source:
            self._files["weights"].write(np.array(example.global_attention_mask or [-1] * len(source), "<f8").tobytes())
            self._tokens += len(source)
        ends = example.end_tokens
        stops = any(w > 0 and t in ends for t, w in zip(reversed(example.tokens), reversed(weights), strict=True))
        entry = (
            *(self._tokens, len(weights), len(source), self._rows - 1, digest(tokens), prompt),
            -1 if example.answer_start is None else example.answer_start,
            *(np.count_nonzero(values > 0), np.count_nonzero(values < 0), np.abs(values).max(initial=0), stops),
            example.exact_weights,
        )
        self._files["index"].write(np.array(entry, dtype=INDEX).tobytes())
        self._files["tokens"].write(tokens)
        self._files["weights"].write(values.tobytes())
        self._tokens += len(weights)

    def finish(self, stats: EncodingStats) -> Examples:
        """The examples that were gathered in memory."""
        buffers = {name: file.getbuffer() for name, file in self._files.items()}  # type: ignore[attr-defined]
        index, tokens, weights = (np.frombuffer(buffers[n], _COLUMNS[n]) for n in ("index", "tokens", "weights"))
        with recording_corrections(stats.corrections):
            mute_within(Columns(index, tokens, weights))
        return Examples(index, tokens, weights, self._records, stats)

    def seal(self, stats: EncodingStats) -> None:
        """Completes the folder, for `open_stored`."""
        assert self._folder is not None
        self.close()
        with recording_corrections(stats.corrections):
            mute_within(Columns(*(_mapped(self._folder, name, "r+") for name in ("index", "tokens", "weights"))))
        checksums = {name: checksum(self._folder / name) for name in _COLUMNS}
        (self._folder / "tally.json").write_text(json.dumps({"tally": asdict(stats), "checksums": checksums}))

    def close(self) -> None:
        for file in self._files.values() if self._folder else ():
            file.close()


def open_stored(folder: Path) -> Examples | None:
    """The examples in a folder, memory-mapped; None unless it is whole."""
    try:
        stored = json.loads((folder / "tally.json").read_text())
        if any(checksum(folder / name) != stored["checksums"][name] for name in _COLUMNS):
            return None
        index, tokens, weights, records, ends = (_mapped(folder, name, "r") for name in _COLUMNS)
        return Examples(index, tokens, weights, _StoredRecords(records, ends), EncodingStats(**stored["tally"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _mapped(folder: Path, name: str, mode: Any) -> NDArray[Any]:
    empty = (folder / name).stat().st_size == 0  # which cannot be mapped
    return np.zeros(0, _COLUMNS[name]) if empty else np.asarray(np.memmap(folder / name, _COLUMNS[name], mode))


class _StoredRecords(Sequence[Any]):
    def __init__(self, records: NDArray[np.uint8], ends: NDArray[np.int64]) -> None:
        self._records, self._ends = records, ends

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, row: Any) -> Any:
        return json.loads(self._records[self._ends[row - 1] if row else 0 : self._ends[row]].tobytes())

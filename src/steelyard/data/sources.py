"""Whatever a user gives as data, as a stream of rows."""

import glob
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, NoReturn

from steelyard.data.files import DATA_SUFFIXES, file_rows, suffix_of
from steelyard.data.files.arrow import column_rows, parquet_label_names
from steelyard.data.rows import BadRow, Row, row_of, shown
from steelyard.errors import SteelyardError, did_you_mean, first_line
from steelyard.notices import notice
from steelyard.settings.data import ReadSettings
from steelyard.settings.evaluation import EvalSetSettings


@dataclass(frozen=True)
class Source:
    name: str
    read: Callable[[Collection[str]], Iterable[Row | BadRow]]  # given the columns that are expected
    label_names: dict[str, list[str]] = field(default_factory=dict)
    # What the rows depend on, where that is known: files, or a Dataset.
    files: list[Path] = field(default_factory=list)
    dataset: Any = None

    def rows(self, expected: Collection[str], settings: ReadSettings) -> Iterator[Row | BadRow]:
        return islice(self.read(expected), settings.max_rows)


def open_source(data: Any, settings: ReadSettings) -> Source:
    if isinstance(data, str | os.PathLike):
        return _named_source(os.fspath(data), settings)
    if _is_a(data, "datasets", "Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict"):
        return _dataset_source(data, "the data set", settings)
    if _is_a(data, "pandas", "DataFrame"):
        return Source("the data frame", lambda _: column_rows(_frame_records(data)))
    if isinstance(data, list | tuple) and data and all(isinstance(item, str | os.PathLike) for item in data):
        files = [file for item in data for file in _files(os.fspath(item)) or _missing(os.fspath(item))]
        return _file_source(", ".join(map(str, data)), files, settings)
    if not isinstance(data, Mapping | bytes):
        # A torch Dataset has a length and items, and need not stop at its end.
        if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, Iterable):
            return Source("the data", lambda _: _numbered(data[index] for index in range(len(data))))
        if isinstance(data, Iterable):
            return Source("the data", lambda _: _numbered(data))
    raise SteelyardError(
        f"Data of type {type(data).__name__} cannot be read. Give a path, a hub name, a Dataset, a DataFrame "
        "or a list of dicts."
    )


def _numbered(items: Iterable[Any]) -> Iterator[Row | BadRow]:
    return (row_of(item, f"row {index}") for index, item in enumerate(items))


def _is_a(data: Any, library: str, *classes: str) -> bool:
    """Without importing the library, which would be slow."""
    return library in sys.modules and isinstance(data, tuple(getattr(sys.modules[library], c) for c in classes))


def _named_source(name: str, settings: ReadSettings) -> Source:
    if any((Path(name) / marker).exists() for marker in ("state.json", "dataset_dict.json") if Path(name).is_dir()):
        return _dataset_source(_loaded("load_from_disk", name), name, settings)
    if files := _files(name):
        return _file_source(name, files, settings)
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and suffix_of(Path(name)) not in DATA_SUFFIXES
    if not is_hub_name or ("/" in name and Path(name).parent.is_dir()):
        _missing(name)
    return _dataset_source(_loaded("load_dataset", name, settings.subset), name, settings)


def _files(name: str) -> list[Path]:
    path = Path(name).expanduser()
    try:
        is_folder, exists = path.is_dir(), path.exists()
    except OSError:  # such as text, given where a path was expected
        return []
    if is_folder:
        inside = [p for p in sorted(path.rglob("*")) if p.is_file()]
        inside = [p for p in inside if not any(part.startswith(".") for part in p.relative_to(path).parts)]
        files = [p for p in inside if suffix_of(p) in DATA_SUFFIXES]
        if not files:
            raise SteelyardError(f"{name} holds no data files. Give files that end in {', '.join(DATA_SUFFIXES)}.")
        if others := [p.name for p in inside if suffix_of(p) not in DATA_SUFFIXES]:
            notice(f"{name}: not read as data: {shown(others)}.")
        return files
    if exists and not path.is_file():
        raise SteelyardError(f"{name} is a pipe or a device, and can be read only once. Save it to a file.")
    matches = [path] if exists else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    return [match for match in matches if match.is_file()]


def _missing(name: str) -> NoReturn:
    siblings = glob.glob(str(Path(glob.escape(name)).parent / "*"))  # noqa: PTH207
    hint = did_you_mean(name, siblings) or ' Check the path; text itself is given as [{"text": "..."}].'
    raise SteelyardError(f"{name[:300]}: there is no such file.{hint}")


def _file_source(name: str, files: list[Path], settings: ReadSettings) -> Source:
    def read(expected: Collection[str]) -> Iterator[Row | BadRow]:
        return chain.from_iterable(file_rows(file, settings, expected) for file in files)

    return Source(name, read, parquet_label_names(files[0]) if suffix_of(files[0]) == ".parquet" else {}, files)


def _loaded(loader: str, name: str, *arguments: Any) -> Any:
    import datasets

    try:
        return getattr(datasets, loader)(name, *arguments)
    except Exception as error:  # the hub, the network and each format have exceptions of their own
        raise SteelyardError(
            f"{name} is not a file, and `datasets` cannot load it ({first_line(error)[:300]}). "
            "Check the name; choose a configuration with subset."
        ) from error


def _dataset_source(data: Any, name: str, settings: ReadSettings) -> Source:
    if isinstance(data, Mapping):
        usual = ("validation", "test") if type(settings) is EvalSetSettings else ("train",)
        split = settings.split or next((split for split in usual if split in data), usual[0])
        if split not in data:
            raise SteelyardError(f"{name} has no split {split!r}. Set split to one of: {', '.join(data)}.")
        data = data[split]
    label_names = {column: kind.names for column, kind in (data.features or {}).items() if hasattr(kind, "names")}
    # A transform is applied as rows are read, and may give other rows each time.
    fixed = hasattr(data, "_fingerprint") and data.format["type"] != "custom"
    records = data.with_format(None) if fixed else data
    return Source(name, lambda _: column_rows(records), label_names, dataset=data if fixed else None)


def _frame_records(frame: Any) -> Iterator[dict[str, Any]]:
    for values, missing in zip(frame.itertuples(index=False, name=None), frame.isna().to_numpy(), strict=True):
        yield {str(n): None if gap else value for n, value, gap in zip(frame.columns, values, missing, strict=True)}

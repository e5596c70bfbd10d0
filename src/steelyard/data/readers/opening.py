"""Opens any kind of data that a user may give, as a reader of rows."""

import glob
import inspect
import os
import re
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, NoReturn

import psutil

from steelyard.data.readers.arrow_files import column_rows, stored_label_names
from steelyard.data.readers.files import DATA_SUFFIXES, OTHER_DATA_SUFFIXES, file_rows, suffix_of
from steelyard.data.readers.splits import check_without_splits, files_of_split, splits_in
from steelyard.data.rows.fields import BadRow, Row, row_of, shown
from steelyard.errors import SteelyardError, did_you_mean, first_line
from steelyard.logging import warn
from steelyard.settings.data import ReadSettings
from steelyard.settings.evaluation import EvalSetSettings

_MAX_UNREADABLE = 10_000
_UNSIZED_ROWS = 10**6
_UNSIZED_BYTES = 2 * 10**9
_ROWS_BETWEEN_MEMORY_CHECKS = 64
_SHOT_SPLITS = ("train", "dev", "validation", "test")


@dataclass(frozen=True)
class DataReader:
    """Data that has been opened, and whose rows can be read."""

    name: str
    read: Callable[[Collection[str]], Iterable[Row | BadRow]]  # takes the names of the expected columns
    label_names: dict[str, list[str]] = field(default_factory=dict)
    # Where the rows come from, if that is known: files, or a Dataset.
    files: list[Path] = field(default_factory=list)
    dataset: Any = None
    transform: str = ""  # describes what `read` does to those rows, for the cache key
    stream: Any = None  # the iterable that gives the rows, if it has no length

    def rows(self, expected: Collection[str], settings: ReadSettings) -> Iterator[Row | BadRow]:
        """Yields all rows that are to be used. Data that seems to have no end is refused."""
        rows = islice(self.readable_rows(expected), settings.max_rows)
        if self.stream is None or settings.max_rows:
            return rows
        return _read_to_the_end(rows, self.name)

    def readable_rows(self, expected: Collection[str]) -> Iterator[Row | BadRow]:
        unreadable = 0
        for row in self.read(expected):
            unreadable = unreadable + 1 if isinstance(row, BadRow) else 0
            if isinstance(row, BadRow) and unreadable == _MAX_UNREADABLE:
                raise SteelyardError(
                    f"{unreadable:,} rows one after another cannot be read, the limit. The last is {row.place}: "
                    f"{row.problem}"
                )
            yield row

    def holding(self, rows: list[Row | BadRow]) -> "DataReader":
        """Returns a reader of these rows, with the same name and label names as this one."""
        return DataReader(self.name, lambda _: rows, self.label_names)


def open_reader(data: Any, settings: ReadSettings, *, streaming: bool = False) -> DataReader:
    """Opens any kind of data as rows. With `streaming`, a hub dataset is read as needed, and not downloaded."""
    if isinstance(data, DataReader):
        return data
    if isinstance(data, str | os.PathLike):
        return _open_name(os.fspath(data), settings, streaming=streaming)
    if _is_a(data, "datasets", "Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict"):
        return _open_dataset(data, "the data set", settings, streaming=streaming)
    if isinstance(data, list | tuple) and data and all(isinstance(item, str | os.PathLike) for item in data):
        names = list(map(os.fspath, data))
        files = []
        for name in names:
            files += _data_files(name) or _refuse_missing(name)
        listed = all(Path(name).expanduser().is_file() for name in names)
        return _open_files(", ".join(names), files, settings, listed=listed)
    check_without_splits(settings.split, "the data")
    if _is_a(data, "pandas", "DataFrame"):
        return DataReader("the data frame", lambda _: column_rows(_frame_records(data)))
    if not isinstance(data, Mapping | bytes):
        # A torch Dataset is read by index up to its length, because it may never raise IndexError.
        if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, Iterable):
            return DataReader("the data", lambda _: _numbered(data[index] for index in range(len(data))))
        if isinstance(data, Iterable):
            stream = None if hasattr(data, "__len__") else data
            return DataReader("the data", lambda _: _numbered(data), stream=stream)
    if inspect.isgeneratorfunction(data):
        return DataReader("the data", lambda _: _numbered(data()), stream=data)
    raise SteelyardError(
        f"Data of type {type(data).__name__} cannot be read. Give a path, a hub name, a Dataset, a DataFrame "
        "or a list of dicts."
    )


def _read_to_the_end(rows: Iterator[Row | BadRow], name: str) -> Iterator[Row | BadRow]:
    """Reads all rows before the first is used. That detects endless data far sooner than tokenising would."""
    held: deque[Row | BadRow] = deque()
    process = psutil.Process()
    limit = process.memory_info().rss + _UNSIZED_BYTES
    for row in rows:
        held.append(row)
        is_over_memory = len(held) % _ROWS_BETWEEN_MEMORY_CHECKS == 0 and process.memory_info().rss > limit
        if len(held) > _UNSIZED_ROWS or is_over_memory:
            raise SteelyardError(
                f"{name[0].upper()}{name[1:]} has no length, and has not ended after {len(held) - 1:,} rows. To train "
                "on it as it comes, set stream and max_steps. To read it first, set max_rows above its size."
            )
    while held:
        yield held.popleft()


def check_exists(name: str) -> None:
    """Refuses a mistyped path, without loading any library. It accepts anything that could be a name on the hub."""
    if not (_is_saved_dataset(name) or files_at(name)[0] or _is_hub_name(name)):
        _refuse_missing(name)


def has_splits(data: Any) -> bool:
    """Whether `split` chooses among several parts of this data."""
    if not isinstance(data, str | os.PathLike):
        return isinstance(data, Mapping)
    name = os.fspath(data)
    if _is_saved_dataset(name):
        return (Path(name).expanduser() / "dataset_dict.json").exists()
    files, _ = files_at(name)
    return len(splits_in(files)) > 1 if files else _is_hub_name(name)


def open_few_shot(name: str, settings: ReadSettings) -> DataReader:
    """Opens the few-shot examples. It prefers the train split, whichever split is scored. MMLU keeps them in `dev`."""
    if not has_splits(name):
        return _open_name(name, settings.model_copy(update={"split": None}))
    files, _ = files_at(name)
    if files and not _is_saved_dataset(name):
        first = next(split for split in _SHOT_SPLITS if split in splits_in(files))
        return _open_name(name, settings.model_copy(update={"split": first}))
    splits = _load_dataset(name, settings.subset)
    split = next((split for split in _SHOT_SPLITS if split in splits), settings.split)
    return _open_dataset(splits, name, settings.model_copy(update={"split": split}))


def _numbered(items: Iterable[Any]) -> Iterator[Row | BadRow]:
    return (row_of(item, f"row {index}") for index, item in enumerate(items))


def _is_a(data: Any, library: str, *classes: str) -> bool:
    """Whether `data` is of a class of `library`, without importing that, which would be slow."""
    if library not in sys.modules:
        return False
    return isinstance(data, tuple(getattr(sys.modules[library], name) for name in classes))


def _open_name(name: str, settings: ReadSettings, *, streaming: bool = False) -> DataReader:
    if not _is_saved_dataset(name):
        if files := _data_files(name):
            return _open_files(name, files, settings, listed=False)
        if not _is_hub_name(name):
            _refuse_missing(name)
    return _open_dataset(_load_dataset(name, settings.subset, streaming=streaming), name, settings)


def _is_saved_dataset(name: str) -> bool:
    folder = os.path.expanduser(name)  # noqa: PTH111
    return any(os.path.isfile(f"{folder}/{marker}") for marker in ("state.json", "dataset_dict.json"))  # noqa: PTH113


def _is_hub_name(name: str) -> bool:
    if not re.fullmatch(r"\w[\w.-]{0,95}(/[\w.-]{1,96})?", name) or ("/" in name and Path(name).parent.is_dir()):
        return False
    return suffix_of(Path(name)) not in (*DATA_SUFFIXES, *OTHER_DATA_SUFFIXES)


def _data_files(name: str) -> list[Path]:
    files, others = files_at(name)
    if others:
        warn(f"{name}: these files are not read as data: {shown([path.name for path in others])}.")
    return files


def files_at(name: str) -> tuple[list[Path], list[Path]]:
    """Returns the data files that a path or a glob names, and the other files of a folder."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    try:
        is_folder = path.is_dir()
        exists = path.exists()
    except OSError:  # For example, the user gave a long text where a path was expected.
        return [], []
    if is_folder:
        inside = [file for file in sorted(path.rglob("*")) if file.is_file() and not _is_hidden(file.relative_to(path))]
        for suffixes in (DATA_SUFFIXES, OTHER_DATA_SUFFIXES):
            files = [file for file in inside if suffix_of(file) in suffixes]
            if files:
                return files, [file for file in inside if suffix_of(file) not in suffixes]
        known = ", ".join((*DATA_SUFFIXES, *OTHER_DATA_SUFFIXES))
        raise SteelyardError(f"{name} holds no data files. Give files that end in {known}.")
    if exists and not path.is_file():
        raise SteelyardError(f"{name} is a pipe or a device, and can be read only once. Save it to a file.")
    matches = [path] if exists else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    return [match for match in matches if match.is_file()], []


def _is_hidden(path: Path) -> bool:
    """Whether a file is hidden, is in a hidden folder, or is one of Office's lock files."""
    return any(part.startswith((".", "~$")) for part in path.parts)


def _refuse_missing(name: str) -> NoReturn:
    siblings = glob.glob(str(Path(glob.escape(name)).parent / "*"))  # noqa: PTH207
    hint = did_you_mean(name, siblings) or ' Check the path; text itself is given as [{"text": "..."}].'
    raise SteelyardError(f"{name[:300]}: there is no such file.{hint}")


def _open_files(name: str, files: list[Path], settings: ReadSettings, *, listed: bool) -> DataReader:
    files = files_of_split(files, settings.split, name, listed=listed)
    if settings.subset and not any(suffix_of(file) == ".xlsx" for file in files):
        warn(f"subset does not apply to {name}, which is neither a hub data set nor a workbook.")

    def read(expected: Collection[str]) -> Iterator[Row | BadRow]:
        return chain.from_iterable(file_rows(file, settings, expected) for file in files)

    has_schema = suffix_of(files[0]) in (".parquet", ".arrow", ".feather")
    label_names = stored_label_names(files[0]) if has_schema else {}
    return DataReader(name, read, label_names, files)


def _load_dataset(name: str, subset: str | None, *, streaming: bool = False) -> Any:
    import datasets

    try:
        if _is_saved_dataset(name):
            return datasets.load_from_disk(str(Path(name).expanduser()))
        if streaming:
            return datasets.load_dataset(name, subset, streaming=True)
        return datasets.load_dataset(name, subset)
    except Exception as error:  # The hub, the network and each format have exceptions of their own.
        raise SteelyardError(
            f"{name} is not a file, and `datasets` cannot load it ({first_line(error)[:300]}). "
            "Check the name; choose a configuration with subset."
        ) from error


def _open_dataset(data: Any, name: str, settings: ReadSettings, *, streaming: bool = False) -> DataReader:
    if isinstance(data, Mapping):
        usual = ("validation", "test") if type(settings) is EvalSetSettings else ("train",)
        split = settings.split or next((split for split in usual if split in data), usual[0])
        if split not in data:
            raise SteelyardError(f"{name} has no split {split!r}. Set split to one of: {', '.join(data)}.")
        data = data[split]
    elif settings.split != str(data.split).partition("[")[0]:
        check_without_splits(settings.split, name)
    label_names = {column: kind.names for column, kind in (data.features or {}).items() if hasattr(kind, "names")}
    if not hasattr(data, "__len__"):
        stream = data.with_format(None) if streaming else data  # It makes a copy, whose state a resumed run may set.
        return DataReader(name, lambda _: column_rows(stream), label_names, stream=stream)
    # A transform is applied as rows are read, and may give other rows each time.
    is_fixed = hasattr(data, "_fingerprint") and data.format["type"] != "custom"
    if not is_fixed:
        return DataReader(name, lambda _: column_rows(data), label_names)
    records = data.with_format(None)
    return DataReader(name, lambda _: column_rows(records), label_names, dataset=data)


def _frame_records(frame: Any) -> Iterator[dict[str, Any]]:
    for values, missing in zip(frame.itertuples(index=False, name=None), frame.isna().to_numpy(), strict=True):
        record = {}
        for column, value, is_missing in zip(frame.columns, values, missing, strict=True):
            record[str(column)] = None if is_missing else value
        yield record

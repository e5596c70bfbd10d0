"""Finds the files that a call reads, however they are named, so that none of its outputs replaces one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from steelyard.data.readers.opening import files_at
from steelyard.errors import SteelyardError

_PATH_SETTINGS = ("data", "shots_data", "chat_template")


def input_paths(*given: Any) -> list[Path]:
    """Lists the files and folders behind paths, globs, lists of those, and named sets. Rows in memory have none."""
    paths = []
    for data in given:
        sets = data.values() if type(data) is dict else [data]
        for one_set in sets:
            paths += [path.resolve() for path in _paths(one_set)]
    return paths


def first_input_in(outputs: Iterable[Path], inputs: Iterable[Path]) -> Path | None:
    """Returns an input that is one of the outputs or lies in one, if there is any."""
    # Compare ids and not names, because some file systems ignore case.
    taken = {_file_id(output) for output in outputs if output.exists()}
    if not taken:
        return None
    file_id = cache(_file_id)
    for path in inputs:
        if any(file_id(place) in taken for place in (path, *path.parents)):
            return path
    return None


def _file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _paths(given: Any) -> Iterator[Path]:
    if type(given) is dict:  # a set with settings of its own
        for setting in _PATH_SETTINGS:
            yield from _paths(given.get(setting))
    elif isinstance(given, list | tuple) and given and isinstance(given[0], str | os.PathLike):
        for item in given:
            yield from _paths(item)
    elif isinstance(given, str | os.PathLike) and given:
        name = os.path.expanduser(given)  # noqa: PTH111
        if os.path.exists(name):  # noqa: PTH110
            yield Path(name)
        with suppress(SteelyardError, ValueError):  # The error is reported when the data is read.
            yield from files_at(name)[0]

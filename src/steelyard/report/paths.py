"""Removes the folders from absolute paths, since a report may be shared with other people."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

_PATH_SETTINGS = (
    *("model", "data", "evals", "out", "shots_data", "reference_model", "teacher"),
    *("objective", "callbacks", "metrics"),
)
_ROOT = r"(?:file://)?/|[A-Za-z]:[\\/]+|\\\\[\w.-]+\\"
_WORD = r"""[^\s/\\,;:'"<>{}]+"""
_FOLDER = rf"{_WORD}(?: {_WORD}){{0,3}}[/\\]+"  # more than four words are probably the rest of a sentence
# After one of these characters, a slash belongs to a web address, a relative path, a fraction or a tag.
_NOT_AFTER = r"(?<![\w/\\.<)\]}*])"


class PathHider:
    """Cuts each absolute path in a text or a setting down to its last part.

    In a sentence, the end of a path can only be guessed. Paths that occur in the runs' settings are matched exactly,
    so their folders may have any name.
    """

    def __init__(self, configs: Iterable[Mapping[str, Any]]) -> None:
        known: set[str] = set()
        for config in configs:
            for name in _PATH_SETTINGS:
                known.update(_strings_in(config.get(name)))
        longest_first = sorted(known, key=lambda text: (-len(text), text))
        starts = list(filter(None, map(_start_of, longest_first)))
        starts.append(f"(?:{_ROOT}){_FOLDER}")
        self._folders = re.compile(f"{_NOT_AFTER}(?:{'|'.join(starts)})(?:{_FOLDER})*")

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self, value))
        if isinstance(value, str):
            return self._folders.sub("", _without_last_slash(value))
        return value


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _strings_in(item)
    elif isinstance(value, str):
        yield _without_last_slash(value)


def _name_of(text: str) -> str | None:
    """Returns the last part of an absolute path, on any system."""
    paths = (PurePosixPath(text), PureWindowsPath(text))
    return next((path.name for path in paths if path.is_absolute()), None)


def _without_last_slash(text: str) -> str:
    return text.rstrip("/\\") if _name_of(text) else text


def _start_of(text: str) -> str | None:
    """Returns a pattern for the folders of an absolute path."""
    name = _name_of(text)
    if not name or not text.endswith(name):
        return None
    return f"{re.escape(text.removesuffix(name))}(?={re.escape(name)})"

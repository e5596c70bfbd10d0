"""Which split a file belongs to, by its name, and which files a `split` chooses."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from steelyard.corrections import corrected, refuse_in_new_runs
from steelyard.data.rows import shown
from steelyard.errors import SteelyardError
from steelyard.logging import warn

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def splits_in(files: Sequence[Path]) -> list[str]:
    return sorted({split for words in _words_of(files).values() if (split := _split_of(words))})


def files_of_split(files: list[Path], split: str | None, name: str, *, listed: bool) -> list[Path]:
    """`listed` says that the user named each file, and so may mean several splits."""
    words, splits = _words_of(files), splits_in(files)
    if split is None:
        if len(splits) > 1 and not listed:
            remedy = "Set split to one of them, or list the files to read."
            refuse_in_new_runs(SteelyardError(f"{name} holds the splits {', '.join(splits)}. {remedy}"))
        return files
    wanted = _words(split)
    chosen = [file for file in files if _is_named(words[file], wanted)]
    chosen = chosen or [file for file in files if _split_of(words[file]) == _SPLITS.get(split.lower(), split)]
    if not chosen and splits:
        remedy = f"Set split to one of: {', '.join(splits)}." if len(files) > 1 else "Leave split out."
        refuse_in_new_runs(SteelyardError(f"{name} has no split {split!r}. {remedy}"))
    elif not chosen and not all(file.parent.name == split for file in files):
        check_without_splits(split, name)
    if not chosen:
        return files
    if unnamed := [file.name for file in files if file not in chosen and not _split_of(words[file])]:
        warn(f"{name}: not read, since their names hold no split: {shown(unnamed)}.")
    if chosen != files:
        corrected("split")
    return chosen


def check_without_splits(split: str | None, name: str) -> None:
    """For data that has no splits. To `datasets` all of it is `train`, so that alone is let through."""
    if split == "train":
        warn(f"split is train, but {name} has no splits, so all of it is read.")
    elif split is not None:
        remedy = "Leave split out, and give the rows of that split alone."
        refuse_in_new_runs(SteelyardError(f"split is {split!r}, but {name} has no splits. {remedy}"))


def _is_named(words: list[str], wanted: list[str]) -> bool:
    """Whether the wanted words stand together in a path, with no other split's name after them."""
    starts = (start for start in range(len(words)) if words[start : start + len(wanted)] == wanted)
    return any(_split_of(words[start + len(wanted) :]) in (None, _split_of(wanted)) for start in starts)


def _split_of(words: list[str]) -> str | None:
    """The last one that is named, so that a file's name counts above its folder's."""
    return next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), None)


def _words_of(files: Sequence[Path]) -> dict[Path, list[str]]:
    """Of each path, below the folder that all share."""
    folders = os.path.commonprefix([file.absolute().parent.parts for file in files])
    return {file: _words("/".join(file.absolute().parts[len(folders) :])) for file in files}


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+", text.lower())

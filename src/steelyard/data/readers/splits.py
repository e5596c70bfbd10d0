"""Tells from a file's path which split it belongs to, and chooses the files of a `split`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from steelyard.data.rows.fields import shown, words_of
from steelyard.errors import SteelyardError
from steelyard.logging import refuse_unless_resuming, warn

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation", "holdout", "heldout"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_FILLER = re.compile(r"\d+|v|of|set|data|dataset|split|part|shard|chunk")


def splits_in(files: Sequence[Path]) -> list[str]:
    return sorted({_SPLITS[word] for word in _split_words(files).values() if word})


def files_of_split(files: list[Path], split: str | None, name: str, *, listed: bool) -> list[Path]:
    """Chooses the files to read. `listed` says that the user named each one, and so may mean several splits."""
    word_of = _split_words(files)
    splits = splits_in(files)
    if split is None:
        if len(splits) > 1 and not listed:
            remedy = "Set split to one of them, or list the files to read."
            refuse_unless_resuming(SteelyardError(f"{name} holds the splits {', '.join(splits)}. {remedy}"))
        return files

    chosen = _files_named_for(split, files, word_of)
    if not chosen:
        if splits:
            remedy = f"Set split to one of: {', '.join(splits)}." if len(files) > 1 else "Leave split out."
            refuse_unless_resuming(SteelyardError(f"{name} has no split {split!r}. {remedy}"))
        elif not all(file.parent.name == split for file in files):
            check_without_splits(split, name)
        return files
    unnamed = [file.name for file in files if file not in chosen and not word_of[file]]
    if unnamed:
        warn(f"{name}: these files are not read, because their names hold no split: {shown(unnamed)}.")
    return chosen


def _files_named_for(split: str, files: list[Path], word_of: dict[Path, str | None]) -> list[Path]:
    """Finds a split's files by its own name, or else by a synonym, or else by its words anywhere in their paths."""
    wanted = split.lower()
    if wanted in _SPLITS:
        chosen = [file for file in files if word_of[file] == wanted]
        if not chosen:
            chosen = [file for file in files if _SPLITS.get(word_of[file] or "") == _SPLITS[wanted]]
        if chosen:
            return chosen
    # This finds any other name, such as train_sft.
    candidates = [file for file in files if wanted not in _SPLITS or not word_of[file]]
    parts = _parts_of(files)
    return [file for file in candidates if _spaced_words(split) in _spaced_words("/".join(parts[file]))]


def _spaced_words(text: str) -> str:
    """Puts a space on both sides of each word, so that a substring matches only whole words."""
    return " " + " ".join(words_of(text)) + " "


def check_without_splits(split: str | None, name: str) -> None:
    """Refuses a `split` for data that has none. It allows `train`, because `datasets` calls all such data that."""
    if split == "train":
        warn(f"split is train, but {name} has no splits, so all of it is read.")
    elif split is not None:
        remedy = "Leave split out, and give the rows of that split alone."
        refuse_unless_resuming(SteelyardError(f"split is {split!r}, but {name} has no splits. {remedy}"))


def _split_words(files: Sequence[Path]) -> dict[Path, str | None]:
    """Returns the word that names each file's split. Beside a test file and no train file, the rest are `train`."""
    names = {file: list(map(_words_without_filler, parts)) for file, parts in _parts_of(files).items()}
    all_words = set()
    for parts in names.values():
        for words in parts:
            all_words.update(words)
    has_train = any(_SPLITS.get(word) == "train" for word in all_words)
    found = {file: _split_word(parts, anywhere=has_train) for file, parts in names.items()}
    if any(found.values()) and not has_train:
        return {file: word or "train" for file, word in found.items()}
    return found


def _split_word(parts: list[list[str]], *, anywhere: bool) -> str | None:
    """Finds the split in the words of a path's parts. Unless `anywhere`, `dev_ops` and `unit_test_notes` have none."""
    for words in reversed(parts):  # `train/unit_test.jsonl` is train, but `train/test.jsonl` is test
        if len(words) == 1 and words[0] in _SPLITS:
            return words[0]
    for words in reversed(parts):
        for position, word in reversed(list(enumerate(words))):
            is_first = position == 0 and word in ("test", "validation", "val")
            if word in _SPLITS and (anywhere or is_first or position == len(words) - 1):
                return word
    return None


def _words_without_filler(name: str) -> list[str]:
    return [word for word in words_of(name) if not _FILLER.fullmatch(word)]


def _parts_of(files: Sequence[Path]) -> dict[Path, list[str]]:
    """Returns each file's folders, below the one that all share, and its name without the extension."""
    shared = len(os.path.commonprefix([file.absolute().parent.parts for file in files]))
    return {file: [*file.absolute().parent.parts[shared:], Path(file.name.removesuffix(".gz")).stem] for file in files}

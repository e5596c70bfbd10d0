"""Refuses to train a row as a good one if an unused field says that it is bad."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal

from steelyard.data.rows.fields import Fields, RowError, is_identifier, near_miss, plain_name, shown, words_of
from steelyard.data.rows.values import as_scalar, as_weight, flag_in, is_blank, unpacked
from steelyard.errors import SteelyardError
from steelyard.logging import refuse_unless_resuming
from steelyard.settings.data import DataSettings

_Meant = Literal["weight", "reward", "negative", "label"]
NO_MISSPELLINGS = ("height", "native")  # real words that look like misspellings of weight and negative
_REWARD_WORDS = {"reward", "rewards", "advantage", "advantages"}
_FILLER_WORDS = {"is", "example", "sample", "row", "flag"}


class UnusedMarks:
    """Checks the unused fields of one set against the setting `unused_columns`."""

    def __init__(self, settings: DataSettings) -> None:
        self._declared = set(map(plain_name, settings.unused_columns or ()))
        self._reported: set[str] = set()

    def undeclared(self, unused: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the fields that are not listed in `unused_columns`."""
        if not self._declared:
            return unused
        return {name: value for name, value in unused.items() if plain_name(name) not in self._declared}

    def check_declared(self, row: Mapping[str, Any], kept: Mapping[str, Any], place: str) -> None:
        """Refuses a column in `unused_columns` that does have an effect. Such a column is not `kept` as meta."""
        for name in self._declared:
            fields = Fields(row)
            if not is_blank(fields.get(name)) and fields.key(name) not in kept:
                raise SteelyardError(
                    f"{place}: unused_columns has {fields.key(name)!r}, but a column of that name always has an "
                    "effect. Rename the column."
                )

    def refuse(self, marks: Mapping[str, Any], place: str, *, has_verdict: bool, is_column: bool = True) -> None:
        """Refuses a row that would be trained although `marks`, a result of `bad_marks`, say that it is bad.

        Args:
            has_verdict: The row says in another way which answer is good, so only a weight would change anything.
            is_column: The fields are the row's own, and not those of a message, a piece or a call.
        """
        for name, value in self.undeclared(marks).items():
            meant = _meant_as(name)
            if name in self._reported or (has_verdict and meant != "weight"):
                continue
            self._reported.add(name)
            new_name = "weight" if meant == "reward" else meant
            remedy = f"rename it to {new_name}"
            if meant == "reward" and is_column:
                remedy = f"set reward_column to {name!r}, or {remedy}"
            field = f"the column {name!r}" if is_column else f"the field {name!r} inside the row"
            refuse_unless_resuming(
                SteelyardError(
                    f"{place}: {field} is {shown(value)}, but has no effect, so the row would be trained as a good "
                    f"one. If it counts, {remedy}. If it does not, set unused_columns to {name!r}."
                )
            )


def bad_marks(unused: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields that say, by their name and value, that their text is not to be learnt."""
    marks = {}
    for name, value in unused.items():
        meant = _meant_as(name)
        if meant and _is_bad(value, meant):
            marks[name] = value
    return marks


@lru_cache(maxsize=4096)
def _meant_as(name: str) -> _Meant | None:
    """Returns the mark that a name seems to mean. Names such as `weight_kg` and `negative_votes` mean none."""
    words = [word for word in words_of(name) if word not in _FILLER_WORDS]
    if not words or words[-1] in NO_MISSPELLINGS or is_identifier(name):
        return None
    if near_miss(words[-1], ("weight",)):
        return "weight"
    if near_miss(words[-1], ("reward",)) or _REWARD_WORDS.intersection(words):
        return "reward"
    if len(words) == 1 and near_miss(words[0], ("negative", "neg")):
        return "negative"
    return "label" if "kto" in words else None


def _is_bad(value: Any, meant: _Meant) -> bool:
    if meant == "negative":
        return flag_in(value) is True
    if flag_in(value) is False:
        return True
    if meant == "label":
        return False
    value = as_scalar(unpacked(value))
    with suppress(RowError):  # it holds no number
        if isinstance(value, list | tuple):  # among the weights of tokens, 0 is only context
            return any(as_weight(item, "") < 0 for item in value)
        return as_weight(value, "") <= 0
    return False

"""The keys that weight a row, a message or a piece, in the spellings of TRL, ms-swift, xtuner, LLaMA-Factory and
Axolotl."""

import math
from contextlib import suppress
from typing import Literal, NamedTuple

from steelyard.corrections import corrected
from steelyard.data.rows import Fields, RowError
from steelyard.data.values import as_flag, as_scalar, as_weight, flag_in, is_blank, is_true_or_false, unpacked

Level = Literal["row", "message", "piece"]

WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale")
_TRAIN_KEYS = ("train", "training", "loss", "loss_mask")  # false is weight 0
_NEGATIVE_KEYS = ("negative", "negative_mask", "is_negative")
_GOOD_KEYS = ("label", "kto_tag")  # false is negative
MARK_KEYS = (*WEIGHT_KEYS, *_TRAIN_KEYS, *_NEGATIVE_KEYS, *_GOOD_KEYS)
_READ_BY_0_1 = {"row": {"weight", "negative"}, "message": {"weight", "train", "training"}, "piece": {"weight"}}


class Marks(NamedTuple):
    weight: float | None = None  # None where no key gives one
    negative: bool = False

    def signed_weight(self, default: float) -> float:
        weight = default if self.weight is None else self.weight
        return -abs(weight) if self.negative and weight else weight


def take_marks(fields: Fields, level: Level, prefix: str = "") -> Marks:
    """Takes the marks out of `fields`. A key whose value is no mark, such as a class under `label`, stays there.

    A row's own `label` always stays, since only the whole set can tell whether that holds classes.
    """
    if not fields.has(*MARK_KEYS):
        return Marks()
    weights: list[float] = []
    negative = False
    for key in filter(fields.has, MARK_KEYS):
        if not _is_mark(fields, key, level):
            continue
        name, value = prefix + fields.key(key), fields.take(key)
        if is_blank(value):
            continue
        if key in WEIGHT_KEYS:
            weights.append(as_weight(value, name))
        elif key in _TRAIN_KEYS:
            weights.append(float(as_flag(value, name)))
        else:
            negative |= as_flag(value, name) == (key in _NEGATIVE_KEYS)
        if key not in _READ_BY_0_1[level] or (level != "row" and fields.key(key) != key):
            corrected("marks")
    return Marks(math.prod(weights) if weights else None, negative)


def _is_mark(fields: Fields, key: str, level: Level) -> bool:
    """Steelyard's own keys are always marks, so that a bad value is an error. Others may mean something else."""
    value = fields.get(key)
    if key in _READ_BY_0_1[level] or key == "negative":
        return True
    if key == "label":
        return level != "row" and is_true_or_false(value)
    if key == "loss" and level == "row":  # a number there is more likely a model's loss on the row
        return is_true_or_false(value)
    if key == "negative_mask":  # one value for each token is read with the tokens
        return not isinstance(as_scalar(unpacked(value)), list | tuple)
    if key in WEIGHT_KEYS:
        with suppress(RowError):
            as_weight(value, key)
            return True
        return False
    return flag_in(value) is not None

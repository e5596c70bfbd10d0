"""Reads the weights of rows, messages and pieces, and multiplies them.

A mark is a key that gives a weight or a sign. The keys of TRL, ms-swift, xtuner, LLaMA-Factory and Axolotl count too.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from steelyard.data.rows.fields import Fields, RowError, RowWarnings, near_miss, shown
from steelyard.data.rows.unused import warn_of_unused_keys
from steelyard.data.rows.values import (
    as_flag,
    as_list,
    as_scalar,
    as_text,
    as_weight,
    flag_in,
    is_blank,
    is_true_or_false,
    unpacked,
)
from steelyard.data.weights.pieces import Piece
from steelyard.errors import SteelyardError
from steelyard.example import MAX_WEIGHT, within_weight_limit

Level = Literal["row", "message", "piece"]

WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale")
_TRAIN_KEYS = ("train", "training", "loss", "loss_mask")  # false means weight 0
_NEGATIVE_KEYS = ("negative", "negative_mask", "is_negative")
_GOOD_KEYS = ("label", "kto_tag")  # false means negative
MARK_KEYS = (*WEIGHT_KEYS, *_TRAIN_KEYS, *_NEGATIVE_KEYS, *_GOOD_KEYS)
_OWN_KEYS = {
    "row": {"weight", "negative"},
    "message": {"weight", "negative", "train", "training"},
    "piece": {"weight", "negative"},
}
_NEGATIVE_CLASS_NAMES = {"false", "no", "bad", "wrong", "incorrect", "rejected", "undesirable"}
UNTRAINED_NEGATIVE = "Text that is marked as negative is context, so the mark has no effect. Give it a weight too."


class Marks(NamedTuple):
    weight: float | None = None  # None if no key gives a weight
    negative: bool = False

    def signed_weight(self, default: float) -> float:
        weight = default if self.weight is None else self.weight
        return -abs(weight) if self.negative and weight else weight


def take_marks(fields: Fields, level: Level, prefix: str = "") -> Marks:
    """Removes the marks from `fields`. A key whose value is not a mark, such as a class under `label`, stays.

    A row's own `label` always stays, because only the whole set shows whether that column holds classes.
    """
    if not fields.has(*MARK_KEYS):
        return Marks()
    weights: list[float] = []
    negative = False
    for key in filter(fields.has, MARK_KEYS):
        if not _is_mark(fields, key, level):
            continue
        name = prefix + fields.key(key)
        value = fields.take(key)
        if is_blank(value):
            continue
        if key in WEIGHT_KEYS:
            weights.append(as_weight(value, name))
        elif key in _TRAIN_KEYS:
            weights.append(float(as_flag(value, name)))
        elif key in _NEGATIVE_KEYS:
            negative |= as_flag(value, name)
        else:
            negative |= not as_flag(value, name)
    return Marks(math.prod(weights) if weights else None, negative)


def _is_mark(fields: Fields, key: str, level: Level) -> bool:
    """Whether a key is a mark. Steelyard's own keys always are, so that a bad value raises an error."""
    value = fields.get(key)
    if key in _OWN_KEYS[level]:
        return True
    if key == "label":
        return level != "row" and is_true_or_false(value)
    if key == "loss" and level == "row":  # a number there is more likely a model's loss on the row
        return is_true_or_false(value)
    if key == "negative_mask":  # a list has one value for each token, and is read with the tokens
        return not isinstance(as_scalar(unpacked(value)), list | tuple)
    if key in WEIGHT_KEYS:
        with suppress(RowError):
            as_weight(value, key)
            return True
        return False
    return flag_in(value) is not None


def parse_pieces(value: Any, name: str, warnings: RowWarnings, default_weight: float = 1.0) -> list[Piece]:
    """Reads pieces from `{"text", "weight"}` objects, `[text, weight]` pairs or strings."""
    items = as_list(value, name, '[{"text": "...", "weight": 1}]')
    return [_parse_piece(item, f"{name}[{index}]", warnings, default_weight) for index, item in enumerate(items)]


def _parse_piece(item: Any, name: str, warnings: RowWarnings, default_weight: float) -> Piece:
    if isinstance(item, str):
        item = {"text": item}
    elif isinstance(item, list | tuple) and len(item) == 2:
        item = {"text": item[0], "weight": item[1]}
    elif not isinstance(item, Mapping):
        raise RowError(f'{name} is {shown(item)}. Give an object such as {{"text": "...", "weight": 1}}.')
    fields = Fields(item)
    kind = fields.take("type")
    if kind not in (None, "text"):
        raise RowError(f"{name} has the type {shown(kind)}. Only text can be trained; remove the part.")
    text = fields.take("text")
    marks = take_marks(fields, "piece", f"{name}.")
    part = part_name(fields.take("name"))
    for key, value in fields.rest.items():
        meant = None if value is None else near_miss(key, ("text", "weight"))
        if meant:
            raise RowError(f"{name} has the unknown field {shown(key)}. Did you mean {meant!r}?")
    warn_of_unused_keys(fields.rest, "piece", warnings)
    if marks.negative and marks.weight is None and not default_weight:
        warnings.add(UNTRAINED_NEGATIVE)
    return Piece(as_text(text, f"{name}.text"), marks.signed_weight(default_weight), name=part)


def part_name(value: Any) -> str:
    return "" if is_blank(value) else str(as_scalar(value)).strip()


def scaled(pieces: Sequence[Piece], factor: float) -> list[Piece]:
    """Applies the weight of a row or a message. A prompt is never negated."""
    if factor == 1:
        return list(pieces)
    weights = [piece.weight for piece in pieces]
    if factor < 0:
        weights = [0.0 if piece.role == "prompt" else piece.weight for piece in pieces]
    products = scaled_weights(weights, factor)
    return [Piece(piece.text, weight, *piece[2:]) for piece, weight in zip(pieces, products, strict=True)]


def scaled_weights(weights: Sequence[float], factor: float) -> list[float]:
    """Multiplies weights by a factor.

    If the factor and some of the weights are negative, those weights stay negative and the others become 0.
    """
    if factor < 0 and min(weights, default=0) < 0:
        weights = [min(weight, 0.0) for weight in weights]
        factor = -factor
    products = [weight * factor or 0.0 for weight in weights]  # never -0.0
    check_limit(products)
    return products


class RowMarks:
    """Reads each row's weight and sign, for the rows of one set."""

    def __init__(self, classes: Sequence[str] | None, warnings: RowWarnings, *, labels_are_signs: bool) -> None:
        """`classes` are the names of the `label` column's classes, if it is known to hold classes."""
        self._classes = classes
        self._warnings = warnings
        self._labels_are_signs = labels_are_signs
        self._labels_seen: dict[bool, Any] = {}  # one label that is a flag (key False) and one that is not (key True)

    def take(self, fields: Fields) -> Marks:
        marks = take_marks(fields, "row")
        return marks._replace(negative=self._label_is_false(fields) or marks.negative)

    def _label_is_false(self, fields: Fields) -> bool:
        """Reads TRL's `label`.

        Beside a completion, or for KTO, any flag counts. Elsewhere only true and false do, because 0 and 1 are more
        likely to be classes.
        """
        label = as_scalar(fields.get("label"))
        warnings = self._warnings
        if is_blank(label):
            return False
        flag = flag_in(label)
        takes_any_flag = fields.has("completion") or (self._labels_are_signs and not fields.has("chosen"))
        if self._classes:
            if len(self._classes) == 2 and _NEGATIVE_CLASS_NAMES.intersection(map(str.lower, self._classes)):
                warnings.add(
                    f"label holds the classes {shown(self._classes)}, so it marks no row as bad. Use negative."
                )
            return False
        if not takes_any_flag and not is_true_or_false(label):
            if flag is False and fields.has("messages", "conversations", "pieces", "input_ids", "instruction"):
                warnings.add(f"label {shown(label)} is only kept as meta. To mark a bad row, write false.")
            return False
        self._labels_seen[flag is None] = label
        if len(self._labels_seen) > 1:
            both = " and ".join(map(shown, self._labels_seen.values()))
            raise SteelyardError(
                f"{warnings.place}: label holds both {both}, "
                "so it is unclear whether it marks bad completions or classes. If classes, rename the column."
            )
        if flag is None:
            return False
        fields.take("label")
        is_as_in_trl = isinstance(label, bool) and fields.has("completion", "messages", "conversations")
        if not flag and not is_as_in_trl and not self._labels_are_signs:
            warnings.add(f"label {shown(label)} marks a negative row. If it is a class, rename the column.")
        return not flag


def check_limit(weights: Iterable[float]) -> None:
    if not within_weight_limit(weights):
        raise RowError(f"its weights overflow the limit of {MAX_WEIGHT:g}. Use smaller ones; only their ratios matter.")

"""Turns a confusion matrix into a heat map. The result is plain text and colours, which the page escapes."""

from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

from steelyard.report.metrics import commonest_confusions
from steelyard.report.tables import cell_text, signed_colour

_MAX_NUMBERED_CLASSES = 30  # with more classes, the cells are too small to show their counts
_MAX_CLASSES = 80
_CELL_SIZES = {"large": 8, "medium": _MAX_NUMBERED_CLASSES, "small": _MAX_CLASSES}  # the most classes for each size
_LISTED_CONFUSIONS = 10
_NAME_CHARACTERS = 48


class Cell(NamedTuple):
    text: str
    tooltip: str
    colour: str


class ConfusionMap(NamedTuple):
    title: str
    size: str  # the CSS class that sets the cells' size
    rows: list[tuple[str, list[Cell | None]]]  # a true class, and a cell for each predicted one that occurs
    commonest: list[tuple[str, str, str]]  # the true class, the predicted one, and "9 of 40"


def confusion_map(counts: Mapping[str, Mapping[str, float]]) -> ConfusionMap:
    """Draws `counts[true][predicted]`, which may be sparse. With too many classes, only the most confused are kept."""
    totals = {true: sum(row.values()) for true, row in counts.items()}
    confusions = commonest_confusions(counts)
    labels = list(counts)
    title = "Confusion matrix"
    if len(labels) > _MAX_CLASSES:
        confused = dict.fromkeys(label for true, predicted, _ in confusions for label in (true, predicted))
        labels = list(islice(confused, _MAX_NUMBERED_CLASSES))  # this order puts confused classes next to each other
        title += f" of the {len(labels)} most confused of {len(counts):,} classes"
    names = {label: cell_text(label, _NAME_CHARACTERS) for label in labels}

    # Mistakes are shaded relative to the worst one. Otherwise all mistakes of a good model would look equally pale.
    worst_share = max((count / totals[true] for true, _, count in confusions), default=1)

    def cell(true: str, predicted: str) -> Cell | None:
        count = counts[true].get(predicted)
        if not count:
            return None
        is_right = true == predicted
        deepest_share = 1 if is_right else worst_share
        intensity = 0.15 + 0.85 * count / totals[true] / deepest_share
        colour = signed_colour(intensity if is_right else -intensity)
        tooltip = f"{names[true]} → {names[predicted]}: {_count(count)} of {_count(totals[true])}"
        return Cell(_count(count), tooltip, colour)

    size = next(size for size, limit in _CELL_SIZES.items() if len(labels) <= limit)
    rows = [(names[true], [cell(true, predicted) for predicted in labels]) for true in labels]
    commonest = [
        (cell_text(true), cell_text(predicted), f"{_count(count)} of {_count(totals[true])}")
        for true, predicted, count in confusions[:_LISTED_CONFUSIONS]
    ]
    return ConfusionMap(title, size, rows, commonest)


def _count(rows: float) -> str:
    """Formats a number of rows. It can be fractional, because a tie is split between the tied classes."""
    return f"{rows:.2g}" if rows < 1 else f"{rows:,.1f}".removesuffix(".0")

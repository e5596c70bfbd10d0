"""Progress on stderr."""

import sys
from typing import Any

from tqdm.auto import tqdm

from steelyard.colours import harmless, printable


def progress_bar(
    total: int, description: str, unit: str, *, shown: bool, leave: bool = True, brisk: bool = False, done: int = 0
) -> "tqdm[Any]":
    """A bar with the time left. In a log file, where every redraw stays, it redraws seldom, or if `brisk` less so."""
    interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        total=total,
        initial=done,
        desc=printable(description),
        unit=unit,
        disable=not shown,
        leave=leave,
        position=None if interactive else 0,  # a second line would take escape codes
        dynamic_ncols=True,
        mininterval=0.2 if interactive else 3 if brisk else 15,
        miniters=0,
        maxinterval=60,
        smoothing=0.1,
    )


def show(text: str) -> None:
    """A line on stderr that does not break a bar."""
    tqdm.write(harmless(text), file=sys.stderr)

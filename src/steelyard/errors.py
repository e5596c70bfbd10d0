"""The one exception for mistakes that a user can fix, and helpers for its messages."""

from collections.abc import Iterable
from difflib import get_close_matches

from steelyard.colours import printable_lines


class SteelyardError(ValueError):
    """Raised for bad input, with a message that names the place and the remedy. The command exits with 2."""

    def __init__(self, message: str = "") -> None:
        # A message may quote data, and a traceback prints it as it is. Escaping it a second time changes nothing.
        super().__init__(printable_lines(message))


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns a sentence, with a leading space, that offers the nearest known name; empty if none is near."""
    nearest = get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Returns what another library's exception says, short enough to quote in a message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def counted(count: int, noun: str) -> str:
    """Formats a count with its noun: `1 row`, `2,500 rows`."""
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"

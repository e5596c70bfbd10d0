"""Things a user should know that do not stop the work.

They are warnings of the `steelyard` logger, which Python prints to stderr unless told otherwise.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from steelyard.colours import harmless

logger = logging.getLogger("steelyard")
_records: ContextVar[tuple[list[str], ...]] = ContextVar("notices", default=())


def notice(message: str) -> None:
    for record in _records.get():
        record.append(message)
    logger.warning(harmless(message))


@cache
def notice_once(message: str) -> None:
    """For code that a user's loop calls at every step."""
    notice(message)


@contextmanager
def recording(record: list[str]) -> Iterator[None]:
    """Notices given inside are also added to `record`."""
    token = _records.set((*_records.get(), record))
    try:
        yield
    finally:
        _records.reset(token)

"""Things a user should know that do not stop the work.

They are warnings of the `steelyard` logger, which Python prints to stderr unless told otherwise.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

logger = logging.getLogger("steelyard")
_record: ContextVar[list[str] | None] = ContextVar("notices", default=None)


def notice(message: str) -> None:
    if (record := _record.get()) is not None:
        record.append(message)
    logger.warning(message)


@cache
def notice_once(message: str) -> None:
    """For code that a user's loop calls at every step."""
    notice(message)


@contextmanager
def recording(record: list[str]) -> Iterator[None]:
    """Notices given inside are also added to `record`."""
    token = _record.set(record)
    try:
        yield
    finally:
        _record.reset(token)

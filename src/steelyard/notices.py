"""Things a user should know that do not stop the work.

They are warnings of the `steelyard` logger, which Python prints to stderr unless told otherwise.
"""

import logging
from functools import cache

logger = logging.getLogger("steelyard")


def notice(message: str) -> None:
    logger.warning(message)


@cache
def notice_once(message: str) -> None:
    """For code that a user's loop calls at every step."""
    notice(message)

"""Turns Ctrl-C and SIGTERM into a request, which the loop answers once it has saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

_NAMES = ("SIGINT", "SIGTERM", "SIGBREAK")  # the last is Windows' own


class Interrupted(BaseException):
    """Ends work that can be done again."""


class StopRequest:
    def __init__(self) -> None:
        self.number = 0  # of the signal, once one has come
        self._at_once = self._repeatable = False

    @contextmanager
    def listening(self, *, alone: bool, enabled: bool) -> Iterator[None]:
        """For a process that is `alone`, a second Ctrl-C stops at once. Launchers repeat signals by themselves."""
        self._repeatable = not alone
        with ExitStack() as stack:
            for name in _NAMES if enabled and threading.current_thread() is threading.main_thread() else ():
                number = getattr(signal, name, None)
                if number is not None and signal.getsignal(number) not in (signal.SIG_IGN, None):
                    stack.callback(signal.signal, number, signal.signal(number, self._handle))
            yield

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Inside, a request to a process that is alone raises `Interrupted`."""
        self._at_once = not self._repeatable
        try:
            if self.number and self._at_once:
                raise Interrupted
            yield
        finally:
            self._at_once = False

    def leave(self) -> NoReturn:
        """As the signal would have, but through every `finally`."""
        if self.number == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + (self.number or signal.SIGTERM))

    def _handle(self, number: int, _: Any) -> None:
        if self.number == number == signal.SIGINT and not self._repeatable:
            raise KeyboardInterrupt
        self.number = number
        if self._at_once:
            self._at_once = False
            raise Interrupted

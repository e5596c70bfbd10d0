"""Turns Ctrl-C and SIGTERM into a request to stop, so that the loop can save before it exits."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

_NAMES = ("SIGINT", "SIGTERM", "SIGBREAK")  # SIGBREAK exists only on Windows


class Interrupted(BaseException):
    """Raised when a signal arrives during an evaluation. A resumed run repeats that evaluation."""


class StopRequest:
    """Records a signal until the loop is ready to stop."""

    def __init__(self) -> None:
        self.signal_number = 0  # 0 until a signal arrives
        self._interrupts = False
        self._single_rank = False

    @contextmanager
    def listening(self, *, single_rank: bool, enabled: bool) -> Iterator[None]:
        """Catches the signals inside the block.

        With a `single_rank`, a second Ctrl-C stops at once. With several it does not, as launchers repeat signals.
        """
        self._single_rank = single_rank
        with ExitStack() as stack:
            if enabled and threading.current_thread() is threading.main_thread():
                for name in _NAMES:
                    number = getattr(signal, name, None)
                    if number is not None and signal.getsignal(number) not in (signal.SIG_IGN, None):
                        previous_handler = signal.signal(number, self._handle)
                        stack.callback(signal.signal, number, previous_handler)
            yield

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Makes a signal raise `Interrupted` inside the block, if there is a single rank."""
        self._interrupts = self._single_rank
        try:
            if self.signal_number and self._interrupts:
                raise Interrupted
            yield
        finally:
            self._interrupts = False

    def exit(self) -> NoReturn:
        """Exits as the signal would have, but runs every `finally` block first."""
        if self.signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + (self.signal_number or signal.SIGTERM))

    def _handle(self, number: int, _: Any) -> None:
        if self.signal_number == number == signal.SIGINT and self._single_rank:
            raise KeyboardInterrupt
        self.signal_number = number
        if self._interrupts:
            self._interrupts = False
            raise Interrupted

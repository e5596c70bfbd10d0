"""Progress bars and messages on stderr."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from steelyard.colours import printable, printable_lines


class _LogLines(tqdm):  # type: ignore[type-arg]
    """Prints progress as whole lines, with no carriage return, for log files."""

    def __init__(self, **options: Any) -> None:
        self._shown: tuple[Any, Any] = (options["initial"], None)  # the count and the postfix of the last line
        super().__init__(**options, bar_format="{desc}: {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]")

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None and self._shown != (self.n, self.postfix):
            self._shown = (self.n, self.postfix)
            print(self, file=sys.stderr, flush=True)

    def refresh(self, nolock: bool = False, lock_args: Any = None) -> None:
        if not nolock:  # tqdm passes `nolock` when it redraws a bar after a message, which a log does not need
            super().refresh(lock_args=lock_args)

    def clear(self, nolock: bool = False) -> None:
        pass

    def close(self) -> None:
        if not self.disable and self.leave:
            self.display()
        self.disable = True
        self._instances.discard(self)  # type: ignore[attr-defined]  # or later bars would keep a line free for it


@contextmanager
def progress_bar(
    total: int | None,
    description: str,
    unit: str,
    *,
    shown: bool,
    leave: bool = True,
    log_interval: int = 15,
    done: int = 0,
    delay: int = 0,
) -> Iterator["tqdm[Any]"]:
    """Shows a tqdm bar after `delay` seconds. Where stderr is a file, it prints a line every `log_interval` instead."""
    interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    # On a terminal, transformers' own handler would write into the bar's line.
    library = logging.getLogger("transformers")
    redirected = []
    if shown and sys.stderr.isatty() and library.handlers:
        redirected.append(library)
    bar_class = tqdm if interactive else _LogLines
    with (
        logging_redirect_tqdm(redirected),
        bar_class(
            total=total,
            initial=done,
            desc=printable(description),
            unit=unit,
            disable=not shown,
            leave=leave,
            delay=delay,
            dynamic_ncols=True,
            mininterval=0.2 if interactive else log_interval,
            miniters=0,
            maxinterval=60,
            smoothing=0.1,
        ) as bar,
    ):
        yield bar


def show(text: str) -> None:
    """Prints a line to stderr without breaking a progress bar."""
    tqdm.write(printable_lines(text), file=sys.stderr)


def note(text: str) -> None:
    """Prints a message that is not a warning, even if progress is turned off. Only rank 0 prints it."""
    if os.environ.get("RANK", "0") == "0":
        show(text)

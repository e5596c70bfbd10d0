"""Warnings of the `steelyard` logger, which Python prints to stderr unless told otherwise."""

import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, Generic, NamedTuple, TypeVar

from tqdm import tqdm

from steelyard.colours import printable_lines
from steelyard.errors import SteelyardError, first_line

Result = TypeVar("Result")


class _Subject(NamedTuple):
    """The set that warnings are about."""

    label: str
    outer_records: int  # how many `recording_warnings` blocks were open when `about_set` was entered


logger = logging.getLogger("steelyard")
_subject: ContextVar[_Subject | None] = ContextVar("subject", default=None)
_records: ContextVar[tuple[list[str], ...]] = ContextVar("records", default=())
_given_in_run: ContextVar[set[str]] = ContextVar("given_in_run")
_kinds_given: ContextVar[set[str]] = ContextVar("kinds_given")
_is_muted = ContextVar("is_muted", default=False)
given_outside_runs: set[str] = set()
resuming = ContextVar("resuming", default=False)  # true while a run that another release began reads its data
# What other libraries say that a user can do nothing about, by logger. It is dropped during a run, and only then.
_SUPPRESSED = {
    "transformers.models.led.modeling_led": "Input ids are automatically padded",
    "bitsandbytes.backends.cpu.ops": "Failed to load CPU gemm_4bit_forward",
}


@contextmanager
def temporarily(variable: ContextVar[Result], value: Result) -> Iterator[None]:
    """Sets a context variable for the length of a `with` block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def without_warnings() -> AbstractContextManager[None]:
    """Drops all warnings. Use it for work that is repeated elsewhere, and gives its warnings there."""
    return temporarily(_is_muted, True)


def warn(message: str) -> None:
    if _is_muted.get():
        return
    kinds = _kinds_given.get(None)
    if kinds is not None:
        kind = re.sub(r"\d[\d,]*|s\b", "", message.partition("\n")[0])  # without numbers and plurals
        if kind in kinds:
            return
        kinds.add(kind)
    _record(message)
    with tqdm.external_write_mode(sys.stderr):  # above any progress bar, and not into it
        prefix = "" if logger.hasHandlers() else "warning: "  # Python's handler of last resort adds no level
        logger.warning(prefix + printable_lines(_labelled(message)))


def warn_once(message: str) -> None:
    """Warns once in each run, for code that is called at every step. Outside a run, once in the process."""
    if _is_muted.get():
        return
    given = _given_in_run.get(given_outside_runs)
    labelled = _labelled(message)
    if labelled in given:
        _record(message)
    else:
        given.add(labelled)
        warn(message)


@contextmanager
def warning_on_failure(what: str, remedy: str = "") -> Iterator[None]:
    """Turns any exception into a warning, for work whose failure must not end a run."""
    try:
        yield
    except Exception as error:
        warn(f"Could not {what} ({type(error).__name__}: {first_line(error)}).{remedy}")


def about_set(label: str) -> AbstractContextManager[None]:
    """Starts each warning that is given inside with `label`, whose last word is a set's name: "Evaluation set val".

    A record that is opened inside keeps its warnings without the label, since they may be repeated for another set.
    """
    return temporarily(_subject, _Subject(label, len(_records.get())))


def about_no_set() -> AbstractContextManager[None]:
    """Suspends `about_set` for warnings about the model or the machine, so that they are not repeated for each set."""
    return temporarily(_subject, None)


def refuse_unless_resuming(error: SteelyardError) -> None:
    """Refuses data that is readable but probably misunderstood. A resumed run on such data only gets a warning."""
    if not resuming.get():
        raise error
    warn_once(f"This run goes on as it began, but a new one would be refused: {error}")


@contextmanager
def run_scope() -> Iterator[None]:
    """Marks one run for `warn_once`. A run inside another, as from a user's evaluator, belongs to the outer one."""
    for name in _SUPPRESSED:
        logging.getLogger(name).addFilter(_is_shown)
    with temporarily(_given_in_run, _given_in_run.get(set())):
        yield


def each_kind_once(given: set[str]) -> AbstractContextManager[None]:
    """Drops a warning that differs only in its numbers from one in `given`. Use it for a stream's buffers."""
    return temporarily(_kinds_given, given)


def recording_warnings(record: list[str]) -> AbstractContextManager[None]:
    """Adds the warnings that are given inside to `record`, each once."""
    return temporarily(_records, (*_records.get(), record))


class CachedResult(Generic[Result]):
    """A result with the warnings that computing it gave, so that a later run which uses it is warned too.

    All sets share the result, so its warnings name none.
    """

    def __init__(self, compute: Callable[[], Result]) -> None:
        self._warnings: list[str] = []
        with about_no_set(), recording_warnings(self._warnings):
            self._result = compute()

    def get(self) -> Result:
        for message in self._warnings:
            with about_no_set():
                warn_once(message)
        return self._result


def cache_with_warnings(function: Callable[..., Result]) -> Callable[..., Result]:
    """Caches a function as `functools.cache` does, and repeats its `warn_once` calls in later runs."""
    remembered = cache(lambda *args: CachedResult(lambda: function(*args)))

    @wraps(function)
    def cached(*args: Any) -> Result:
        return remembered(*args).get()

    vars(cached)["cache_clear"] = remembered.cache_clear
    return cached


def _is_shown(record: logging.LogRecord) -> bool:
    return _given_in_run.get(None) is None or not str(record.msg).startswith(_SUPPRESSED[record.name])


def _record(message: str) -> None:
    subject = _subject.get()
    for depth, record in enumerate(_records.get()):
        entry = message
        if subject and depth < subject.outer_records:
            entry = _labelled(message)
        if entry not in record:
            record.append(entry)


def _labelled(message: str) -> str:
    subject = _subject.get()
    if subject is None:
        return message
    # A set may be named "text" or "a", so its name alone, somewhere in a sentence, does not show that it is meant.
    name = subject.label.rpartition(" ")[2]
    if message.startswith((f"{subject.label} ", f"{subject.label}:", f"{name} has ")):
        return message
    return f"{subject.label}: {message}"

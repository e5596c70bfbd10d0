"""Words the remedy for a setting as the user would type it: in Python, in YAML or as a flag."""

import shlex
from collections.abc import Collection
from contextlib import AbstractContextManager
from contextvars import ContextVar
from difflib import get_close_matches
from typing import Any, Literal

import yaml

from steelyard.logging import temporarily
from steelyard.settings.aliases import BY_NAME

Syntax = Literal["python", "yaml", "flags"]
_syntax: ContextVar[Syntax] = ContextVar("syntax", default="python")
_MOST_LISTED = 12
_IN_ALIASES = {ours.partition("=")[0] for alias in BY_NAME.values() for ours in alias.ours.split()}


def hints_in(syntax: Syntax) -> AbstractContextManager[None]:
    return temporarily(_syntax, syntax)


def current_syntax() -> Syntax:
    return _syntax.get()


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def spelled(**settings: Any) -> str:
    """Writes settings with their values: `lr=0.1`, `lr: 0.1` or `--lr 0.1`."""
    if _syntax.get() == "python":
        return ", ".join(f"{name}={value!r}" for name, value in settings.items())
    if _syntax.get() == "yaml":
        return " and ".join(yaml.safe_dump({name: value}).strip() for name, value in settings.items())
    return " ".join(_as_flag(name, value) for name, value in settings.items())


def _as_flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"{flag(name)} {shlex.quote(str(value))}"


def not_a_setting(name: str, known: Collection[str]) -> str:
    """Explains an unknown name: by the table of other libraries' names, or else as a typo."""
    shown = flag if _syntax.get() == "flags" else str
    start = f"{flag(name) if _syntax.get() == 'flags' else repr(name)} is not a setting"
    theirs = next(iter(get_close_matches(name, [*BY_NAME, *known], n=1, cutoff=0.95)), None)
    if theirs not in known and (alias := BY_NAME.get(theirs or "")):
        if not alias.ours:
            return f"{start}. {alias.note} Leave it out."
        for ours, _, value in (option.partition("=") for option in alias.ours.split()):
            if ours in known:
                remedy = spelled(**{ours: yaml.safe_load(value)}) if value else shown(ours)
                return f"{start}. Use {remedy}. {alias.note}".rstrip()
        if alias.ours in ("model", "data", "evals") and _syntax.get() == "python":
            return f"{start}. Pass it as the argument {alias.ours}, where the function has that."
    listed = ", ".join(map(shown, known)) if len(known) <= _MOST_LISTED else "listed in docs/reference/settings.md"
    if (theirs in BY_NAME and theirs not in known) or name in _IN_ALIASES:
        return f"{start} here, only of a training run as a whole. The settings are {listed}."
    if nearest := get_close_matches(name, known, n=1, cutoff=0.7):
        return f"{start}. Did you mean {shown(nearest[0])!r}?"
    return f"{start}. The settings are {listed}."

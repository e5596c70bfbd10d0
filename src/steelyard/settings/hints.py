"""Formats settings for error messages in the syntax that the user is typing: Python, YAML or flags."""

import shlex
from collections.abc import Collection
from contextlib import AbstractContextManager
from contextvars import ContextVar
from difflib import get_close_matches
from typing import Any, Literal

import yaml

from steelyard.logging import temporarily
from steelyard.settings.aliases import BY_NAME, Alias

Syntax = Literal["python", "yaml", "flags"]
_syntax: ContextVar[Syntax] = ContextVar("syntax", default="python")
_MOST_LISTED = 12  # with more settings than this, an error points to the manual instead of listing them
_ALIAS_SIMILARITY = 0.95
_TYPO_SIMILARITY = 0.7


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
    """Writes the error for an unknown setting, which may be another library's name or a typo."""
    is_flag = _syntax.get() == "flags"
    quoted = flag(name) if is_flag else repr(name)
    start = f"{quoted} is not a setting"

    alias = _find_alias(name, known)
    if alias and (remedy := _alias_remedy(alias, known)):
        return f"{start}. {remedy}"

    listed = "listed in docs/reference/settings.md"
    if len(known) <= _MOST_LISTED:
        listed = ", ".join(map(_as_typed, known))
    if alias or _is_target_of_alias(name):
        return f"{start} here, only of a training run as a whole. The settings are {listed}."
    if nearest := get_close_matches(name, known, n=1, cutoff=_TYPO_SIMILARITY):
        return f"{start}. Did you mean {_as_typed(nearest[0])!r}?"
    return f"{start}. The settings are {listed}."


def _as_typed(name: str) -> str:
    return flag(name) if _syntax.get() == "flags" else name


def _find_alias(name: str, known: Collection[str]) -> Alias | None:
    """Looks a name up among those of other libraries, allowing for a very small typo."""
    matches = get_close_matches(name, [*BY_NAME, *known], n=1, cutoff=_ALIAS_SIMILARITY)
    if not matches or matches[0] in known:
        return None
    return BY_NAME[matches[0]]


def _alias_remedy(alias: Alias, known: Collection[str]) -> str | None:
    """Says what to use instead. Returns None if the called function has no equivalent setting."""
    if not alias.ours:
        return f"{alias.note} Leave it out."
    for option in alias.ours.split():
        name, _, value = option.partition("=")
        if name in known:
            replacement = spelled(**{name: yaml.safe_load(value)}) if value else _as_typed(name)
            return f"Use {replacement}. {alias.note}".rstrip()
    if alias.ours in ("model", "data", "evals") and _syntax.get() == "python":
        return f"Pass it as the argument {alias.ours}, if the function has that argument."
    return None


def _is_target_of_alias(name: str) -> bool:
    for alias in BY_NAME.values():
        for option in alias.ours.split():
            if option.partition("=")[0] == name:
                return True
    return False

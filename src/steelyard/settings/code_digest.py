"""Hashes what a user's function does, so that a run can tell when it is resumed with another."""

import dis
import hashlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any

_JUMPS = {*dis.hasjrel, *dis.hasjabs}


def code_digest(function: Any) -> str:
    """Hashes a function's bytecode, its constants, and the functions of its own module that it calls.

    Comments, layout and the file's place do not count. Of the values that it takes from outside, only numbers do:
    its defaults, those of its closure that it never changes, and globals whose names are in capitals. Any other may
    well differ each time that the same script is run, as a path or a start time does.
    """
    description = repr(list(_described(function, set())))
    return f"{sys.implementation.cache_tag}:{hashlib.sha256(description.encode()).hexdigest()[:16]}"


def has_changed(before: str | None, now: str | None) -> bool:
    """Compares two digests. Those of different versions of Python cannot be compared, and count as the same."""
    if before is None or now is None:
        return False
    return before.partition(":")[0] == now.partition(":")[0] and before != now


def _described(value: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(value, int | float):
        yield value
    elif isinstance(value, partial):
        for part in (value.func, *value.args, *(value.keywords[name] for name in sorted(value.keywords))):
            yield from _described(part, seen)
    elif inspect.ismethod(value):
        yield from _described(value.__func__, seen)
    elif isinstance(value, FunctionType):
        if id(value) not in seen:
            seen.add(id(value))
            yield from _described_function(value, seen)
    elif callable(value) and not isinstance(value, type):
        yield type(value).__qualname__
        # A torch module's __call__ is torch's, and its forward is the user's.
        method = getattr(type(value), "forward", type(value).__call__)
        if isinstance(method, FunctionType):
            yield from _described(method, seen)


def _described_function(function: FunctionType, seen: set[int]) -> Iterator[Any]:
    if hasattr(function, "__wrapped__"):  # the decorator may be a library's, which an upgrade would change
        yield from _described(function.__wrapped__, seen)
        return
    instructions = list(_instructions(function.__code__))
    yield instructions
    changed = {name for operation, name in instructions if operation in ("STORE_DEREF", "STORE_GLOBAL")}
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            if name not in changed and not hasattr(cell.cell_contents, "parameters"):
                values.append(cell.cell_contents)
    for name in dict.fromkeys(name for operation, name in instructions if operation == "LOAD_GLOBAL"):
        value = function.__globals__.get(name)
        is_neighbour = getattr(value, "__module__", None) == function.__module__ and isinstance(value, FunctionType)
        if name not in changed and (is_neighbour or name.isupper()):
            values.append(value)
    for value in values:
        yield from _described(value, seen)


def _instructions(code: CodeType) -> Iterator[tuple[str, str]]:
    """Yields each operation with its argument, less what depends on how the lines are laid out."""
    for instruction in dis.get_instructions(code):
        argument = instruction.argval
        if instruction.opname in ("NOP", "EXTENDED_ARG"):
            continue
        if isinstance(argument, CodeType):
            yield from _instructions(argument)
        elif instruction.opcode in _JUMPS:
            yield instruction.opname, ""
        elif isinstance(argument, frozenset):  # whose order differs from process to process
            yield instruction.opname, repr(sorted(map(repr, argument)))
        elif instruction.opcode in dis.hasconst:
            yield instruction.opname, repr(argument)
        else:
            yield instruction.opname, str(argument)

"""Hashes the code of a user's function, so that a resumed run can detect that the function has changed."""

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

    Comments, formatting and the file's location do not affect the digest. Outside values affect it only if they are
    numbers, and only these: default arguments, closure variables that the function never assigns, and globals with
    upper-case names. Other values, such as a path or a start time, may differ each time that the script runs.
    """
    description = repr(list(_described(function, set())))
    return f"{sys.implementation.cache_tag}:{hashlib.sha256(description.encode()).hexdigest()[:16]}"


def has_changed(before: str | None, now: str | None) -> bool:
    """Compares two digests. Digests from different Python versions cannot be compared, and count as unchanged."""
    if before is None or now is None:
        return False
    is_same_python = before.partition(":")[0] == now.partition(":")[0]
    return is_same_python and before != now


def _described(value: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(value, int | float):
        yield value
    elif isinstance(value, partial):
        keywords = [value.keywords[name] for name in sorted(value.keywords)]
        for part in (value.func, *value.args, *keywords):
            yield from _described(part, seen)
    elif inspect.ismethod(value):
        yield from _described(value.__func__, seen)
    elif isinstance(value, FunctionType):
        if id(value) not in seen:
            seen.add(id(value))
            yield from _described_function(value, seen)
    elif callable(value) and not isinstance(value, type):
        yield type(value).__qualname__
        # The user's code of a torch module is in `forward`. Its `__call__` belongs to torch.
        method = getattr(type(value), "forward", type(value).__call__)
        if isinstance(method, FunctionType):
            yield from _described(method, seen)


def _described_function(function: FunctionType, seen: set[int]) -> Iterator[Any]:
    if hasattr(function, "__wrapped__"):  # skip the decorator, which a library upgrade may change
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
    used_globals = dict.fromkeys(name for operation, name in instructions if operation == "LOAD_GLOBAL")
    for name in used_globals:
        value = function.__globals__.get(name)
        is_own_function = getattr(value, "__module__", None) == function.__module__ and isinstance(value, FunctionType)
        if name not in changed and (is_own_function or name.isupper()):
            values.append(value)
    for value in values:
        yield from _described(value, seen)


def _instructions(code: CodeType) -> Iterator[tuple[str, str]]:
    """Yields each operation with its argument, leaving out whatever depends on the formatting of the code."""
    for instruction in dis.get_instructions(code):
        argument = instruction.argval
        if instruction.opname in ("NOP", "EXTENDED_ARG"):
            continue
        if isinstance(argument, CodeType):
            yield from _instructions(argument)
        elif instruction.opcode in _JUMPS:
            yield instruction.opname, ""
        elif isinstance(argument, frozenset):  # its order differs between processes
            yield instruction.opname, repr(sorted(map(repr, argument)))
        elif instruction.opcode in dis.hasconst:
            yield instruction.opname, repr(argument)
        else:
            yield instruction.opname, str(argument)

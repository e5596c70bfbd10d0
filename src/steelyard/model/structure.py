"""Caches searches through a model's modules, so that they are not repeated for each step, micro-batch or token.

A large model with LoRA has thousands of modules. A walk over them takes milliseconds, during which a GPU may be idle.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar

from torch import nn

from steelyard.logging import temporarily

Result = TypeVar("Result")

_found: ContextVar[dict[Hashable, Any] | None] = ContextVar("found", default=None)


@contextmanager
def fixed_structure() -> Iterator[None]:
    """Marks work during which no model gains or loses a module, so that searches can be cached.

    A user's callback or evaluator may add or remove modules. It therefore runs in a nested context, and the end of a
    nested context clears the cache of the enclosing one.
    """
    enclosing = _found.get()
    try:
        with temporarily(_found, {}):
            yield
    finally:
        if enclosing:
            enclosing.clear()


def found_once(find: Callable[[nn.Module], Result]) -> Callable[[nn.Module], Result]:
    """Decorates a function that depends only on which modules a model has. In `fixed_structure` it runs once."""

    @wraps(find)
    def remembered(model: nn.Module) -> Result:
        found = _found.get()
        if found is None:
            return find(model)
        if (find, model) not in found:
            found[find, model] = find(model)
        return found[find, model]

    return remembered

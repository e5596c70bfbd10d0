"""The kernels that transformers downloads from the hub for a GPU's layers, and swaps when the model's mode changes."""

from collections.abc import Callable
from traceback import walk_tb
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from steelyard import compat
from steelyard.devices import is_out_of_memory
from steelyard.errors import first_line
from steelyard.logging import warn_once

Result = TypeVar("Result")


def in_use(model: nn.Module) -> bool:
    return any(map(compat.runs_hub_kernel, model.modules()))


def turn_off(model: nn.Module) -> None:
    """Gives the layers their own code back, for good."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and module.use_kernels:
            module.use_kernels = False


def set_mode(model: nn.Module, *, training: bool) -> None:
    """Calls `model.train`, which may download the kernels for that mode. Offline, the model goes on without any."""

    def without() -> nn.Module:
        turn_off(model)
        return model.train(training)

    _if_available(lambda: model.train(training), without)


def from_pretrained(kind: Any, name: str, **options: Any) -> Any:
    """Loads a model with the kernels that transformers takes by default, or without any if they cannot be had."""
    return _if_available(
        lambda: kind.from_pretrained(name, **options), lambda: kind.from_pretrained(name, use_kernels=False, **options)
    )


def _if_available(with_kernels: Callable[[], Result], without: Callable[[], Result]) -> Result:
    try:
        return with_kernels()
    except Exception as error:  # the kernels library has no exception class, so the place tells whose error it is
        places = (frame.f_code.co_name for frame, _ in walk_tb(error.__traceback__))
        if is_out_of_memory(error) or "set_use_kernels" not in places:
            raise
        warn_once(f"Going without hub kernels, which is slower (they cannot be loaded: {first_line(error)}).")
    return without()  # outside the handler, whose traceback keeps the first model alive

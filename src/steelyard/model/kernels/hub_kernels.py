"""The kernels that transformers downloads from the hub for a GPU, and swaps when the model's mode changes.

A kernel replaces the `forward` of a layer, such as a norm, or of the module that holds a function, such as RoPE.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from traceback import walk_tb
from types import MethodType
from typing import Any

from torch import nn

from steelyard import compat
from steelyard.device_memory import is_out_of_memory
from steelyard.errors import first_line
from steelyard.logging import warn_once
from steelyard.model import introspect
from steelyard.model.structure import found_once


def in_use(model: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    """Maps each layer or function that runs a hub kernel to that kernel, which takes the module first."""
    kernels = {}
    for module in _replaceable_modules(model):
        if compat.HUB_KERNEL_MARK in vars(module):
            forward = getattr(module, compat.forward_attribute(module))
            kernels[module] = getattr(forward, "__func__", forward)
    return kernels


@found_once
def _replaceable_modules(model: nn.Module) -> list[nn.Module]:
    found = []
    for module in model.modules():
        found += compat.kernel_functions(module)
        if hasattr(type(module), "kernel_layer_name"):
            found.append(module)
    return found


def name_of(module: nn.Module) -> str:
    return str(vars(type(module)).get("kernel_layer_name") or type(module).__name__)


@contextmanager
def replaced(functions: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Temporarily makes modules that run a hub kernel run other functions, which take the module first."""
    attributes = {module: compat.forward_attribute(module) for module in functions}
    kernels = {module: getattr(module, attribute) for module, attribute in attributes.items()}
    for module, attribute in attributes.items():
        setattr(module, attribute, MethodType(functions[module], module))
    try:
        yield
    finally:
        for module, attribute in attributes.items():
            setattr(module, attribute, kernels[module])


@contextmanager
def suspended(model: nn.Module) -> Iterator[None]:
    """Temporarily restores the original code of the layers and functions."""
    with replaced({module: type(module).forward for module in in_use(model)}):
        yield


def give_up(model: nn.Module, reason: str, remedy: str = "") -> None:
    """Permanently restores the original code of the layers and functions, and warns with the reason."""
    warn_once(f"Going without hub kernels, which is slower ({reason}).{remedy}")
    transformer = introspect.transformer_of(model)
    if transformer.use_kernels:
        transformer.use_kernels = False
    # transformers does not know of kernels that the user has put in, nor of those that it had loaded before it failed.
    for module in in_use(model):
        del vars(module)[compat.HUB_KERNEL_MARK]
        attribute = compat.forward_attribute(module)
        if attribute == "forward":
            del module.forward
        else:
            setattr(module, attribute, MethodType(type(module).forward, module))


def set_mode(model: nn.Module, *, training: bool) -> None:
    """Calls `model.train`, which may download the kernels for that mode. Offline, the model goes on without any."""
    if not _can_load(model, lambda: model.train(training)):
        model.train(training)


def reload(model: nn.Module) -> None:
    """Loads the kernels for the model's current device. transformers does so only when the mode changes."""
    transformer = introspect.transformer_of(model)
    if transformer.use_kernels:
        _can_load(model, lambda: transformer.set_use_kernels(True))


def from_pretrained(kind: Any, name: str, **options: Any) -> Any:
    """Loads a model with the kernels that transformers uses by default, or without any if they cannot be loaded."""
    # `from_pretrained` would fail only after it had read all the weights.
    model = kind.from_pretrained(name, use_kernels=False, **options)
    if compat.loads_hub_kernels_by_default():
        _can_load(model, lambda: model.set_use_kernels(True))
    return model


def _can_load(model: nn.Module, load_kernels: Callable[[], object]) -> bool:
    """Calls `load_kernels`. If that fails, turns the model's hub kernels off and returns False."""
    try:
        load_kernels()
    except Exception as error:  # the kernels library has no exception class, so the traceback must tell
        functions = [frame.f_code.co_name for frame, _ in walk_tb(error.__traceback__)]
        if is_out_of_memory(error) or "set_use_kernels" not in functions:
            raise
        give_up(model, f"they cannot be loaded: {first_line(error)}")
        return False
    return True

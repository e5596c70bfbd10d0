"""Settings that are a user's function: the function itself, or its name as `file.py:name` or `module:name`."""

import inspect
import re
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module, util
from pathlib import Path
from typing import Any

from steelyard.errors import SteelyardError, did_you_mean, first_line

_NAME = re.compile(r"(.+\.py|[\w.]+):\w+")


class Imported(partial[Any]):
    """A function with the name that it was imported by."""

    given: str
    __name__: str


def is_function_name(value: Any) -> bool:
    return isinstance(value, str) and bool(_NAME.fullmatch(value))


def with_absolute_path(value: Any, folder: Path = Path()) -> Any:
    """Makes the path in `file.py:name` absolute. Any other value is returned unchanged.

    The file is looked for in the working directory first, and then in `folder`.
    """
    if not is_function_name(value):
        return value
    file, _, name = value.rpartition(":")
    for path in (Path(file).expanduser(), folder / file):
        if file.endswith(".py") and path.is_file():
            return f"{path.resolve()}:{name}"
    return value


def without_folders(value: Any) -> Any:
    """Removes the folders from `file.py:name`, also in a list, so that a run can be resumed after the file moves."""
    if isinstance(value, list):
        return list(map(without_folders, value))
    return Path(value).name if is_function_name(value) else value


def name_of(function: Any) -> str:
    """Names a function for `config.yaml` and for messages."""
    if isinstance(function, str):
        return function
    if isinstance(function, Imported):
        return function.given
    if isinstance(function, partial):
        given = [*enumerate(function.args), *function.keywords.items()]
        plain = [f"{name}={value!r}" for name, value in given if isinstance(value, str | int | float)]
        return f"{name_of(function.func)}({', '.join(plain)})"
    named = function if hasattr(function, "__name__") else type(function)
    return f"{named.__module__}:{named.__name__}"


def load_function(value: Any, setting: str, *arguments: str) -> Callable[..., Any]:
    """Imports a function that is given by name, and checks that it takes these positional `arguments`."""
    function = value
    if isinstance(value, str):
        function = Imported(_imported(value, setting))
        function.given = value
        function.__name__ = value.rpartition(":")[2]
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        raise SteelyardError(f"{setting}: {name_of(value)} must be a function of ({', '.join(arguments)}).") from None
    except ValueError:  # a function written in C may have no signature
        pass
    return function


def _imported(value: str, setting: str) -> Any:
    location, _, name = value.rpartition(":")
    is_file = location.endswith(".py")
    if is_file and not Path(location).is_file():
        raise SteelyardError(
            f"{setting}: there is no file {location}. "
            "Give its path relative to the working directory or to the file of settings."
        )
    try:
        module = _module_at(location) if is_file else import_module(location)
        names = vars(module)
    except Exception as error:  # the user's code may raise anything
        remedy = "Fix it." if is_file else "Name a function as file.py:name."
        raise SteelyardError(
            f"{setting}: {location} cannot be imported ({type(error).__name__}: {first_line(error)}). {remedy}"
        ) from error
    if not callable(names.get(name)):
        hint = did_you_mean(name, names) or " Name a function at the top level of a file, as file.py:name."
        raise SteelyardError(f"{setting}: {location} has no function {name}.{hint}")
    return names[name]


def _module_at(path: str) -> Any:
    """Imports a file as a new module each time, so that edits take effect in a notebook without a restart."""
    spec: Any = util.spec_from_file_location(f"steelyard_user_{Path(path).stem}", path)
    module = util.module_from_spec(spec)
    sys.modules[spec.name] = module
    folder = str(Path(path).parent)
    sys.path.insert(0, folder)  # like a script, it may import other files from its folder
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.remove(folder)
    return module

"""Reads a YAML file of settings, within limits on its size, and finds the line of each key."""

from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from steelyard.errors import SteelyardError, first_line

_MAX_BYTES = 2**22
_MAX_VALUES = 200_000


class _Loader(yaml.SafeLoader):
    """As in YAML 1.2, `yes`, `no` and dates stay text. A setting that is a flag still takes `yes` and `no`."""

    def construct_flag_or_text(self, node: yaml.ScalarNode) -> bool | str:
        text = str(node.value)
        return {"true": True, "false": False}.get(text.lower(), text)


_Loader.add_constructor("tag:yaml.org,2002:bool", _Loader.construct_flag_or_text)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_flag_or_text)


def read_yaml(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the mapping in a file, and the place of each of its keys."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise SteelyardError(f"{path}: {error.strerror}. Give a YAML file of settings.") from None
    if len(content) > _MAX_BYTES:
        raise SteelyardError(f"{path} has over {_MAX_BYTES:,} bytes, the limit for settings. Pass data with --data.")
    try:
        loader = _Loader(content)
        root = loader.get_single_node()
        if root is None:
            return {}, {}
        _check(root, path, {})
        values = loader.construct_document(root)
    except SteelyardError:
        raise
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or first_line(error)
        raise SteelyardError(
            f"{place}: this is not YAML ({problem}). Write `name: value` lines, and quote values with {{ or :."
        ) from None
    if values is None:
        return {}, {}
    if not isinstance(values, dict):
        raise SteelyardError(f"{path}: expected `name: value` lines. Pass a data file with --data.")
    places = {str(key.value): _place(key, path) for key, _ in root.value}
    return {str(name): value for name, value in values.items()}, places


def _check(node: yaml.Node, path: Path, sizes: dict[yaml.Node, int | None]) -> int:
    """Counts the values under a node with every alias expanded, and refuses repeated keys and cycles.

    `sizes` holds the count of each node that has been visited, and None while a node is still being counted.
    """
    if node in sizes:
        size = sizes[node]
        if size is None:
            raise SteelyardError(f"{_place(node, path)}: an anchor is used inside itself. Remove that alias.")
        return size
    sizes[node] = None
    children = []
    if isinstance(node, yaml.SequenceNode):
        children = node.value
    elif isinstance(node, yaml.MappingNode):
        _check_unique_keys(node, path)
        children = list(chain.from_iterable(node.value))
    size = 1 + sum(_check(child, path, sizes) for child in children)
    sizes[node] = size
    if size > _MAX_VALUES:
        raise SteelyardError(
            f"{_place(node, path)}: with its aliases it holds over {_MAX_VALUES:,} values, the limit for settings. "
            "Use fewer aliases, and keep data in a file of its own."
        )
    return size


def _check_unique_keys(mapping: yaml.MappingNode, path: Path) -> None:
    names = set()
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode) or key.value == "<<":  # the merge key may be repeated
            continue
        if key.value in names:
            raise SteelyardError(f"{_place(key, path)}: {key.value} is set twice. Rename or remove one of them.")
        names.add(key.value)


def _place(node: yaml.Node, path: Path) -> str:
    return f"{path}, line {node.start_mark.line + 1}"

"""Reads a YAML file of settings, such as a run's `config.yaml`."""

from pathlib import Path
from typing import Any

import yaml

from steelyard.errors import SteelyardError
from steelyard.training.folder import FORMAT_VERSION


def read_config(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings in a file, and for each its place there."""
    try:
        content = path.read_bytes()
        root, values = yaml.compose(content, yaml.SafeLoader), yaml.safe_load(content)
    except OSError as error:
        raise SteelyardError(f"{path}: {error.strerror}. Give a YAML file of settings.") from None
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or getattr(error, "reason", "it is nested too deeply")
        raise SteelyardError(
            f"{place}: this is not YAML ({problem}). Write `name: value` lines, and quote values with {{ or :."
        ) from None
    if root is None or values is None:
        return {}, {}
    if not isinstance(values, dict):
        raise SteelyardError(f"{path}: expected `name: value` lines. Pass a data file with --data.")
    places: dict[str, str] = {}
    for key, _ in root.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        if key.value in places:
            raise SteelyardError(f"{place}: {key.value} is set twice. Remove one of them.")
        places[key.value] = place
    values.pop("versions", None)
    if (found := values.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise SteelyardError(f"{path} has format {found}, and this Steelyard reads {FORMAT_VERSION}. Upgrade it.")
    return {str(name): value for name, value in values.items()}, places

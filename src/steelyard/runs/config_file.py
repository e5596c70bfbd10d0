"""Reads a YAML file of settings. The command needs this before any heavy library."""

from pathlib import Path
from typing import Any

from steelyard.errors import SteelyardError
from steelyard.runs.migrations import migrated_config
from steelyard.yaml_file import read_yaml

FORMAT_VERSION = 1  # of a run's folder


def read_config(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Reads a YAML file of settings, such as a run's `config.yaml`. Also returns each setting's place in it."""
    values, places = read_yaml(path)
    values.pop("versions", None)
    found = values.pop("format_version", FORMAT_VERSION)
    if found != FORMAT_VERSION:
        raise SteelyardError(f"{path} has format {found}, which this release cannot read. Upgrade Steelyard.")
    return migrated_config(values), places

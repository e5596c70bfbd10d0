"""The files of constraints agree with what the package declares."""

import sys
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # it comes with pytest

ROOT = Path(__file__).parents[1]


def versions(lines, operator):
    """Each requirement's version after this operator, or None."""
    return {
        canonicalize_name(own.name): next((Version(s.version) for s in own.specifier if s.operator == operator), None)
        for own in map(Requirement, lines)
    }


def floors():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    return versions([*project["dependencies"], *extras], ">=")


def test_the_minimum_constraints_are_the_declared_floors():
    lines = (ROOT / "constraints-minimum.txt").read_text(encoding="utf-8").splitlines()
    assert versions([line for line in lines if line and not line.startswith("#")], "==") == floors()

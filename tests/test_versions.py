"""The files of constraints agree with what the package declares."""

import tomllib
from importlib.metadata import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version
from paths import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def versions(lines, operator):
    """Maps each requirement's name to the version after this operator, or to None if it has no such operator."""
    found = {}
    for requirement in map(Requirement, lines):
        bounds = [Version(bound.version) for bound in requirement.specifier if bound.operator == operator]
        found[canonicalize_name(requirement.name)] = bounds[0] if bounds else None
    return found


def declared(*, with_dev):
    lines = list(PROJECT["dependencies"])
    for extra, requirements in PROJECT["optional-dependencies"].items():
        if with_dev or extra != "dev":
            lines += requirements
    return lines


def pinned(name):
    lines = (ROOT / name).read_text(encoding="utf-8").splitlines()
    return versions([line for line in lines if line and not line.startswith("#")], "==")


def test_the_minimum_constraints_are_the_declared_floors():
    assert pinned("constraints-minimum.txt") == versions(declared(with_dev=False), ">=")


def test_every_dependency_is_capped_below_its_next_major_version():
    caps = versions(declared(with_dev=True), "<")
    tested = pinned("constraints.txt")
    assert {name for name, cap in caps.items() if cap is None} == {"steelyard", "regex"}  # regex's versions are dates
    for name in caps.keys() & tested.keys():
        assert caps[name] == Version(str(tested[name].major + 1)), name


def test_the_dependencies_install_on_the_oldest_python_that_is_promised():
    oldest = PROJECT["requires-python"].removeprefix(">=")
    assert f"Python {oldest} or later" in (ROOT / "README.md").read_text(encoding="utf-8")
    for name in versions(PROJECT["dependencies"], ">="):
        assert oldest in SpecifierSet(metadata(name).get("Requires-Python", "")), name

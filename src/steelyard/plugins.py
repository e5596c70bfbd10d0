"""Finds the objectives, dataset formats and evaluators: each is one module of its package, under its own name."""

import pkgutil
from importlib import import_module
from types import ModuleType

OBJECTIVES = "steelyard.losses.objectives"
FORMATS = "steelyard.data.formats"
EVALUATORS = "steelyard.evals.evaluators"


def plugin_names(package: str) -> list[str]:
    """Lists a package's modules without importing them, which keeps `--help` fast."""
    return sorted(module.name for module in pkgutil.iter_modules(import_module(package).__path__))


def load_plugin(package: str, name: str) -> ModuleType:
    return import_module(f"{package}.{name}")

"""Writes api.md from the signatures and docstrings of the public names: `python docs/write_api.py`."""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path
from typing import Any

import steelyard
import steelyard.hf

PAGE = Path(__file__).parent / "reference" / "api.md"
INTRODUCTION = """# Python API

```py
import steelyard as sy
```

Each `**settings` takes [settings](settings.md) as keyword arguments. For the command, see `steelyard COMMAND --help`.
"""
# Steelyard makes these, so they have no constructor to show.
RESULTS = {
    "sy.TrainResult": "training.output.result",
    "Examples": "data.store.table",
    "Inspection": "planning.inspection",
    "Event": "training.callbacks",
    "LossTargets": "losses.custom",
}
_SECTION = re.compile(r"(?m)^(Args|Attributes|Returns|Raises):\n((?: {4}.*\n?)+)")
_ENTRY = re.compile(r"(?m)^ {4}(\S+): (.*(?:\n {8}.*)*)")


def sections() -> dict[str, dict[str, Any]]:
    """Returns the public objects by their heading on the page and their name."""
    top = {f"sy.{name}": getattr(steelyard, name) for name in steelyard.__all__}
    results = {name: _imported(module, name.removeprefix("sy.")) for name, module in RESULTS.items()}
    integrations = {f"steelyard.hf.{name}": getattr(steelyard.hf, name) for name in steelyard.hf.__all__}
    return {
        "Functions": {name: value for name, value in top.items() if inspect.isfunction(value)},
        "Classes": {name: value for name, value in top.items() if inspect.isclass(value) and name not in results},
        "Results, and what your functions are given": results,
        "Other libraries": integrations | {"steelyard.lm_eval.SteelyardLM": _imported("lm_eval", "SteelyardLM")},
    }


def page() -> str:
    parts = [INTRODUCTION]
    for heading, objects in sections().items():
        parts.append(f"## {heading}\n")
        for name, value in objects.items():
            parts += [f"### {name}\n", f"```py\n{_declaration(name, value)}\n```\n", _markdown(value)]
    return "\n".join(parts)


def _imported(module: str, name: str) -> Any:
    return getattr(import_module(f"steelyard.{module}"), name)


def _declaration(name: str, value: Any) -> str:
    name = name.rpartition(".")[2]
    if inspect.isfunction(value):
        return f"def {name}{_type_name(inspect.signature(value))}"
    bases = [_type_name(base) for base in vars(value).get("__orig_bases__", value.__bases__) if base is not object]
    lines = [f"class {name}({', '.join(bases)}):" if bases else f"class {name}:"]
    if dataclasses.is_dataclass(value):
        lines += [f"    {_field(field)}" for field in dataclasses.fields(value) if not field.name.startswith("_")]
    elif "__init__" in vars(value) and name not in RESULTS:
        lines.append(f"    def __init__{_type_name(inspect.signature(value.__init__))}")
    for member, attribute in vars(value).items():
        if isinstance(attribute, property) and not member.startswith("_"):
            lines.append(f"    {member}: {_type_name(inspect.signature(attribute.fget).return_annotation)}")
    return "\n".join(lines) if len(lines) > 1 else lines[0].removesuffix(":")


def _field(field: dataclasses.Field[Any]) -> str:
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return f"{field.name}: {_type_name(field.type)}" + ("" if default is dataclasses.MISSING else f" = {default!r}")


def _type_name(annotation: Any) -> str:
    """Writes a type or a signature without the modules' names."""
    text = re.sub(r"<class '(.*)'>", r"\1", str(annotation)).replace("'", '"')  # ruff formats the page's code
    return re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Z])", "", text)


def _markdown(value: Any) -> str:
    """Turns a docstring's sections into tables, and the manual's paths into links."""

    def table(section: re.Match[str]) -> str:
        if section[1] in ("Returns", "Raises"):
            return f"{section[1]}: {' '.join(section[2].split())}\n"
        texts = {name: " ".join(text.split()).replace("|", r"\|") for name, text in _ENTRY.findall(section[2])}
        rows = (f"| `{name}` | {text} |" for name, text in texts.items())
        return "\n".join([f"| {'Argument' if section[1] == 'Args' else 'Field'} | Meaning |", "|---|---|", *rows, ""])

    text = _SECTION.sub(table, inspect.cleandoc(value.__doc__) + "\n")
    return re.sub(r"docs/reference/(\w+)\.md", r"[\1](\1.md)", text)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

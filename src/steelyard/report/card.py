"""The model card of a trained model."""

import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import yaml

from steelyard.colours import printable
from steelyard.errors import counted
from steelyard.report.runs import RunFiles
from steelyard.report.tables import results

_FILES = ("chat_template", "shots_data")  # unlike data, they are recorded as they were given


def model_card(run: RunFiles, changed: Mapping[str, Any], *, adapter: bool) -> str:
    """`changed` are the settings that are not at their defaults. It may be published, so it names no folder."""
    base = run.config.get("model")
    on_hub = isinstance(base, str) and not Path(base).is_absolute()
    head = {"library_name": "peft" if adapter else "transformers", "tags": ["steelyard"]} | (
        {"base_model": base} if on_hub else {}
    )
    done = run.steps[-1]["step"] if run.steps else 0
    lines = ["---", yaml.safe_dump(head).strip(), "---", "", f"# {_plain(run.name)}", ""]
    lines += [f"{_plain(_without_folders(base) or 'A model')}, fine-tuned with Steelyard for {counted(done, 'step')}."]
    if rows := results([run]).rows:
        lines += ["", "## Results", "", "| Metric | Before → after |", "|---|---|"]
        lines += [f"| {_plain(name)} | {value} |" for name, value in rows]
    for name, facts in run.overview.get("data", {}).items():
        lines += [
            "",
            f"## Data: {_plain(name)}",
            "",
            *(f"- {heading}: {_plain(fact)}" for heading, fact in facts.items()),
        ]
    inputs = {name: run.config[name] for name in ("data", "evals", "versions") if run.config.get(name)}
    text = yaml.safe_dump(_without_folders({**changed, **inputs}), sort_keys=False, allow_unicode=True)
    return "\n".join([*lines, "", "## Settings", "", *(f"    {line}" for line in text.splitlines()), ""])


def _without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _file_name(item) if key in _FILES else _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_folders, value))
    return PurePath(value).name if isinstance(value, str) and PurePath(value).is_absolute() else value


def _file_name(value: Any) -> Any:
    """A template's own text and a hub name stay whole."""
    return PurePath(value).name if isinstance(value, str) and os.path.exists(value) else value  # noqa: PTH110


def _plain(text: str) -> str:
    return re.sub(r"([\\`*<>\[\]|#])", r"\\\1", printable(text))

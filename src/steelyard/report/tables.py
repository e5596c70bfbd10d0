"""Builds the report's tables from a run's files, as plain text that the page escapes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from steelyard.colours import printable
from steelyard.errors import counted
from steelyard.report.metrics import is_number, set_metrics, with_stderr
from steelyard.report.runs import RunFiles

_CHARACTERS = 500


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def results(runs: Sequence[RunFiles]) -> Table:
    """Tabulates each set's metrics at its first evaluation and at its last."""
    rows = []
    for name in set_metrics([line for run in runs for line in run.evaluations]):
        row = [name]
        for run in runs:
            lines = [line for line in run.evaluations if name in line]
            del lines[1:-1]
            row.append(" → ".join(_result(line, name) for line in lines))
        rows.append(row)
    return Table("Results", ["", *(run.name for run in runs)], rows)


def time_spent(run: RunFiles) -> list[tuple[str, float]]:
    """Splits the seconds of a run between training and each evaluation set."""
    spent: dict[str, float] = {}
    for line in run.lines:
        for name, value in line.items():
            if name.endswith("/seconds") and is_number(value):
                key = f"evaluating {name.removesuffix('/seconds')}"
                spent[key] = spent.get(key, 0.0) + value
    # `elapsed` includes the evaluations between steps, but not those before the first step or after the last.
    between = 0.0
    for line in run.steps[:-1]:
        between += sum(value for name, value in line.items() if name.endswith("/seconds") and is_number(value))
    elapsed = run.latest("elapsed")
    if elapsed is None:  # a Trainer logs its time only when it ends
        return list(spent.items())
    return [("training and saving", max(elapsed - between, 0.0)), *spent.items()]


def _result(line: Mapping[str, Any], name: str) -> str:
    set_name = name.partition("/")[0]
    text = with_stderr(line, name)
    if line.get(f"{set_name}/partial") and name != f"{set_name}/rows":
        text += f" (partial: {counted(line[f'{set_name}/rows'], 'row')})"
    return text


def signed_colour(intensity: float) -> str:
    """Picks a background for dark text: blue if `intensity` is positive and orange if negative, deepest at 1."""
    light = round(245 - 135 * min(abs(intensity), 1))
    middle = (light + 245) // 2
    return f"#{light:02x}{middle:02x}ff" if intensity >= 0 else f"#ff{middle:02x}{light:02x}"


def cell_text(value: Any, max_length: int = _CHARACTERS) -> str:
    """Formats any value of a row, and cuts the middle out of a long one."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = " | ".join(value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) > max_length:
        # The end is kept because rows often share a prefix and differ only there.
        text = f"{text[: max_length // 2]} … {text[-max_length // 2 :]}"
    return printable(text)

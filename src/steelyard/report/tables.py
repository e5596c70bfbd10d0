"""Builds the report's tables from a run's files, as plain text that the page escapes."""

import heapq
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from steelyard.colours import printable
from steelyard.data.formats.questions import choices_in
from steelyard.data.rows.fields import RowError
from steelyard.errors import counted
from steelyard.report.metrics import is_number, is_redundant, with_stderr
from steelyard.report.runs import RunFiles, SetFiles

_ROWS, _CHARACTERS = 8, 500
_RESULTS = {
    *("loss", "positive_loss", "negative_loss", "perplexity", "token_accuracy", "bits_per_byte", "total_weight"),
    *("preference_acc", "preference_margin", "reward_acc", "reward_margin"),
    *("token_details", "choice_logliks", "prediction", "probabilities", "correct", "output_tokens", "hit_cap"),
    *("references", "rouge1", "rouge2", "rougeL", "rougeLsum", "bleu", "chrf", "exact_match"),
    *("reasoning", "tool_calls", "reference_tool_calls", "tool_name_acc", "tool_call_acc"),
}


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def results(runs: Sequence[RunFiles]) -> Table:
    """Tabulates each set's metrics at its first evaluation and at its last."""
    ends = (line for run in runs for line in run.lines[:1] + run.lines[-1:])
    names = {name: None for line in ends for name, value in line.items() if not isinstance(value, bool | dict)}
    rows = []
    for name in names:
        if name.count("/") != 1 or is_redundant(name, names):
            continue
        row = [name]
        for run in runs:
            lines = [line for line in run.lines if name in line]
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
    # `elapsed` holds the evaluations between steps, and not those before the first or after the last.
    between = sum(v for line in run.steps[:-1] for k, v in line.items() if k.endswith("/seconds") and is_number(v))
    return [("training and saving", max((run.latest("elapsed") or 0.0) - between, 0.0)), *spent.items()]


def row_tables(run: RunFiles, files: SetFiles) -> Iterator[Table]:
    """Tabulates a set's notable rows. Their fields tell which evaluators wrote them."""
    _, row = next(files.pairs(), ({}, {}))
    steps = [f"Step {step:,}" for step in dict.fromkeys(files.steps)]
    if {"total_weight", "loss"} <= row.keys() or run.latest(f"{files.name}/loss") is not None:
        # A loss that is not finite is stored as null, and is the worst of all.
        scored = (pair for pair in files.pairs() if pair[1].get("total_weight"))
        worst = heapq.nlargest(_ROWS, scored, key=lambda pair: math.inf if pair[1]["loss"] is None else pair[1]["loss"])
        lines = [[_row_text(pair[1]), *(with_stderr(row, "loss") for row in pair[-len(steps) :])] for pair in worst]
        yield Table("The rows with the worst loss", ["Row", *steps], lines)
    if "choice_logliks" in row:
        if len(steps) > 1:
            yield from _flips(files, steps, run.setting(files.name, "choices_column"))
    elif "output_tokens" in row:
        lines = []
        for pair in islice((pair for pair in files.pairs() if "output_tokens" in pair[1]), _ROWS):
            predictions = [_with_calls(row.get("prediction"), row.get("tool_calls")) for row in pair[-len(steps) :]]
            reference = _with_calls(pair[1].get("references"), pair[1].get("reference_tool_calls"))
            lines.append([_row_text(_before_its_turn(pair[1])), reference, *predictions])
        yield Table("Generated text", ["Row", "Reference", *steps], lines)


def _before_its_turn(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """Cuts a chat's messages to those that the model saw."""
    if "reference_tool_calls" not in row or not isinstance(row.get("messages"), list):
        return row
    return {**row, "messages": row["messages"][: row["turn"] - bool(row.get("system"))]}


def _with_calls(text: Any, calls: Any) -> str:
    """Shows a text and then its tool calls. A row that is no chat may have any column of that name."""
    calls = [call for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []
    return " ".join(filter(None, (cell_text(text or ""), *(cell_text(call.get("function", call)) for call in calls))))


def _flips(files: SetFiles, steps: Sequence[str], column: str | None) -> Iterator[Table]:
    """Tabulates the rows whose prediction changed between the first evaluation and the last."""
    flips: dict[str, list[list[str]]] = {"became right": [], "became wrong": [], "changed": []}
    counts = dict.fromkeys(flips, 0)
    for old, new in files.pairs():
        if old and old.get("prediction") != new.get("prediction"):
            before, after, kind = old.get("correct", 0), new.get("correct", 0), "changed"
            if before != after:  # in a row with no answer, `correct` may be an input column of any type
                kind = "became right" if after > before else "became wrong"
            counts[kind] += 1
            if counts[kind] <= _ROWS // 2:
                flips[kind].append([_row_text(new), _choice(old, column), _choice(new, column)])
    if not any(counts.values()):
        yield Table("No choice flipped", [], [])
    for kind, lines in flips.items():
        if lines:
            yield Table(f"Choices that {kind}: {counts[kind]:,}", ["Row", *steps], lines)


def _choice(row: Mapping[str, Any], column: str | None) -> str:
    chosen, probabilities = row["prediction"], row["probabilities"]
    text = chosen
    if isinstance(chosen, int):
        with suppress(RowError, IndexError):
            text = choices_in(row, column)[0][chosen]
    return cell_text(text) + (f" ({probabilities[chosen]:.0%})" if is_number(probabilities[chosen]) else "")


def _result(line: Mapping[str, Any], name: str) -> str:
    set_name = name.partition("/")[0]
    partial = line.get(f"{set_name}/partial") and name != f"{set_name}/rows"
    return with_stderr(line, name) + (f" (partial: {counted(line[f'{set_name}/rows'], 'row')})" if partial else "")


def _row_text(row: Mapping[str, Any]) -> str:
    """Formats a row's input fields. Lists of numbers are left out, unless the row has nothing else."""
    fields = [(name, value) for name, value in row.items() if name not in _RESULTS]
    textual = [(name, value) for name, value in fields if not (isinstance(value, list) and any(map(is_number, value)))]
    shown = (textual or fields)[:8]
    return "\n".join(f"{cell_text(name, 40)}: {cell_text(value, _CHARACTERS // 2)}" for name, value in shown)


def signed_colour(intensity: float) -> str:
    """Picks a background for dark text: blue if `intensity` is positive and orange if negative, deepest at 1."""
    light = round(245 - 135 * min(abs(intensity), 1))
    middle = (light + 245) // 2
    return f"#{light:02x}{middle:02x}ff" if intensity >= 0 else f"#ff{middle:02x}{light:02x}"


def cell_text(value: Any, max_length: int = _CHARACTERS) -> str:
    """Formats any value of a row, and cuts the middle out of a long one."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = " | ".join(value)
    elif isinstance(value, list) and all(isinstance(item, dict) and "text" in item for item in value):
        value = "".join(str(item["text"]) for item in value)
    elif isinstance(value, list) and all(isinstance(item, dict) and {"content", "value"} & {*item} for item in value):
        value = " | ".join(str(item.get("content") or item.get("value") or "") for item in value[-2:])
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    # Rows often share a prefix, and differ at their end.
    return printable(text if len(text) <= max_length else f"{text[: max_length // 2]} … {text[-max_length // 2 :]}")

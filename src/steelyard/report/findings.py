"""What is worth a look in a run's files. Everything here is plain text and numbers; the page escapes it."""

import heapq
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from steelyard.colours import printable, shade
from steelyard.report.metrics import error_name, is_number, number
from steelyard.report.runs import Evaluated, RunFiles

_ROWS, _CHARACTERS = 8, 500
_RESULTS = {
    *("loss", "positive_loss", "negative_loss", "perplexity", "token_accuracy", "bits_per_byte", "total_weight"),
    *("token_details", "choice_logliks", "prediction", "probabilities", "correct", "output_tokens", "hit_cap"),
    *("references", "rouge1", "rouge2", "rougeL", "rougeLsum", "bleu", "chrf", "exact_match"),
}


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


class Token(NamedTuple):
    text: str
    hint: str
    weight_colour: str | None
    change_colour: str | None


def results(runs: Sequence[RunFiles]) -> Table:
    """Each set's metrics at its first evaluation and at its last."""
    names = (name for run in runs for line in run.lines[:1] + run.lines[-1:] for name in line if name.count("/") == 1)
    rows = []
    for name in dict.fromkeys(names):
        series = [[line for line in run.lines if is_number(line.get(name))] for run in runs]
        same_as_loss = name.endswith("/positive_loss") and not any(
            run.latest(name.replace("/positive", "/negative")) for run in runs
        )
        if any(series) and not name.endswith(("_stderr", "/seconds")) and not same_as_loss:
            rows.append([name, *(" → ".join(_value(line, name) for line in own[:1] + own[1:][-1:]) for own in series)])
    return Table("Results", ["", *(run.name for run in runs)], rows)


def time_spent(run: RunFiles) -> list[tuple[str, float]]:
    """Seconds, by what they went to."""
    spent: dict[str, float] = {}
    for line in run.lines:
        for name, value in line.items():
            if name.endswith("/seconds") and is_number(value):
                key = f"evaluating {name.removesuffix('/seconds')}"
                spent[key] = spent.get(key, 0.0) + value
    # `elapsed` holds the evaluations between steps, and not those before the first or after the last.
    between = sum(v for line in run.steps[:-1] for k, v in line.items() if k.endswith("/seconds") and is_number(v))
    return [("training and saving", max((run.latest("elapsed") or 0.0) - between, 0.0)), *spent.items()]


def heat_maps(run: RunFiles, name: str) -> list[tuple[str, list[Token]]]:
    """For each sample row of a loss set, its place and its tokens."""
    samples = run.overview.get("samples", {}).get(name, {})
    rows = zip(samples.get("first", ()), samples.get("last", ()), strict=False)
    return [(printable(PurePath(after["place"]).name), list(_tokens(before, after))) for before, after in rows]


def tables(run: RunFiles, evaluated: Evaluated) -> Iterator[Table]:
    """By the kind of the set, which shows in its rows."""
    _, row = next(evaluated.pairs(), ({}, {}))
    before, after = (f"Step {step:,}" for step in evaluated.steps)
    if "total_weight" in row:
        scored = (pair for pair in evaluated.pairs() if is_number(pair[1].get("loss")))
        worst = heapq.nlargest(_ROWS, scored, key=lambda pair: pair[1]["loss"])
        lines = [[_row_text(new), _value(old, "loss"), _value(new, "loss")] for old, new in worst]
        yield Table("The rows with the worst loss", ["Row", before, after], lines)
    elif "choice_logliks" in row:
        yield from _flips(evaluated, before, after)
        if isinstance(counts := run.latest(f"{evaluated.name}/confusion"), dict):
            lines = [[_text(label), *(f"{n:g}" for n in own.values())] for label, own in counts.items()]
            yield Table("Confusion", ["true \\ predicted", *map(_text, counts)], lines[:50])
    elif "output_tokens" in row:
        shown = (pair for pair, _ in zip(evaluated.pairs(), range(_ROWS), strict=False))
        lines = [
            [_row_text(new), *map(_text, (new.get("references", ""), old.get("prediction", ""), new["prediction"]))]
            for old, new in shown
        ]
        yield Table("Generated text", ["Row", "Reference", before, after], lines)


def _flips(evaluated: Evaluated, before: str, after: str) -> Iterator[Table]:
    flips: dict[str, list[list[str]]] = {"became right": [], "became wrong": [], "changed": []}
    counts = dict.fromkeys(flips, 0)
    for old, new in evaluated.pairs():
        if old and old.get("prediction") != new.get("prediction"):
            gain = new.get("correct", 0) - old.get("correct", 0)
            kind = "became right" if gain > 0 else "became wrong" if gain < 0 else "changed"
            counts[kind] += 1
            if counts[kind] <= _ROWS // 2:
                flips[kind].append([_row_text(new), _choice(old), _choice(new)])
    if not any(counts.values()):
        yield Table("No choice flipped", [], [])
    for kind, lines in flips.items():
        if lines:
            yield Table(f"Choices that {kind}: {counts[kind]:,}", ["Row", before, after], lines)


def _tokens(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[Token]:
    heaviest = max(map(abs, after["weights"]), default=0)
    for text, weight, old, new in zip(
        after["texts"], after["weights"], before["logprobs"], after["logprobs"], strict=False
    ):
        shown = printable(text) + "\n" * text.endswith("\n")
        if old is None or new is None:
            yield Token(shown, f"weight {weight:g}", shade(weight, heaviest), None)
            continue
        light = round(245 - 135 * min(abs(new - old) / math.log(100), 1))  # deepest at a factor of 100
        colour = f"#{light:02x}{(light + 245) // 2:02x}ff" if new >= old else f"#ff{(light + 245) // 2:02x}{light:02x}"
        yield Token(
            shown, f"weight {weight:g}; p {math.exp(old):.3g} → {math.exp(new):.3g}", shade(weight, heaviest), colour
        )


def _choice(row: Mapping[str, Any]) -> str:
    chosen, shares = row["prediction"], row["probabilities"]
    choices = next((row[key] for key in ("choices", "options", "endings") if isinstance(row.get(key), list)), None)
    text = choices[chosen] if isinstance(chosen, int) and choices and chosen < len(choices) else chosen
    return _text(text) + (f" ({shares[chosen]:.0%})" if is_number(shares[chosen]) else "")


def _value(line: Mapping[str, Any], name: str) -> str:
    error = line.get(error_name(name))
    return (number(line[name]) if is_number(line.get(name)) else "") + (f" ± {error:.4f}" if error else "")


def _row_text(row: Mapping[str, Any]) -> str:
    fields = [(name, value) for name, value in row.items() if name not in _RESULTS][:8]
    return "\n".join(f"{_text(name, 40)}: {_text(value, _CHARACTERS // 2)}" for name, value in fields)


def _text(value: Any, most: int = _CHARACTERS) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = " | ".join(value)
    elif isinstance(value, list) and all(isinstance(item, dict) and "text" in item for item in value):
        value = "".join(str(item["text"]) for item in value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return printable(text if len(text) <= most else f"{text[: most - 1]}…")

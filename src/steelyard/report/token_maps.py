"""Colours a loss set's sample rows token by token, as plain text and colours that the page escapes."""

import math
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from steelyard.colours import printable, shade
from steelyard.report.metrics import with_stderr
from steelyard.report.runs import RunFiles, SetFiles
from steelyard.report.tables import signed_colour


class Token(NamedTuple):
    text: str
    tooltip: str
    weight_colour: str | None
    score_colour: str | None
    is_worst: bool


class TokenMaps(NamedTuple):
    step: int
    are_worst: bool  # earlier releases kept a set's first rows
    show_change: bool  # or else the loss, where there is no earlier evaluation to compare with
    rows: list[tuple[str, list[Token]]]  # each with its caption


def token_maps(run: RunFiles, files: SetFiles, max_tokens: int) -> TokenMaps | None:
    """Colours a set's sample rows, up to `max_tokens` in all."""
    samples = run.overview.get("samples", {}).get(files.name, {})
    first, last, rows = samples.get("first", []), samples.get("last", []), []
    for before, after in zip(first or [{}] * len(last), last, strict=False):
        if tokens := list(islice(_tokens(before, after), max_tokens)):
            rows.append((_caption(after, len(tokens)), tokens))
            max_tokens -= len(tokens)
    if not rows:
        return None
    # After a kill or a resume, the samples may be of another step than the last file of rows.
    return TokenMaps(last[0].get("step", files.steps[1]), "metrics" in last[0], bool(first), rows)


def _caption(sample: Mapping[str, Any], shown: int) -> str:
    metrics = sample.get("metrics", {})
    place = PureWindowsPath(sample["place"]).name  # which splits at either kind of slash
    parts = [place, *(f"{name} {with_stderr(metrics, name)}" for name in metrics)]
    if shown < sample.get("length", 0):
        parts.append(f"tokens {sample['start'] + 1:,} to {sample['start'] + shown:,} of {sample['length']:,}")
    return printable(" · ".join(parts))


def _tokens(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[Token]:
    max_weight = max(map(abs, after["weights"]), default=0)
    earlier = before.get("logprobs") or [None] * len(after["texts"])
    columns = zip(after["texts"], after["weights"], earlier, after["logprobs"], strict=False)
    for position, (text, weight, old, new) in enumerate(columns):
        tooltip, colour = f"weight {weight:g}", None
        if new is not None and old is not None:
            tooltip += f"; p {math.exp(old):.3g} → {math.exp(new):.3g}"
            colour = signed_colour((new - old) / math.log(100))  # deepest at a factor of 100
        elif new is not None:
            tooltip += f"; p {math.exp(new):.3g}"
            loss = -new if weight > 0 else -math.log(max(-math.expm1(new), 1e-9))
            colour = signed_colour(-loss / 10)
        shown = printable(text) + "\n" * text.endswith("\n")
        yield Token(shown, tooltip, shade(weight, max_weight), colour, position == after.get("worst"))

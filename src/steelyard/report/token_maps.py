"""Colours the worst rows of a loss set token by token. The result is plain text and colours, which the page escapes."""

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
    are_worst: bool  # False for earlier releases, which kept a set's first rows instead
    show_change: bool  # False if there is no earlier evaluation to compare with; the colours then show the loss
    rows: list[tuple[str, list[Token]]]  # each with its caption


def token_maps(run: RunFiles, files: SetFiles, max_tokens: int) -> TokenMaps | None:
    """Colours a set's worst rows, up to `max_tokens` in all."""
    stored = run.overview.get("samples", {}).get(files.name, {})
    first = stored.get("first", [])
    last = stored.get("last", [])
    rows = []
    for before, after in zip(first or [{}] * len(last), last, strict=False):
        tokens = list(islice(_tokens(before, after), max_tokens))
        if tokens:
            rows.append((_caption(after, len(tokens)), tokens))
            max_tokens -= len(tokens)
    if not rows:
        return None
    # After a kill or a resume, the maps may come from a different step than the last result file.
    step = last[0].get("step", files.steps[1])
    return TokenMaps(step, are_worst="metrics" in last[0], show_change=bool(first), rows=rows)


def _caption(token_map: Mapping[str, Any], shown: int) -> str:
    metrics = token_map.get("metrics", {})
    place = PureWindowsPath(token_map["place"]).name  # a Windows path splits at both kinds of slash
    parts = [place, *(f"{name} {with_stderr(metrics, name)}" for name in metrics)]
    if shown < token_map.get("length", 0):
        parts.append(f"tokens {token_map['start'] + 1:,} to {token_map['start'] + shown:,} of {token_map['length']:,}")
    return printable(" · ".join(parts))


def _tokens(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[Token]:
    max_weight = max(map(abs, after["weights"]), default=0)
    earlier = before.get("logprobs") or [None] * len(after["texts"])
    columns = zip(after["texts"], after["weights"], earlier, after["logprobs"], strict=False)
    for position, (text, weight, old, new) in enumerate(columns):
        tooltip = f"weight {weight:g}"
        colour = None
        if new is not None and old is not None:
            tooltip += f"; p {math.exp(old):.3g} → {math.exp(new):.3g}"
            colour = signed_colour((new - old) / math.log(100))  # deepest at a factor of 100
        elif new is not None:
            tooltip += f"; p {math.exp(new):.3g}"
            loss = -new if weight > 0 else -math.log(max(-math.expm1(new), 1e-9))
            colour = signed_colour(-loss / 10)
        shown = printable(text)
        if text.endswith("\n"):
            shown += "\n"
        yield Token(shown, tooltip, shade(weight, max_weight), colour, position == after.get("worst"))

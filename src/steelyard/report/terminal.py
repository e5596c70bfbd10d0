"""Tables and coloured tokens for terminals and notebooks. User text goes in `Text`, so rich never parses it."""

import io
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from steelyard.batching.layouts import Batch
from steelyard.colours import printable, shade, token_texts
from steelyard.example import Example
from steelyard.report.metrics import commonest_confusions, with_stderr

Decode = Callable[[list[int]], str]
_SHOWN_TOKENS = 600
_SHOWN_POSITIONS = 6
_SHOWN_BRANCHES = 24
_SHOWN_CLASSES = 8
_SHOWN_CONFUSIONS = 20
_HTML = '<pre style="white-space:pre-wrap;background:#fff;color:#000;padding:.5em">{code}</pre>'


def make_console() -> Console:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 160
    return console


def as_text(parts: Iterable[Any]) -> str:
    return "\n".join(line.rstrip() for line in _recorded(parts).export_text().splitlines())


def as_html(parts: Iterable[Any]) -> str:
    return _recorded(parts).export_html(inline_styles=True, code_format=_HTML)


def _recorded(parts: Iterable[Any]) -> Console:
    console = Console(file=io.StringIO(), record=True, width=120, highlight=False, force_jupyter=False)
    for part in parts:
        console.print(part)
    return console


def legend() -> Text:
    return Text.assemble(
        ("«2»", "cyan"),
        " is the weight of the tokens after it: ",
        ("above 0 is trained or scored", f"black on {shade(1, 1)}"),
        ", ",
        ("below 0 is pushed down", f"black on {shade(-1, 1)}"),
        ", ",
        ("0 is only read", "dim"),
        ". A darker colour is a larger weight. \\n is a line break.",
    )


def heading(text: str) -> Text:
    return Text(f"\n{printable(text)}", style="bold")


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    """Makes a table, which has no header row if `header` is empty."""
    result = Table(box=box.SIMPLE_HEAD if header else None, show_header=bool(header), show_edge=False)
    for title in header:
        result.add_column(Text(printable(title)), overflow="fold")
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else Text(printable(str(cell))) for cell in row))
    return result


def coloured(example: Example, decode: Decode) -> Text:
    """Colours tokens by weight. Each change of weight is also written, so that it shows without colour."""
    if example.source is not None:
        target = coloured(Example(example.tokens, example.weights), decode)
        return Text.assemble(("source ", "cyan"), _context(example.source, decode), ("\ntarget ", "cyan"), target)
    text = Text()
    max_weight = max(map(abs, example.weights), default=0)
    hidden = range(_SHOWN_TOKENS // 2, len(example.tokens) - _SHOWN_TOKENS // 2)
    previous = None
    for position, (piece, weight) in enumerate(zip(token_texts(example.tokens, decode), example.weights, strict=True)):
        if position in hidden:
            if position == hidden.start:
                text.append(f" [... {len(hidden):,} tokens ...] ", style="cyan")
            previous = None
            continue
        if weight != previous:
            text.append(f"«{weight:g}»", style="cyan")
        previous = weight
        colour = shade(weight, max_weight)
        text.append(printable(piece), style=f"black on {colour}" if colour else "dim")
        if piece.endswith("\n"):
            text.append("\n")
    return text


def question(choices: Mapping[int, Example], gold: Collection[int], total: int, decode: Decode) -> Text:
    """Shows the prefix that the given choices share, then the rest of each choice, and marks the right ones."""
    first = next(iter(choices.values()))
    shared = min(_shared_context_length(example, first) for example in choices.values())
    text = _context(first.source or first.tokens[:shared], decode)
    for index, example in choices.items():
        label = "choice"
        if gold:
            label = "right" if index in gold else "wrong"
        text.append(f"\n  {label} {index}: ", style="cyan")
        text.append(coloured(Example(example.tokens[shared:], example.weights[shared:]), decode))
    if total > len(choices):
        text.append(f"\n  and {total - len(choices):,} more", style="cyan")
    return text


def _shared_context_length(example: Example, other: Example) -> int:
    """Returns the first position at which `example` has a weight or differs from `other`, or 0 if there is none."""
    for position, weight in enumerate(example.weights):
        if weight or example.tokens[position] != other.tokens[position]:
            return position
    return 0


def prompt(example: Example, reference_texts: Sequence[Any], decode: Decode) -> Text:
    """Shows the tokens that generation starts from, and what its output is compared with."""
    text = _context(example.source or example.tokens, decode).append("«the model writes from here»", style="cyan")
    # A turn that only calls tools has an empty list in place of its texts.
    for reference_text in [each for each in reference_texts if each != []] or ["(none)"]:
        text.append("\n  reference: ", style="cyan").append(printable(str(reference_text)[: 4 * _SHOWN_TOKENS]))
    return text


def _context(tokens: Sequence[int], decode: Decode) -> Text:
    return coloured(Example(list(tokens), [0.0] * len(tokens)), decode)


def shift_table(example: Example, decode: Decode) -> Table:
    """Shows which input predicts which target, around each change of weight and at the end."""
    texts = token_texts(example.tokens, decode)
    weights = example.weights[1:]
    if example.source is not None:  # the decoder's start token predicts the first target
        texts = ["(start)", *texts]
        weights = example.weights
    last = len(texts) - 2
    changes = [i for i in range(1, len(weights)) if weights[i] != weights[i - 1]][:_SHOWN_POSITIONS]
    near: set[int] = set()
    for centre in (1, *changes, last):
        near.update(range(centre - 2, centre + 2))
    rows: list[Sequence[Any]] = []
    for position in sorted(near & set(range(last + 1))):
        if rows and rows[-1][0] != position - 1:
            rows.append(("...", "", "", ""))
        rows.append((position, _quoted(texts[position]), _quoted(texts[position + 1]), f"{weights[position]:g}"))
    return table(("position", "input", "target", "weight"), rows)


def _quoted(token_text: str) -> str:
    return f'"{token_text}"' if token_text else "(part of a character)"


def batch_table(batch: Batch, decode: Decode) -> Table:
    """Lists the branches of a prefix tree. A token attends to its own branch and to that branch's ancestors."""
    assert batch.tree is not None
    starts = batch.tree.branch_starts
    depth = batch.tree.depth
    subtree_end = batch.tree.subtree_end
    branches = list(pairwise([*starts, len(depth)]))
    rows: list[Sequence[Any]] = []
    for start, stop in branches[:_SHOWN_BRANCHES]:
        parent = next((node for node in range(start - 1, -1, -1) if subtree_end[node] > start), None)
        texts = token_texts(batch.tokens[0, start:stop].tolist(), decode)
        text = "".join(texts) if len(texts) <= 14 else f"{''.join(texts[:8])} ... {''.join(texts[-6:])}"
        continues = "nothing: a root" if parent is None else f"the prefix up to {parent}"
        rows.append((f"{start}-{stop - 1}", f"{depth[start]}-{depth[stop - 1]}", continues, text))
    if len(starts) > _SHOWN_BRANCHES:
        rows.append(("...", "", "", ""))
    return table(("in the batch", "position ids", "continues", "text"), rows)


def metrics_tables(
    models: Sequence[str], metrics: Sequence[Mapping[str, Any]], differences: Mapping[str, Any]
) -> list[Any]:
    """Makes a table of metrics with a column for each model, followed by any confusion matrices.

    With two models, the table also has a column for their paired differences.
    """
    header = ["", *models]
    rows = []
    matrices = []
    if len(models) > 1:
        header.append("second - first [95% interval]")
    for name, value in metrics[0].items():
        if isinstance(value, dict):
            for model, values in zip(models, metrics, strict=True):
                matrices += [heading(f"{name} of {model}"), _confusion_table(values[name])]
        elif "_stderr" not in name:
            row = [name, *(with_stderr(values, name) for values in metrics)]
            if name in differences:
                row.append("{:+.4f} [{:+.4f}, {:+.4f}]".format(*differences[name]))
            rows.append(row)
    return [table(header, rows), *matrices]


def _confusion_table(counts: Mapping[str, Mapping[str, float]]) -> Table:
    """Shows the confusion matrix, or the most common mistakes where that would be too wide."""
    if len(counts) <= _SHOWN_CLASSES:
        rows = ((label, *(f"{count:g}" for count in row.values())) for label, row in counts.items())
        return table(("true \\ predicted", *counts), rows)
    commonest = commonest_confusions(counts)[:_SHOWN_CONFUSIONS]
    return table(("true", "predicted", "rows"), ((true, other, f"{n:g}") for true, other, n in commonest))

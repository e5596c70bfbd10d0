"""Tabulates an evaluation set's worst rows, and those that got worse.

Only a row's excerpt is quoted, together with any columns that the user has asked for.
"""

import heapq
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from steelyard.data.rows.fields import Fields, plain_name
from steelyard.evals.excerpts import EXCERPT, Excerpt
from steelyard.evals.text.rouge import row_rouge
from steelyard.report.metrics import is_number, with_stderr
from steelyard.report.runs import RunFiles, SetFiles
from steelyard.report.tables import Table, cell_text
from steelyard.runs.row_migrations import inferred_excerpt

_ROWS = 8
_SMALLEST_CHANGE = 1e-4  # the last digit that a table shows
_TEXT_SCORES = ("pass@1", "reward", "tool_call_acc", "exact_match", "rougeL", "chrf", "bleu")
_PLACE = re.compile(r"(?:.*[/\\])?((?:[^/\\]+, )?(?:line|item|row) \d+)")

Row = Mapping[str, Any]


class _Pair(NamedTuple):
    """A row at the set's first evaluation and at its last."""

    number: int  # its line number in the result files
    before: Row  # empty if there is nothing to compare with
    after: Row


class _Measure(NamedTuple):
    """A way to rank a set's rows, and to show each row's result in a table cell."""

    name: str
    badness: Callable[[Row], float | None]  # None for a row that it does not score
    cell: Callable[[Row], str]
    tie_break: Callable[[Row], float] = lambda _: 0.0


class RowTables:
    """Iterates over the tables of rows for one evaluation set."""

    def __init__(self, run: RunFiles, files: SetFiles, columns: Sequence[str]) -> None:
        self._run = run
        self._files = files
        self._columns = columns

    def __iter__(self) -> Iterator[Table]:
        _, first = next(self._files.pairs(), ({}, {}))
        has_output = "output" in self._excerpt(first)
        if has_output and "choice_logliks" in first:
            yield from self._choice_tables()
        elif has_output:
            yield from self._text_tables()
        if self._has("reward_margin") or self._has("preference_margin"):
            margin = "reward_margin" if self._has("reward_margin") else "preference_margin"
            cell = partial(with_stderr, name=margin)
            yield from self._ranked(_Measure(margin, partial(_negated_mean, [margin]), cell))
        if self._has("loss") or (not has_output and {"loss", "total_weight"} <= first.keys()):
            yield from self._ranked(_Measure("loss", _loss, partial(with_stderr, name="loss")))

    def _choice_tables(self) -> Iterator[Table]:
        if self._has("acc"):
            wrongness = partial(_negated_mean, ["correct"])
            yield from self._ranked(_Measure("accuracy", wrongness, self._choice, _confidence_badness))
            gains = (pair for pair in self._pairs() if (_worsening(wrongness, pair) or 0) < 0)
            yield from self._counted("Choices that became right", gains, self._choice)
            return
        unsure = heapq.nsmallest(_ROWS, self._pairs(), key=lambda pair: _confidence(pair.after) or 0)
        yield self._table("The rows that the model is least sure of", unsure, self._choice)
        pairs = (pair for pair in self._pairs() if pair.before)
        changed = (pair for pair in pairs if pair.before.get("prediction") != pair.after.get("prediction"))
        yield from self._counted("Choices that changed", changed, self._choice)

    def _text_tables(self) -> Iterator[Table]:
        scores = [name for name in _TEXT_SCORES if self._has(name)]
        cell = partial(self._written, scores)
        if scores:
            yield from self._ranked(_Measure(" and ".join(scores), partial(_negated_mean, scores), cell))
        elif any(self._excerpt(pair.after).get("answer") for pair in self._pairs()):
            # A user's metric scores only the whole set, so the rows are ranked by ROUGE-L instead.
            yield from self._ranked(_Measure("overlap with the answer", self._negated_overlap, cell))
        else:
            written = (pair for pair in self._pairs() if "output" in self._excerpt(pair.after))
            cut_first = heapq.nlargest(_ROWS, written, key=lambda pair: pair.after.get("hit_cap") is True)
            yield self._table("Generated text, with any that was cut off first", cut_first, cell)

    def _ranked(self, measure: _Measure) -> Iterator[Table]:
        def rank(pair: _Pair) -> tuple[float, float]:
            return measure.badness(pair.after) or 0.0, measure.tie_break(pair.after)

        scored = (pair for pair in self._pairs() if measure.badness(pair.after) is not None)
        yield self._table(f"The rows with the worst {measure.name}", heapq.nlargest(_ROWS, scored, rank), measure.cell)

        changes = {pair.number: _worsening(measure.badness, pair) for pair in self._pairs()}
        compared = {number: change for number, change in changes.items() if change is not None}
        worse = {number: change for number, change in compared.items() if change >= _SMALLEST_CHANGE}
        if worse:
            candidates = (pair for pair in self._pairs() if pair.number in worse)
            shown = heapq.nlargest(_ROWS, candidates, key=lambda pair: (worse[pair.number], rank(pair)))
            title = f"The rows that got worse in {measure.name}: {len(worse):,} of {len(compared):,}"
            yield self._table(title, shown, measure.cell)
        elif compared:
            yield Table(f"No row got worse in {measure.name}", [], [])

    def _counted(self, title: str, pairs: Iterator[_Pair], cell: Callable[[Row], str]) -> Iterator[Table]:
        """Shows the first few pairs, with the number of all pairs in the title."""
        shown = list(islice(pairs, _ROWS // 2))
        if shown:
            total = len(shown) + sum(1 for _ in pairs)
            yield self._table(f"{title}: {total:,}", shown, cell)

    def _table(self, title: str, pairs: Iterable[_Pair], cell: Callable[[Row], str]) -> Table:
        """Makes a table of rows, without the columns that would be empty."""
        step_titles = [f"Step {step:,}" for step in self._files.steps]
        header = ["Row", *self._columns, "Prompt", "Answer", "Bad answer", *step_titles]
        lines = []
        for number, before, after in pairs:
            excerpt = self._excerpt(after)
            asked = [column_text(after, name) or "" for name in self._columns]
            parts = [excerpt.get("prompt", ""), excerpt.get("answer", ""), excerpt.get("bad_answer", "")]
            quoted = [cell_text(part.strip()) for part in parts]
            earlier = cell(before) if before else ""
            lines.append([_place(number, after), *asked, *quoted, earlier, cell(after)])
        kept = [index for index in range(len(header)) if any(line[index] for line in lines)]
        return Table(title, [header[index] for index in kept], [[line[index] for index in kept] for line in lines])

    def _pairs(self) -> Iterator[_Pair]:
        for number, (before, after) in enumerate(self._files.pairs(), start=1):
            # If `time_budget` cut both evaluations short, they may have the same number of rows but different rows.
            if EXCERPT in before and EXCERPT in after and before[EXCERPT].get("prompt") != after[EXCERPT].get("prompt"):
                before = {}
            yield _Pair(number, before, after)

    def _has(self, metric: str) -> bool:
        """Tells whether the set has this metric. A row's field is no proof, since an input column may have its name."""
        return any(f"{self._files.name}/{metric}" in line for line in self._run.evaluations)

    def _excerpt(self, row: Row) -> Excerpt:
        if EXCERPT in row:
            return row[EXCERPT]
        return inferred_excerpt(row, partial(self._run.setting, self._files.name))

    def _choice(self, row: Row) -> str:
        text = cell_text(self._excerpt(row).get("output", ""))
        if (confidence := _confidence(row)) is not None:
            text += f" ({confidence:.0%})"
        if self._has("acc") and is_number(row.get("correct")):
            text += {0: "\nwrong", 1: "\nright"}.get(row["correct"], "\na tie")
        return text

    def _written(self, scores: Sequence[str], row: Row) -> str:
        notes = [f"{name} {row[name]:.2f}" for name in scores if is_number(row.get(name))]
        if row.get("hit_cap") is True:
            notes.append("cut off")
        text = cell_text(self._excerpt(row).get("output", "").strip()) or "(nothing)"
        return f"{text}\n({', '.join(notes)})" if notes else text

    def _negated_overlap(self, row: Row) -> float | None:
        excerpt = self._excerpt(row)
        if not excerpt.get("answer") or "output" not in excerpt:
            return None
        return -row_rouge(excerpt["output"], [excerpt["answer"]])["rougeL"]


def column_text(row: Row, name: str) -> str | None:
    """Formats a column that the user has named, if the row has it. One named like a result starts with `input_`."""
    fields = Fields(row)
    for key in (f"input_{name}", name, plain_name(name)):
        if fields.knows(key):
            return cell_text(fields.get(key))
    return None


def _place(number: int, row: Row) -> str:
    """Names a row by its line in the result files. A row of the training data is named by its place in that data."""
    match = _PLACE.fullmatch(str(row.get("place"))) if "total_weight" in row else None
    return cell_text(match[1]) if match else f"{number:,}"


def _worsening(badness: Callable[[Row], float | None], pair: _Pair) -> float | None:
    before = badness(pair.before) if pair.before else None
    after = badness(pair.after)
    if before is None or after is None:
        return None
    return 0.0 if before == after else after - before


def _loss(row: Row) -> float | None:
    """A loss that is not finite is stored as null, and is the worst of all."""
    if not row.get("total_weight"):
        return None
    return math.inf if row["loss"] is None else row["loss"]


def _negated_mean(scores: Sequence[str], row: Row) -> float | None:
    """Returns minus the mean of the scores that a row has, so that a higher value is worse."""
    values = [row[name] for name in scores if is_number(row.get(name))]
    return -sum(values) / len(values) if values else None


def _confidence(row: Row) -> float | None:
    probability = row["probabilities"][row["prediction"]]
    return probability if is_number(probability) else None


def _confidence_badness(row: Row) -> float:
    """Among wrong choices, the most confident is the worst. Among right choices, the least confident is the worst."""
    confidence = _confidence(row) or 0.0
    return -confidence if row["correct"] == 1 else confidence

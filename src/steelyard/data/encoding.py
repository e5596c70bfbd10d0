"""`encode`: from whatever a user has to examples."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Any

from steelyard.data.long_rows import fit, length_limit
from steelyard.data.rows import BadRow, BadRows, Row, RowError
from steelyard.data.shapes import drafts_of
from steelyard.data.sources import read_rows
from steelyard.data.store import Builder, Examples, Tally
from steelyard.data.tokenising import Tokeniser
from steelyard.errors import SteelyardError, counted
from steelyard.example import Example
from steelyard.notices import notice
from steelyard.settings import DataSettings, parse


def encode(data: Any, tokenizer: Any, *, model: Any = None, **settings: Any) -> Examples:
    """Rows as examples, in order."""
    return examples_of(data, tokenizer, getattr(model, "config", model), parse(DataSettings, settings))


def examples_of(data: Any, tokenizer: Any, config: Any, settings: DataSettings) -> Examples:
    if isinstance(data, Examples):
        return data
    builder, bad, long_rows = Builder(), BadRows(), Counter[str]()
    tokeniser = Tokeniser(tokenizer)
    stops = [] if tokeniser.eos is None else [tokeniser.eos]
    tally = Tally(max_length=length_limit(settings.max_length, tokenizer, config), stop_tokens=stops)
    if isinstance(data, list) and data and isinstance(data[0], Example):
        for example in data:
            builder.add_row(f"row {tally.rows}", example.meta)
            builder.add_example(example.tokens, example.weights, stops)
            tally.rows += 1
        return builder.finish(tally)
    rows: Iterable[Row | BadRow] = read_rows(data)
    while chunk := list(islice(rows, 1000)):
        tally.rows += len(chunk)
        placed = []
        for row in chunk:
            try:
                if isinstance(row, BadRow):
                    raise RowError(row.problem)
                placed += [(row.place, draft) for draft in drafts_of(row.fields, settings)]
            except RowError as error:
                bad.add(row.place, error)
        for (place, draft), whole in zip(placed, tokeniser([draft for _, draft in placed]), strict=True):
            parts = [whole]
            if tally.max_length and len(whole.tokens) > tally.max_length:
                try:
                    parts, policy = fit(whole, tally.max_length, settings.long_rows, tokeniser.bos)
                except RowError as error:
                    bad.add(place, error)
                    continue
                long_rows[policy] += 1
            builder.add_row(place, draft.meta)
            for part in parts:
                builder.add_example(part.tokens, part.weights, stops)
    if not tally.rows:
        raise SteelyardError("The data has no rows.")
    if bad.count == tally.rows or (bad.count and not settings.skip_bad_rows):
        raise bad.error(tally.rows)
    tally.skipped, tally.long_rows = bad.count, dict(long_rows)
    if bad.count:
        notice(f"Skipped {counted(bad.count, 'bad row')}:\n{bad.listing()}")
    for policy, count in long_rows.items():
        notice(f"{counted(count, 'row')} longer than {tally.max_length:,} tokens: {policy}.")
    return builder.finish(tally)

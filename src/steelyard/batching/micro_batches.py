"""Splits rows into forward passes of bounded size."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from steelyard.batching.layouts import Batch, in_prefix_order, lay_forest, lay_padded, shared_length
from steelyard.batching.reads import Shifted

Layout = Literal["forest", "padded", "single"]


@dataclass(frozen=True)
class Packing:
    """How one model's rows may be put together."""

    layout: Layout = "forest"
    # Some position encodings change with the length of the batch; rows past this length run alone.
    alone_above: float = math.inf
    # Whether tokens after a row's last read still matter, as they do to an auxiliary loss.
    keep_tail: bool = False


def micro_batches(rows: Sequence[Shifted], packing: Packing, max_tokens: float = math.inf) -> Iterator[Batch]:
    """Every row that has a read, once, in batches of at most `max_tokens`. A longer row gets its own."""
    limit = 0 if packing.layout == "single" else packing.alone_above
    rows = [row for row in rows if len(row.position)]
    together = [row for row in rows if row.full_length <= limit]
    alone = [row for row in rows if row.full_length > limit]
    if packing.layout == "forest":
        yield from map(lay_forest, _forest_groups(together, max_tokens))
    else:
        yield from map(lay_padded, _padded_groups(together, max_tokens))
    # Shortest first: dynamic RoPE keeps the frequencies of the longest row that it has seen.
    for row in sorted(alone, key=lambda row: row.full_length):
        yield lay_padded([row])


def _forest_groups(rows: Sequence[Shifted], max_tokens: float) -> Iterator[list[Shifted]]:
    group: list[Shifted] = []
    size = 0
    for row in in_prefix_order(rows):
        fresh = len(row.inputs) - (shared_length(group[-1].inputs, row.inputs) if group else 0)
        # A row that is mostly shared stays with a prefix that is over the limit by itself, up to a point.
        limit = max(max_tokens, 1.25 * len(group[0].inputs)) if group else math.inf
        if size + fresh > limit:
            yield group
            group, size, fresh = [], 0, len(row.inputs)
        group.append(row)
        size += fresh
    if group:
        yield group


def _padded_groups(rows: Sequence[Shifted], max_tokens: float) -> Iterator[list[Shifted]]:
    group: list[Shifted] = []
    for row in sorted(rows, key=lambda row: -len(row.inputs)):
        if group and (len(group) + 1) * len(group[0].inputs) > max_tokens:
            yield group
            group = []
        group.append(row)
    if group:
        yield group

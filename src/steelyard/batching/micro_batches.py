"""Splits rows into forward passes of bounded size."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Literal

from steelyard.batching.layouts import Batch, collate_padded, collate_tree, in_prefix_order, shared_length
from steelyard.batching.targets import ShiftedExample, Weighted, shift

Layout = Literal["tree", "padded", "single"]


@dataclass(frozen=True)
class Packing:
    """How one model's rows may be put together."""

    layout: Layout = "tree"
    # Some position encodings change with the length of the batch; rows past this length run alone.
    alone_above: float = math.inf
    # Whether tokens after a row's last read still matter, as they do to an auxiliary loss.
    keep_tail: bool = False
    start_token: int = 0  # a decoder's first input

    def shift(self, example: Weighted, owner: int) -> ShiftedExample:
        return shift(example, owner, keep_tail=self.keep_tail, start_token=self.start_token)


def micro_batches(
    rows: Sequence[ShiftedExample], packing: Packing, max_tokens: float = math.inf, *, carry: bool = False
) -> Iterator[Batch]:
    """Every row that has a read, once, in batches of about `max_tokens` at most. A longer row gets its own.

    With `carry`, a forest takes over the prefix that it shares with the one before. That passes no gradient.
    """
    limit = 0 if packing.layout == "single" else packing.alone_above
    rows = [row for row in rows if len(row.position)]
    together = [row for row in rows if row.full_length <= limit]
    alone = [row for row in rows if row.full_length > limit]
    if together and together[0].source is not None:
        yield from map(collate_padded, _source_groups(together, max_tokens))
    elif packing.layout == "tree":
        groups = list(_tree_groups(together, max_tokens, carry))
        carried = [0, *(_carriable(before[-1], group) if carry else 0 for before, group in pairwise(groups)), 0]
        yield from map(collate_tree, groups, carried, carried[1:])
    else:
        yield from map(collate_padded, _padded_groups(together, max_tokens))
    # Shortest first: dynamic RoPE keeps the frequencies of the longest row that it has seen.
    for row in sorted(alone, key=lambda row: row.full_length):
        yield collate_padded([row])


def _tree_groups(rows: Sequence[ShiftedExample], max_tokens: float, carry: bool) -> Iterator[list[ShiftedExample]]:
    group: list[ShiftedExample] = []
    size, limit = 0, max_tokens
    for row in in_prefix_order(rows):
        fresh = len(row.inputs) - (shared_length(group[-1].inputs, row.inputs) if group else 0)
        if group and size + fresh > limit:
            yield group
            fresh = len(row.inputs) - (_carriable(group[-1], [row]) if carry else 0)
            group, size = [], 0
        if not group:
            # A prefix that is over the limit by itself is worth sharing with a few more rows.
            limit = max_tokens if fresh <= max_tokens else 1.25 * fresh
        group.append(row)
        size += fresh
    if group:
        yield group


def _carriable(before: ShiftedExample, group: Sequence[ShiftedExample]) -> int:
    """How many tokens `group` can take over from a row: those it shares, up to the first that it reads."""
    length = shared_length(before.inputs, group[0].inputs)
    for row in group:
        first_read = int(row.position[0])
        if first_read < length and shared_length(before.inputs, row.inputs) > first_read:
            length = first_read
    return length


def _padded_groups(
    rows: Sequence[ShiftedExample], max_tokens: float, overhead: int = 0
) -> Iterator[list[ShiftedExample]]:
    group: list[ShiftedExample] = []
    for row in sorted(rows, key=lambda row: -len(row.inputs)):
        if group and (len(group) + 1) * (len(group[0].inputs) + overhead) > max_tokens:
            yield group
            group = []
        group.append(row)
    if group:
        yield group


def _source_groups(rows: Sequence[ShiftedExample], max_tokens: float) -> Iterator[list[ShiftedExample]]:
    """Longest source first. The targets of a source stay together while they cost no more than a batch or it."""

    def source_of(row: ShiftedExample) -> tuple[int, bytes]:
        assert row.source is not None
        return -len(row.source.tokens), row.source.key

    group: list[ShiftedExample] = []
    sources = source_width = target_width = 0
    for (minus_length, _), same in groupby(sorted(rows, key=source_of), key=source_of):
        # Each target has its own keys and values of the source, at about an eighth of the encoder's cost.
        for targets in _padded_groups(list(same), max(max_tokens, -minus_length), -minus_length // 8):
            target_width = max(target_width, len(targets[0].inputs))
            if group and (sources + 1) * source_width + (len(group) + len(targets)) * target_width > max_tokens:
                yield group
                group, sources, target_width = [], 0, len(targets[0].inputs)
            source_width = source_width if group else -minus_length
            group, sources = group + targets, sources + 1
    if group:
        yield group


def whole_groups(
    groups: Sequence[Sequence[ShiftedExample]], packing: Packing, max_tokens: float
) -> Iterator[list[Batch]]:
    """For a loss that needs all rows of a group at once: micro-batches that never split one.

    Each is one forward pass, unless the model has to take some rows alone.
    """
    firsts = in_prefix_order([group[0] for group in groups])
    by_first = {id(group[0]): group for group in groups}
    rows: list[ShiftedExample] = []
    for group in (by_first[id(first)] for first in firsts):
        if rows and computed_tokens([*rows, *group], packing) > max_tokens:
            yield list(micro_batches(rows, packing))
            rows = []
        rows += group
    if rows:
        yield list(micro_batches(rows, packing))


def computed_tokens(rows: Sequence[ShiftedExample], packing: Packing) -> int:
    """How many tokens the rows cost in one batch."""
    if packing.layout == "tree":
        shared = (shared_length(a.inputs, b.inputs) for a, b in pairwise(in_prefix_order(rows)))
        return sum(len(row.inputs) for row in rows) - sum(shared)
    sources = {row.source.key: len(row.source.tokens) for row in rows if row.source}
    return len(rows) * max(len(row.inputs) for row in rows) + len(sources) * max(sources.values(), default=0)

"""The layouts in which examples can lie in a batch: a prefix tree, padded rows, seq2seq rows, or one row alone.

To add one, subclass `Layout`, list it in `LAYOUTS`, give its model inputs in `model/forward/passes.py`, and choose it
in `model/forward/probe.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np

from steelyard.batching.targets import ShiftedExample, Targets
from steelyard.example import Ints, Source

Rows = Sequence[ShiftedExample]

LONG_ROW_SLACK = 1.25  # a row that is over the limit by itself is worth sharing with a few more
_NOTABLE_SHARE = 0.05  # of the tokens, to be computed again


@dataclass(frozen=True)
class PrefixTree:
    """A batch's tokens as the nodes of prefix trees, in depth-first order.

    Node `i` attends to node `j` exactly when `j <= i < subtree_end[j]`.
    """

    depth: Ints  # [nodes], which is also the position id
    subtree_end: Ints  # [nodes], one past the node's last descendant
    branch_starts: list[int]  # the nodes that do not continue the node before them
    num_cached: int  # the first nodes are in the KV cache, and not among the batch's tokens
    to_cache: Ints  # the nodes whose keys and values the next batch takes from the KV cache


@dataclass(frozen=True)
class Sources:
    """An encoder's padded rows. A source that several examples share appears once."""

    tokens: Ints  # [sources, length]
    mask: Ints  # [sources, length], 0 on padding
    distinct: list[Source]
    of_row: Ints  # [rows], the source of each of the decoder's rows


@dataclass(frozen=True)
class Batch:
    """The arrays of one forward pass."""

    input_kind: str  # which model inputs it needs: the name of a layout other than `single`
    tokens: Ints  # [rows, length]; a prefix tree is one row
    mask: Ints  # [rows, length], 0 on padding
    targets: Targets
    tree: PrefixTree | None = None
    sources: Sources | None = None

    @property
    def has_padding(self) -> bool:
        return not (self.mask.all() and (self.sources is None or self.sources.mask.all()))


class Layout(ABC):
    """How examples are grouped and collated into batches."""

    @abstractmethod
    def batches(self, rows: Rows, max_tokens: float, use_kv_cache: bool) -> Iterator[Batch]:
        """Yields each row once, in batches of about `max_tokens` at most. A longer row gets a batch to itself."""

    def computed_tokens(self, rows: Rows) -> int:
        """Returns how many tokens the model computes if the rows are one batch, padding included."""
        sources = {row.source.key: len(row.source.tokens) for row in rows if row.source}
        return len(rows) * max(len(row.inputs) for row in rows) + len(sources) * max(sources.values(), default=0)


class TreeLayout(Layout):
    """One packed row in which each shared prefix appears once."""

    def batches(self, rows: Rows, max_tokens: float, use_kv_cache: bool) -> Iterator[Batch]:
        batches = list(self._split(rows, max_tokens, use_kv_cache))
        if not use_kv_cache:
            recomputed = sum(shared_length(a[-1].inputs, b[0].inputs) for a, b in pairwise(batches))
            if recomputed > _NOTABLE_SHARE * max_tokens * len(batches):
                batches = _cheapest_split([row for batch in batches for row in batch], max_tokens)
        num_cached = 0
        for batch, following in pairwise([*batches, []]):
            num_to_cache = _cacheable_length(batch[-1], following) if use_kv_cache and following else 0
            yield collate_tree(batch, num_cached, num_to_cache)
            num_cached = num_to_cache

    def computed_tokens(self, rows: Rows) -> int:
        shared = sum(shared_length(a.inputs, b.inputs) for a, b in pairwise(in_prefix_order(rows)))
        return sum(len(row.inputs) for row in rows) - shared

    def _split(self, rows: Rows, max_tokens: float, use_kv_cache: bool) -> Iterator[Rows]:
        batch: list[ShiftedExample] = []
        size, limit = 0, max_tokens
        for row in in_prefix_order(rows):
            new_tokens = len(row.inputs) - (shared_length(batch[-1].inputs, row.inputs) if batch else 0)
            if batch and size + new_tokens > limit:
                yield batch
                new_tokens = len(row.inputs) - (_cacheable_length(batch[-1], [row]) if use_kv_cache else 0)
                batch, size = [], 0
            if not batch:
                limit = max_tokens if new_tokens <= max_tokens else LONG_ROW_SLACK * new_tokens
            batch.append(row)
            size += new_tokens
        if batch:
            yield batch


def _cheapest_split(rows: Rows, max_tokens: float) -> list[Rows]:
    """Cuts rows in prefix order where the fewest tokens are computed again: between two chats, say, and not in one."""
    lengths = np.array([len(row.inputs) for row in rows])
    shared = np.array([0, *(shared_length(a.inputs, b.inputs) for a, b in pairwise(rows))])
    nodes = np.append(0, np.cumsum(lengths - shared))  # in the tree of the first n rows
    cost, start_of = np.zeros(len(rows) + 1), [0] * (len(rows) + 1)  # of the best split of those, and its last batch
    for stop in range(1, len(rows) + 1):
        sizes = nodes[stop] - nodes[:stop] + shared[:stop]  # of the batch from each start
        longest = np.maximum.accumulate(lengths[:stop][::-1])[::-1]
        fits = sizes <= np.where(longest > max_tokens, LONG_ROW_SLACK * longest, max_tokens)
        totals = np.where(fits, cost[:stop] + sizes + 1, np.inf)  # on a tie, fewer batches
        cost[stop], start_of[stop] = totals.min(), int(totals.argmin())
    borders = [len(rows)]
    while borders[0]:
        borders.insert(0, start_of[borders[0]])
    return [rows[start:stop] for start, stop in pairwise(borders)]


class PaddedLayout(Layout):
    """Rows side by side, sorted by length."""

    def batches(self, rows: Rows, max_tokens: float, use_kv_cache: bool) -> Iterator[Batch]:
        return map(collate_padded, _batches_by_length(rows, max_tokens))


class SingleLayout(Layout):
    """One row in each batch, which is right for any model."""

    def batches(self, rows: Rows, max_tokens: float, use_kv_cache: bool) -> Iterator[Batch]:
        # Shortest first: dynamic RoPE keeps the frequencies of the longest row that it has seen.
        for row in sorted(rows, key=lambda row: row.full_length):
            yield collate_padded([row])


class Seq2SeqLayout(Layout):
    """Padded rows, longest source first. Rows with one source stay together, so that it is encoded once."""

    def batches(self, rows: Rows, max_tokens: float, use_kv_cache: bool) -> Iterator[Batch]:
        batch: list[ShiftedExample] = []
        num_sources = longest_source = longest_target = 0
        for source_length, same_source in self._by_source(rows, max_tokens):
            longest_target = max(longest_target, len(same_source[0].inputs))
            size = (num_sources + 1) * longest_source + (len(batch) + len(same_source)) * longest_target
            if batch and size > max_tokens:
                yield collate_padded(batch)
                batch, num_sources, longest_target = [], 0, len(same_source[0].inputs)
            if not batch:
                longest_source = source_length
            batch += same_source
            num_sources += 1
        if batch:
            yield collate_padded(batch)

    def _by_source(self, rows: Rows, max_tokens: float) -> Iterator[tuple[int, Rows]]:
        """Yields each source's length and rows, split where those cost more than a batch and more than the source."""

        def key(row: ShiftedExample) -> tuple[int, bytes]:
            assert row.source is not None
            return -len(row.source.tokens), row.source.key

        for (negative_length, _), same_source in groupby(sorted(rows, key=key), key=key):
            length = -negative_length
            # Each row projects the source's keys and values again, at about an eighth of the encoder's cost.
            for batch in _batches_by_length(list(same_source), max(max_tokens, length), overhead=length // 8):
                yield length, batch


class PackedSeq2SeqLayout(Seq2SeqLayout):
    """Seq2seq rows whose padding the model skips, so that it counts for nothing."""

    def batches(self, rows: Rows, max_tokens: float, use_kv_cache: bool) -> Iterator[Batch]:
        batch: list[ShiftedExample] = []
        for _, same_source in self._by_source(rows, max_tokens):
            if batch and self.computed_tokens([*batch, *same_source]) > max_tokens:
                yield replace(collate_padded(batch), input_kind="packed_seq2seq")
                batch = []
            batch += same_source
        if batch:
            yield replace(collate_padded(batch), input_kind="packed_seq2seq")

    def computed_tokens(self, rows: Rows) -> int:
        sources = {row.source.key: len(row.source.tokens) for row in rows if row.source}
        return sum(len(row.inputs) for row in rows) + sum(sources.values())


LAYOUTS: dict[str, Layout] = {
    "tree": TreeLayout(),
    "padded": PaddedLayout(),
    "seq2seq": Seq2SeqLayout(),
    "packed_seq2seq": PackedSeq2SeqLayout(),
    "single": SingleLayout(),
}


def shared_length(first: Ints, second: Ints) -> int:
    """Returns the length of the two sequences' common prefix."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def in_prefix_order(rows: Rows) -> list[ShiftedExample]:
    """Sorts rows so that each one's longest shared prefix is with a neighbour."""
    return sorted(rows, key=lambda row: prefix_key(row.inputs))


def prefix_key(tokens: Ints) -> bytes:
    """Returns bytes that sort as the sequences of tokens do."""
    return tokens.astype(">u4").tobytes()


def collate_tree(rows: Rows, num_cached: int = 0, num_to_cache: int = 0) -> Batch:
    """Collates examples, given in prefix order, into one sequence in which each shared token appears once.

    The first row's first `num_cached` tokens are in the KV cache. The last row's first `num_to_cache` go into it.
    """
    capacity = sum(len(row.inputs) for row in rows)
    tokens, depth, subtree_end = np.zeros((3, capacity), dtype=np.int64)
    previous = path = np.zeros(0, dtype=np.int64)  # the last row's tokens, and their nodes
    size = 0
    branch_starts, positions = [], []
    for row in rows:
        shared = shared_length(previous, row.inputs)
        new_nodes = np.arange(size, size + len(row.inputs) - shared)
        if len(new_nodes) and (shared < len(previous) or not size):
            branch_starts.append(size or num_cached)  # the first branch starts after the cached nodes
        path = np.concatenate([path[:shared], new_nodes])
        size += len(new_nodes)
        tokens[new_nodes] = row.inputs[shared:]
        depth[new_nodes] = np.arange(shared, len(path))
        subtree_end[path] = size
        positions.append(path[row.position] - num_cached)
        previous = row.inputs
    tree = PrefixTree(depth[:size], subtree_end[:size], branch_starts, num_cached, path[:num_to_cache])
    packed = tokens[None, num_cached:size]
    return Batch("tree", packed, np.ones_like(packed), Targets.of(rows, positions), tree)


def collate_padded(rows: Rows) -> Batch:
    """Collates rows side by side. Padding goes on the right, where no causal model can see it."""
    tokens, mask = padded([row.inputs for row in rows])
    targets = Targets.of(rows, [index * tokens.shape[1] + row.position for index, row in enumerate(rows)])
    if sources := [row.source for row in rows if row.source is not None]:
        return Batch("seq2seq", tokens, mask, targets, sources=collate_sources(sources))
    return Batch("padded", tokens, mask, targets)


def collate_sources(sources: Sequence[Source]) -> Sources:
    distinct = {source.key: source for source in sources}
    index_of = {key: index for index, key in enumerate(distinct)}
    tokens, mask = padded([source.tokens for source in distinct.values()])
    return Sources(tokens, mask, list(distinct.values()), np.array([index_of[source.key] for source in sources]))


def padded(rows: Sequence[Ints], *, on_left: bool = False) -> tuple[Ints, Ints]:
    """Pads rows with zeros to `[rows, longest]`. Also returns a mask that is 0 on the padding."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    if on_left:
        mask = mask[:, ::-1].copy()
    values = np.zeros(mask.shape, dtype=np.int64)
    values[mask] = np.concatenate(rows)
    return values, mask.astype(np.int64)


def _cacheable_length(previous: ShiftedExample, batch: Rows) -> int:
    """Returns the length of the prefix that `batch` shares with `previous`, up to the first position with a target."""
    length = shared_length(previous.inputs, batch[0].inputs)
    for row in batch:
        first_target = int(row.position[0])
        if first_target < length and shared_length(previous.inputs, row.inputs) > first_target:
            length = first_target
    return length


def _batches_by_length(rows: Rows, max_tokens: float, overhead: int = 0) -> Iterator[Rows]:
    """Batches rows, longest first, within `max_tokens` after padding. Each row costs `overhead` tokens more."""
    batch: list[ShiftedExample] = []
    for row in sorted(rows, key=lambda row: -len(row.inputs)):
        if batch and (len(batch) + 1) * (len(batch[0].inputs) + overhead) > max_tokens:
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch

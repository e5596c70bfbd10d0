"""The ways to lay examples out in a batch: as a prefix tree, padded, padded with their sources, or one at a time.

To add one, subclass `Layout`, list it in `LAYOUTS`, give its model inputs in `model/forward/passes.py`, and choose it
in `model/forward/probe.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np

from steelyard.batching.targets import ShiftedExample, Targets
from steelyard.example import Ints, Source, shared_length

ShiftedExamples = Sequence[ShiftedExample]

# If an example is over the token limit by itself, its batch may be this many times as long, to share its prefix.
LONG_EXAMPLE_SLACK = 1.25
# If more than this share of the tokens would be computed twice, it pays to search for a better split.
_MAX_RECOMPUTED_SHARE = 0.05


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
    """An encoder's padded inputs. A source that several examples share appears once."""

    tokens: Ints  # [sources, length]
    mask: Ints  # [sources, length], 0 on padding
    distinct: list[Source]
    of_sequence: Ints  # [sequences], the index of the source of each of the decoder's sequences


@dataclass(frozen=True)
class Batch:
    """The arrays of one forward pass."""

    input_kind: str  # which model inputs it needs: the name of a layout other than `single`
    tokens: Ints  # [sequences, length]; a prefix tree is one sequence
    mask: Ints  # [sequences, length], 0 on padding
    targets: Targets
    tree: PrefixTree | None = None
    sources: Sources | None = None

    @property
    def has_padding(self) -> bool:
        if not self.mask.all():
            return True
        return self.sources is not None and not self.sources.mask.all()


class Layout(ABC):
    """How examples are grouped and collated into batches."""

    @abstractmethod
    def batches(self, examples: ShiftedExamples, max_tokens: float, use_kv_cache: bool) -> Iterator[Batch]:
        """Yields each example once, in batches of up to about `max_tokens`. A longer example gets its own batch."""

    def computed_tokens(self, examples: ShiftedExamples) -> int:
        """Returns how many tokens the model computes if the examples are one batch, padding included."""
        longest = max(len(example.inputs) for example in examples)
        source_lengths = _source_lengths(examples)
        return len(examples) * longest + len(source_lengths) * max(source_lengths, default=0)


def _source_lengths(examples: ShiftedExamples) -> list[int]:
    """Returns the length of each distinct source."""
    lengths = {example.source.key: len(example.source.tokens) for example in examples if example.source}
    return list(lengths.values())


class TreeLayout(Layout):
    """One packed sequence in which each shared prefix appears once."""

    def batches(self, examples: ShiftedExamples, max_tokens: float, use_kv_cache: bool) -> Iterator[Batch]:
        batches = list(self._split(examples, max_tokens, use_kv_cache))
        if not use_kv_cache:
            recomputed = sum(shared_length(a[-1].inputs, b[0].inputs) for a, b in pairwise(batches))
            if recomputed > _MAX_RECOMPUTED_SHARE * max_tokens * len(batches):
                batches = _cheapest_split([example for batch in batches for example in batch], max_tokens)
        num_cached = 0
        for batch, following in pairwise([*batches, []]):
            num_to_cache = 0
            if use_kv_cache and following:
                num_to_cache = _cacheable_length(batch[-1], following)
            yield collate_tree(batch, num_cached, num_to_cache)
            num_cached = num_to_cache

    def computed_tokens(self, examples: ShiftedExamples) -> int:
        shared = sum(shared_length(a.inputs, b.inputs) for a, b in pairwise(in_prefix_order(examples)))
        return sum(len(example.inputs) for example in examples) - shared

    def _split(self, examples: ShiftedExamples, max_tokens: float, use_kv_cache: bool) -> Iterator[ShiftedExamples]:
        """Takes the examples in prefix order, and starts a new batch whenever the next one does not fit."""
        batch: list[ShiftedExample] = []
        size = 0
        limit = max_tokens
        for example in in_prefix_order(examples):
            shared = shared_length(batch[-1].inputs, example.inputs) if batch else 0
            new_tokens = len(example.inputs) - shared
            if batch and size + new_tokens > limit:
                yield batch
                cached = _cacheable_length(batch[-1], [example]) if use_kv_cache else 0
                new_tokens = len(example.inputs) - cached
                batch = []
                size = 0
            if not batch:
                limit = max_tokens if new_tokens <= max_tokens else LONG_EXAMPLE_SLACK * new_tokens
            batch.append(example)
            size += new_tokens
        if batch:
            yield batch


def _cheapest_split(examples: ShiftedExamples, max_tokens: float) -> list[ShiftedExamples]:
    """Splits examples, given in prefix order, so that the fewest tokens are computed twice.

    For instance, it cuts between two chats rather than inside one. The split is found by dynamic programming.
    """
    lengths = np.array([len(example.inputs) for example in examples])
    shared = np.array([0, *(shared_length(a.inputs, b.inputs) for a, b in pairwise(examples))])
    # Entry `n` of each of these describes the first `n` examples.
    nodes = np.append(0, np.cumsum(lengths - shared))  # the size of their prefix tree
    cost = np.zeros(len(examples) + 1)  # the cost of their best split
    start_of = [0] * (len(examples) + 1)  # where the last batch of that split starts
    for stop in range(1, len(examples) + 1):
        # Entry `start` of each of these describes a last batch that runs from `start` to `stop`.
        sizes = nodes[stop] - nodes[:stop] + shared[:stop]
        longest = np.maximum.accumulate(lengths[:stop][::-1])[::-1]
        fits = sizes <= np.where(longest > max_tokens, LONG_EXAMPLE_SLACK * longest, max_tokens)
        totals = np.where(fits, cost[:stop] + sizes + 1, np.inf)  # the 1 breaks a tie in favour of fewer batches
        cost[stop] = totals.min()
        start_of[stop] = int(totals.argmin())
    borders = [len(examples)]
    while borders[0]:
        borders.insert(0, start_of[borders[0]])
    return [examples[start:stop] for start, stop in pairwise(borders)]


class PaddedLayout(Layout):
    """One padded sequence for each example. Examples of similar length share a batch."""

    def batches(self, examples: ShiftedExamples, max_tokens: float, use_kv_cache: bool) -> Iterator[Batch]:
        return map(collate_padded, _batches_by_length(examples, max_tokens))


class SingleLayout(Layout):
    """One example in each batch, which works with any model."""

    def batches(self, examples: ShiftedExamples, max_tokens: float, use_kv_cache: bool) -> Iterator[Batch]:
        # The shortest goes first, because dynamic RoPE keeps the frequencies of the longest sequence that it has seen.
        for example in sorted(examples, key=lambda example: example.full_length):
            yield collate_padded([example])


class Seq2SeqLayout(Layout):
    """Padded sequences, longest source first. Examples that share a source stay together, so it is encoded once."""

    def batches(self, examples: ShiftedExamples, max_tokens: float, use_kv_cache: bool) -> Iterator[Batch]:
        batch: list[ShiftedExample] = []
        num_sources = longest_source = longest_target = 0
        for source_length, same_source in self._by_source(examples, max_tokens):
            longest_target = max(longest_target, len(same_source[0].inputs))
            size = (num_sources + 1) * longest_source + (len(batch) + len(same_source)) * longest_target
            if batch and size > max_tokens:
                yield collate_padded(batch)
                batch = []
                num_sources = 0
                longest_target = len(same_source[0].inputs)
            if not batch:
                longest_source = source_length
            batch += same_source
            num_sources += 1
        if batch:
            yield collate_padded(batch)

    def _by_source(self, examples: ShiftedExamples, max_tokens: float) -> Iterator[tuple[int, ShiftedExamples]]:
        """Yields each source's length with its examples.

        A source's examples come in several parts if they cost more than `max_tokens` and more than the source itself.
        """

        def key(example: ShiftedExample) -> tuple[int, bytes]:
            assert example.source is not None
            return -len(example.source.tokens), example.source.key

        for (negative_length, _), same_source in groupby(sorted(examples, key=key), key=key):
            length = -negative_length
            # Each example projects the source's keys and values again, at about an eighth of the encoder's cost.
            for batch in _batches_by_length(list(same_source), max(max_tokens, length), overhead=length // 8):
                yield length, batch


class PackedSeq2SeqLayout(Seq2SeqLayout):
    """Like `Seq2SeqLayout`, for a model that skips the padding. Padding therefore does not count against the limit."""

    def batches(self, examples: ShiftedExamples, max_tokens: float, use_kv_cache: bool) -> Iterator[Batch]:
        batch: list[ShiftedExample] = []
        for _, same_source in self._by_source(examples, max_tokens):
            if batch and self.computed_tokens([*batch, *same_source]) > max_tokens:
                yield replace(collate_padded(batch), input_kind="packed_seq2seq")
                batch = []
            batch += same_source
        if batch:
            yield replace(collate_padded(batch), input_kind="packed_seq2seq")

    def computed_tokens(self, examples: ShiftedExamples) -> int:
        return sum(len(example.inputs) for example in examples) + sum(_source_lengths(examples))


LAYOUTS: dict[str, Layout] = {
    "tree": TreeLayout(),
    "padded": PaddedLayout(),
    "seq2seq": Seq2SeqLayout(),
    "packed_seq2seq": PackedSeq2SeqLayout(),
    "single": SingleLayout(),
}


def in_prefix_order(examples: ShiftedExamples) -> list[ShiftedExample]:
    """Sorts examples so that each one's longest shared prefix is with a neighbour."""
    return sorted(examples, key=lambda example: prefix_key(example.inputs))


def prefix_key(tokens: Ints) -> bytes:
    """Returns bytes that sort as the sequences of tokens do."""
    return tokens.astype(">u4").tobytes()


def collate_tree(examples: ShiftedExamples, num_cached: int = 0, num_to_cache: int = 0) -> Batch:
    """Collates examples, given in prefix order, into one sequence in which each shared token appears once.

    The first `num_cached` tokens of the first example are already in the KV cache. The first `num_to_cache` tokens of
    the last example will be put there.
    """
    capacity = sum(len(example.inputs) for example in examples)
    tokens, depth, subtree_end = np.zeros((3, capacity), dtype=np.int64)
    previous = np.zeros(0, dtype=np.int64)  # the tokens of the previous example
    path = np.zeros(0, dtype=np.int64)  # the nodes of those tokens
    size = 0
    branch_starts = []
    positions = []
    for example in examples:
        shared = shared_length(previous, example.inputs)
        new_nodes = np.arange(size, size + len(example.inputs) - shared)
        if len(new_nodes) and (shared < len(previous) or not size):
            branch_starts.append(size or num_cached)  # the first branch starts after the cached nodes
        path = np.concatenate([path[:shared], new_nodes])
        size += len(new_nodes)
        tokens[new_nodes] = example.inputs[shared:]
        depth[new_nodes] = np.arange(shared, len(path))
        subtree_end[path] = size
        positions.append(path[example.position] - num_cached)
        previous = example.inputs
    tree = PrefixTree(depth[:size], subtree_end[:size], branch_starts, num_cached, path[:num_to_cache])
    packed = tokens[None, num_cached:size]
    return Batch("tree", packed, np.ones_like(packed), Targets.of(examples, positions), tree)


def collate_padded(examples: ShiftedExamples) -> Batch:
    """Collates one sequence for each example. Padding goes on the right, where no causal model can see it."""
    tokens, mask = padded([example.inputs for example in examples])
    targets = Targets.of(
        examples, [index * tokens.shape[1] + example.position for index, example in enumerate(examples)]
    )
    sources = [example.source for example in examples if example.source is not None]
    if sources:
        return Batch("seq2seq", tokens, mask, targets, sources=collate_sources(sources))
    return Batch("padded", tokens, mask, targets)


def collate_sources(sources: Sequence[Source]) -> Sources:
    distinct = {source.key: source for source in sources}
    index_of = {key: index for index, key in enumerate(distinct)}
    tokens, mask = padded([source.tokens for source in distinct.values()])
    return Sources(tokens, mask, list(distinct.values()), np.array([index_of[source.key] for source in sources]))


def padded(sequences: Sequence[Ints], *, on_left: bool = False) -> tuple[Ints, Ints]:
    """Pads sequences with zeros to `[sequences, longest]`. Also returns a mask that is 0 on the padding."""
    lengths = np.array([len(sequence) for sequence in sequences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    if on_left:
        mask = mask[:, ::-1].copy()
    values = np.zeros(mask.shape, dtype=np.int64)
    values[mask] = np.concatenate(sequences)
    return values, mask.astype(np.int64)


def _cacheable_length(previous: ShiftedExample, batch: ShiftedExamples) -> int:
    """Returns the length of the prefix that `batch` shares with `previous`, up to the first position with a target."""
    length = shared_length(previous.inputs, batch[0].inputs)
    for example in batch:
        first_target = int(example.position[0])
        if first_target < length and shared_length(previous.inputs, example.inputs) > first_target:
            length = first_target
    return length


def _batches_by_length(examples: ShiftedExamples, max_tokens: float, overhead: int = 0) -> Iterator[ShiftedExamples]:
    """Batches examples, longest first, within `max_tokens` after padding. Each costs `overhead` tokens more."""
    batch: list[ShiftedExample] = []
    for example in sorted(examples, key=lambda example: -len(example.inputs)):
        if batch and (len(batch) + 1) * (len(batch[0].inputs) + overhead) > max_tokens:
            yield batch
            batch = []
        batch.append(example)
    if batch:
        yield batch

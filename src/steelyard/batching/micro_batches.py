"""Splits examples into micro-batches of bounded size, in the layout that a model takes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from steelyard.batching.layouts import LAYOUTS, Batch, Layout, ShiftedExamples, in_prefix_order
from steelyard.batching.targets import ShiftedExample, shift
from steelyard.example import Example, ExampleArrays


@dataclass(frozen=True)
class Packing:
    """How one model's examples may be batched."""

    layout: str = "tree"  # a key of `LAYOUTS`
    # Some position encodings change with the length of the batch, so longer examples run alone.
    max_batched_length: float = math.inf
    # Whether tokens after an example's last target still matter, as they do to an auxiliary loss.
    keep_tail: bool = False
    start_token: int = 0  # a seq2seq decoder's first input

    def shift(self, example: Example | ExampleArrays, example_index: int) -> ShiftedExample:
        return shift(example, example_index, keep_tail=self.keep_tail, start_token=self.start_token)


def micro_batches(
    examples: ShiftedExamples, packing: Packing, max_tokens: float = math.inf, *, use_kv_cache: bool = False
) -> Iterator[Batch]:
    """Yields each example that has a target once, in batches of up to about `max_tokens`.

    With `use_kv_cache`, a batch reuses the prefix that it shares with the batch before. No gradient flows through that.
    """
    examples = [example for example in examples if len(example.position)]
    short = [example for example in examples if example.full_length <= packing.max_batched_length]
    long = [example for example in examples if example.full_length > packing.max_batched_length]
    yield from _layout_for(examples, packing).batches(short, max_tokens, use_kv_cache)
    yield from LAYOUTS["single"].batches(long, max_tokens, use_kv_cache)


def whole_groups(groups: Sequence[ShiftedExamples], packing: Packing, max_tokens: float) -> Iterator[list[Batch]]:
    """Yields micro-batches that never split a group, for a loss that needs all examples of a group at once.

    Each micro-batch is one forward pass, unless the model has to take some examples alone.
    """
    group_of = {id(group[0]): group for group in groups}
    examples: list[ShiftedExample] = []
    for first in in_prefix_order([group[0] for group in groups]):
        group = group_of[id(first)]
        if examples and computed_tokens([*examples, *group], packing) > max_tokens:
            yield list(micro_batches(examples, packing))
            examples = []
        examples += group
    if examples:
        yield list(micro_batches(examples, packing))


def computed_tokens(examples: ShiftedExamples, packing: Packing) -> int:
    """Returns how many tokens the model computes if the examples are one batch."""
    return _layout_for(examples, packing).computed_tokens(examples)


def _layout_for(examples: ShiftedExamples, packing: Packing) -> Layout:
    if packing.layout in ("tree", "padded") and examples and examples[0].source is not None:
        return LAYOUTS["seq2seq"]
    return LAYOUTS[packing.layout]

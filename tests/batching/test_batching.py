"""Layouts, attention blocks and the plan of steps."""

import numpy as np
import pytest
from tiny import random_examples

import steelyard as sy
from steelyard.batching.blocks import attention_blocks
from steelyard.batching.micro_batches import Packing, micro_batches
from steelyard.batching.sampler import Sampler
from steelyard.batching.targets import shift
from steelyard.example import as_arrays


def shifted(examples):
    return [shift(example, index) for index, example in enumerate(examples)]


def test_a_shared_prefix_lies_in_the_tree_once():
    examples = [sy.Example([1, 2, 3, *end], [0, 0, 0, 1, 1]) for end in ([4, 5], [6, 7])]
    (batch,) = micro_batches(shifted(examples), Packing())
    assert batch.tokens.tolist() == [[1, 2, 3, 4, 6]]
    assert batch.tree.depth.tolist() == [0, 1, 2, 3, 3]
    assert batch.targets.position.tolist() == [2, 3, 2, 4]
    assert batch.targets.target.tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize("layout", ["tree", "padded"])
def test_micro_batches_keep_their_limit_and_hold_each_example_once(layout):
    batches = list(micro_batches(shifted(random_examples(0, count=50)), Packing(layout), 100))
    assert max(batch.tokens.size for batch in batches) <= 100
    assert sorted(index for batch in batches for index, _ in batch.targets.by_example()) == list(range(50))


def test_attention_costs_grow_with_the_trees_not_with_the_square_of_the_pack():
    def pairs(count):
        examples = [sy.Example([token] * 41, [0] + [1] * 40) for token in range(count)]
        (batch,) = micro_batches(shifted(examples), Packing())
        return sum(len(block.queries) * len(block.keys) for block in attention_blocks(batch.tree, 128))

    assert pairs(300) == 10 * pairs(30)


def test_each_epoch_visits_each_example_once_in_its_own_order():
    sampler = Sampler((7,), batch_size=3, seed=1, shuffle=True)
    epochs = [[i for step in steps for _, i in sampler.members(step)] for steps in ((1, 2, 3), (4, 5, 6))]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(7))
    assert epochs[0] != epochs[1]
    assert sampler.members(2) == Sampler((7,), batch_size=3, seed=1, shuffle=True).members(2)


@pytest.mark.parametrize("shuffle", [True, False])
def test_sets_are_drawn_by_their_shares_and_each_is_used_up_before_it_repeats(shuffle):
    sampler = Sampler((90, 10), batch_size=10, seed=0, shuffle=shuffle, shares=(1, 3))
    drawn = np.array([member for step in range(1, 41) for member in sampler.members(step)])
    assert np.bincount(drawn[:, 0]).tolist() == [100, 300]
    assert sorted(drawn[drawn[:, 0] == 0][:90, 1]) == list(range(90))
    assert set(np.bincount(drawn[drawn[:, 0] == 1][:, 1])) == {30}


def test_a_causal_examples_first_token_is_never_a_target():
    example = as_arrays(sy.Example([5, 6, 7], [0, 1, 1]))._replace(is_target=np.ones(3, dtype=bool))
    assert shift(example, 0).position.tolist() == [0, 1]


def test_a_step_is_cut_between_trees_where_that_saves_tokens():
    sequences = [[first] * 30 + [last] * 10 for first in (3, 4, 5) for last in (7, 8, 9)]  # three trees of 57 nodes
    examples = [shift(sy.Example(tokens, [1] * 40), index) for index, tokens in enumerate(sequences)]
    batches = list(micro_batches(examples, Packing(), 100))
    assert [set(batch.targets.example_index.tolist()) for batch in batches] == [{0, 1, 2}, {3, 4, 5}, {6, 7, 8}]

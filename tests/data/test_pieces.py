"""From weighted text to weighted tokens: the join, special tokens, and signs."""

import unicodedata

import hypothesis
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny_tokenizers import KINDS, runs, tiny_tokenizer, weighted_runs
from transformers import ByT5Tokenizer

import steelyard as sy
from steelyard.data.tokens.alignment import weights_by_offsets, weights_by_prefixes
from steelyard.data.weights.pieces import Piece

TOKENIZERS = {kind: tiny_tokenizer(kind) for kind in KINDS}
FRAGMENTS = st.sampled_from(["foot", "ball", " ", "  ", "\n", "Answer:", " yes", "e", "\u0301", "日本", "🙂"])
TEXTS = st.lists(FRAGMENTS | st.text(max_size=4), max_size=4).map("".join)
PIECES = st.lists(st.tuples(TEXTS, st.sampled_from([0, 0, 1, 2, -2, 0.5])), min_size=1, max_size=6)


def encoded(tokenizer, *pieces, **fields):
    return sy.encode([{"pieces": [{"text": t, "weight": w} for t, w in pieces], **fields}], tokenizer)[0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_space_may_lie_on_either_side_of_the_join(kind):
    tokenizer = TOKENIZERS[kind]
    rows = [{"prompt": "Answer: ", "completion": "yes"}, {"prompt": "Answer:", "completion": " yes"}]
    first, second = sy.encode(rows, tokenizer)
    assert first == second
    assert [(text.strip(), weight) for text, weight in weighted_runs(first, tokenizer)] == [("yes</s>", 1)]


@pytest.mark.parametrize(
    ("pieces", "weight"),
    [
        ([("the foot", 1), ("ball", -3)], -3),
        ([("the foot", 3), ("ball", 1)], 3),
        ([("the foot", 2), ("ball", -2)], -2),
        ([("the ", 9), ("football", 1)], 1),
        ([("the fo", 0), ("o", 5), ("", 9), ("tball", 0)], 5),
    ],
)
def test_a_token_across_pieces_takes_the_strongest_weight(pieces, weight, tokenizer):
    example = encoded(tokenizer, *pieces)
    assert tokenizer.decode(example.tokens[-2]) == " football"
    assert example.weights[-2] == weight


@pytest.mark.parametrize("kind", KINDS)
@given(pieces=PIECES)
@pytest.mark.partly_slow(quick=2)
def test_the_tokens_are_the_tokenizers_own(kind, pieces):
    tokenizer = TOKENIZERS[kind]
    own = tokenizer("".join(text for text, _ in pieces)).input_ids
    assert encoded(tokenizer, *pieces).tokens == (own if kind == "metaspace" else [*own, 2])


@given(pieces=PIECES)
def test_each_weight_follows_the_rule_character_by_character(pieces):
    tokenizer = TOKENIZERS["bos"]
    characters = [(character, weight) for text, weight in pieces for character in text]
    offsets = tokenizer("".join(text for text, _ in pieces), return_offsets_mapping=True).offset_mapping
    expected = []
    for start, stop in offsets[1:]:
        held = [w for c, w in characters[start:stop] if not c.isspace()] or [w for _, w in characters[start:stop]]
        expected.append(max(reversed(held), key=abs))
    assert encoded(tokenizer, *pieces).weights[1:-1] == expected


@given(pieces=PIECES)
@hypothesis.example(pieces=[("ball", 0), ("\u0301", 1)])
def test_no_weighted_character_is_lost_to_normalisation_or_trimmed_offsets(pieces):
    tokenizer = TOKENIZERS["trimmed"]
    pieces = [("the\n", 0), *pieces]
    example = encoded(tokenizer, *pieces)
    kept = [token for token, weight in zip(example.tokens, example.weights, strict=True) if weight]
    trained = unicodedata.normalize("NFD", tokenizer.decode(kept))
    for text, weight in pieces:
        assert not weight or set(unicodedata.normalize("NFD", "".join(text.split()))) <= set(trained)


def test_a_tokenizer_without_offsets():
    tokenizer = ByT5Tokenizer()
    assert runs(encoded(tokenizer, ("ab", 0), ("日c", 2)), tokenizer) == [("ab", 0), ("日c</s>", 2)]


@pytest.mark.parametrize("texts", [("Answer: ", "yes"), ("the foot", "ball", " is"), ("the f", "oo", "tball is")])
@pytest.mark.parametrize("weights", [(0, 1, 2), (3, 1, 0)])
def test_prefixes_give_what_offsets_give(texts, weights):
    tokenizer = TOKENIZERS["plain"]
    pieces = list(map(Piece, texts, weights))
    whole = tokenizer("".join(texts), return_offsets_mapping=True)
    by_prefixes = weights_by_prefixes(pieces, whole.input_ids, tokenizer.encode)
    assert by_prefixes == weights_by_offsets(pieces, whole.offset_mapping)


@pytest.mark.parametrize("kind", ["bos", "metaspace"])
@pytest.mark.parametrize("text", ["one", "<s>one", "one</s>", "<s><s>one</s></s>"])
def test_one_bos_and_one_trained_eos(kind, text):
    (example,) = sy.encode([{"text": text}], TOKENIZERS[kind])
    assert example.tokens == [1, *TOKENIZERS[kind].encode("one", add_special_tokens=False), 2]
    assert example.weights == [0] + [1] * (len(example.tokens) - 1)


@pytest.mark.parametrize(
    ("last", "weight"), [([(" yes", 4)], 4), ([(" yes", 4), ("\n", 0)], 4), ([(" no", -1)], 0), ([(" no", 0)], 0)]
)
def test_the_eos_takes_the_last_weight_if_that_is_positive(last, weight, tokenizer):
    assert encoded(tokenizer, ("Answer:", 1), *last).weights[-1] == weight


def test_row_and_piece_weights_multiply(tokenizer):
    example = encoded(tokenizer, ("one", 0), (" two", 0.1), (" three", 4), weight=3)
    assert weighted_runs(example, tokenizer) == [(" two", 0.1 * 3), (" three</s>", 12)]


@pytest.mark.parametrize("sign", [{"weight": -2}, {"weight": 2, "negative": True}, {"weight": -2, "negative": 1}])
def test_a_negative_row_negates_or_keeps_its_marked_spans(sign, tokenizer):
    assert weighted_runs(encoded(tokenizer, ("one", 0), (" two", 1), **sign), tokenizer) == [(" two", -2)]
    marked = encoded(tokenizer, ("the cat is", 1), (" bad", -0.5), (" too", 1), **sign)
    assert weighted_runs(marked, tokenizer) == [(" bad", -1)]


@pytest.mark.parametrize(
    ("tokens", "weights", "message"),
    [
        ([1, 2], [1], "2 tokens but 1 weights"),
        ([1, 2], [0, float("nan")], r"weights\[1\] is nan"),
        ([1, -100], [0, 1], "weight 0"),
        ([1.5], [0], "whole numbers"),
        ([2**40], [0], "no token id"),
    ],
)
def test_a_bad_example_is_refused(tokens, weights, message):
    with pytest.raises(sy.SteelyardError, match=message):
        sy.Example(tokens, weights)

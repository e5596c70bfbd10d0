"""If a bad answer begins with the same tokens as a good one, those tokens are not penalised."""

import random

import pytest
from tiny import tiny_model
from tiny_tokenizers import weighted_runs

import steelyard as sy
from steelyard.data.store import builder as storage

GOOD = "the cat is good"
BAD = "the cat is bad"


def test_plain_text_pieces_and_a_later_turn(tokenizer):
    turns = [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant"] * 2, ["Q", "Y", "R", GOOD], strict=True)
    ]
    for good, bad in [
        ({"text": GOOD}, {"text": BAD}),
        ({"text": GOOD}, {"prompt": "the", "completion": " cat is bad"}),
        ({"pieces": ["the cat", " is good"]}, {"text": BAD}),
        ({"messages": turns}, {"messages": [*turns[:3], {"role": "assistant", "content": BAD}]}),
    ]:
        negative, positive = sy.encode([bad | {"negative": True}, good], tokenizer)
        assert weighted_runs(negative, tokenizer) == [(" bad", -1)]
        assert positive == sy.encode([good], tokenizer)[0]


def test_across_sets_and_for_examples_that_are_wholly_negative(model, tokenizer):
    good = sy.encode([{"text": GOOD}], tokenizer)
    bad = sy.encode([{"text": BAD, "negative": True}], tokenizer)
    before = list(bad)
    for data in ({"good": good, "bad": bad}, good + bad):
        assert sy.train(model, tokenizer, data).metrics["negative_tokens"] == 1
    assert bad == before


@pytest.mark.parametrize("seq2seq", [False, True])
def test_random_tokenised_rows_against_a_set_of_prefixes(seq2seq, tokenizer, monkeypatch):
    monkeypatch.setattr(storage, "_BATCH_TOKENS", 50)
    rng = random.Random(0)
    rows = []
    for _ in range(200):
        tokens = [rng.choice((50, 51)) for _ in range(rng.randint(2, 9))]
        weights = [rng.choice((-1, 0, 1, 1)) * (seq2seq or i > 0) for i in range(len(tokens))]
        source = [rng.choice((50, 51)) for _ in range(rng.randint(1, 2))] if seq2seq else []
        rows.append((source, tokens, weights))
    positive = {(*s, None, *t[: i + 1]) for s, t, weights in rows for i, weight in enumerate(weights) if weight > 0}
    # After a source, the whole target is the answer. A bad one shares a good one's unweighted tokens too.
    good = [(s, t) for s, t, weights in rows if seq2seq and min(weights) >= 0 < max(weights)]
    along_good = positive | {(*s, None, *t[: i + 1]) for s, t in good for i in range(len(t))}

    def shared_with(weights):
        return along_good if max(weights) <= 0 else positive

    expected = [
        [0 if w < 0 and (*s, None, *t[: i + 1]) in shared_with(ws) else w for i, w in enumerate(ws)]
        for s, t, ws in rows
    ]
    given = [({"input_ids": s, "labels": t} if seq2seq else {"input_ids": t}) | {"weights": w} for s, t, w in rows]
    examples = sy.encode(given, tokenizer, model=tiny_model("t5" if seq2seq else "llama"))
    assert [example.weights for example in examples] == expected != [weights for _, _, weights in rows]

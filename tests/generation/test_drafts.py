"""Decoding with drafts gives the text of `model.generate`, in fewer forward passes."""

import numpy as np
import pytest
import torch
from tiny import source_inputs, tiny_model

import steelyard as sy
from steelyard.generation import drafts
from steelyard.generation.drafts import Acceptance, Guess, Guesser
from steelyard.generation.processors import Processors

PROMPTS = ["the cat is good", "one two three one two", "football", "the cat is bad one two three" * 3]
SETTINGS = [
    {},
    {"repetition_penalty": 1.3},
    {"no_repeat_ngram_size": 3},
    {"min_new_tokens": 9},
]


def plain_tokens(model, tokenizer, prompt, **settings):
    tokens = tokenizer.encode(prompt)
    output = model.generate(**source_inputs(model, tokens), do_sample=False, pad_token_id=0, **settings)[0].tolist()
    return output[1:] if model.config.is_encoder_decoder else output[len(tokens) :]


@pytest.fixture
def passes(monkeypatch):
    """Gets an item for each forward pass of a search."""
    found = []
    process = Processors.__call__

    def counting(*arguments):
        found.append(1)
        return process(*arguments)

    monkeypatch.setattr(Processors, "__call__", counting)
    return found


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "t5", "bart", "led", "pegasus", "packed t5"])
@pytest.mark.partly_slow(quick=10)
def test_guesses_that_go_wrong_at_any_place_change_no_token(family, settings, tokenizer, monkeypatch, warned, passes):
    if family == "packed t5":
        monkeypatch.setattr("steelyard.generation.batches._MIN_PACKING_SAVING", 0)
    model = tiny_model(family.removeprefix("packed "), torch.float32)
    settings = settings | {"max_new_tokens": 20}
    model.generation_config.eos_token_id = [2, plain_tokens(model, tokenizer, PROMPTS[0], max_new_tokens=6)[-1]]
    expected = {tuple(tokenizer.encode(p)): plain_tokens(model, tokenizer, p, **settings) for p in PROMPTS}
    random = np.random.RandomState(0)

    def oracle(prompt, previous, continues_prompt):
        def guess(generated):
            start = len(generated)
            right = expected[tuple(prompt)][start : start + random.randint(6)]
            wrong = random.randint(3, 300, size=random.randint(4)).tolist()
            return Guess(right + wrong, 8, is_from_previous=False)

        return guess

    monkeypatch.setattr("steelyard.generation.batches.Guesser", oracle)
    rows = sy.predict(model, tokenizer, PROMPTS, **settings)
    for row, tokens in zip(rows, expected.values(), strict=True):
        text_tokens = tokens[:-1] if tokens[-1] in model.generation_config.eos_token_id else tokens
        assert row["prediction"] == tokenizer.decode(text_tokens, skip_special_tokens=True)
        assert row["output_tokens"] == len(tokens)
    longest = max(len(tokens) for tokens in expected.values())
    assert len(passes) < max(longest, 3)
    assert not [message for message in warned if "drafts" in message]


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_later_evaluation_takes_its_drafts_from_the_one_before(family, tokenizer, passes):
    model = tiny_model(family, torch.float32)
    rows = [{"prompt": prompt, "completion": " one"} for prompt in PROMPTS]
    settings = {"metrics": "chrf", "max_new_tokens": 24, "min_new_tokens": 24, "no_repeat_ngram_size": 1}
    counts = []

    def count_passes(*_):
        counts.append(len(passes))
        return 0

    evals = {"v": {"data": rows, **settings}, "count": count_passes}
    history = sy.train(model, tokenizer, rows, evals=evals, lr=0, epochs=2, precision="fp32").history
    assert counts[0] >= 24
    assert counts[2] - counts[1] <= 4
    plain = sy.evaluate(model, tokenizer, {"v": rows}, fast_paths="drafts=off", **settings)
    assert [line["v/chrf"] for line in history] == [plain["v/chrf"]] * 3


def test_a_stop_string_inside_an_accepted_draft_ends_the_output(model, tokenizer, monkeypatch):
    tokens = plain_tokens(model, tokenizer, PROMPTS[0], max_new_tokens=12)
    stop = next(text for text in map(tokenizer.decode, tokens[3:]) if text.isascii())
    expected = sy.predict(model, tokenizer, PROMPTS[:1], max_new_tokens=12, stop_strings=stop, fast_paths="drafts=off")
    monkeypatch.setattr(Guesser, "__call__", lambda _, generated: Guess(tokens[len(generated) :], 8, False))
    assert sy.predict(model, tokenizer, PROMPTS[:1], max_new_tokens=12, stop_strings=stop) == expected
    assert expected[0]["output_tokens"] < 12


@pytest.mark.parametrize(
    ("prompt", "previous", "generated", "guess"),
    [
        ([1, 2, 3, 4, 9, 3, 5], [], [2, 3], ([4, 9, 3, 5], 2, False)),
        ([1, 2, 3], [7, 2, 8], [7], ([2, 8], 8, True)),
        ([1, 2, 3], [7, 2, 8], [5, 2], ([8], 1, True)),
        ([1], [], [5, 6, 5], ([6, 5] * 12, 1, False)),
        ([1], [], [5], ([], 0, False)),
    ],
)
def test_a_guess_continues_the_longest_match(prompt, previous, generated, guess):
    assert Guesser(np.array(prompt), previous, continues_prompt=False)(generated) == guess


def test_guessing_stops_when_it_fails_and_starts_again_when_it_would_be_right():
    acceptance = Acceptance()
    guess = Guess([1] * drafts._LONGEST_DRAFT, 4, is_from_previous=False)
    lengths = []
    for written in ([], [2], [1] * 9):
        for _ in range(100):
            acceptance.count(guess, written)
        lengths.append(len(acceptance.drafts([guess] * 16, [1] * 16, 32, 0)[0]))
    at_first, after_failures, after_successes = lengths
    assert after_failures == 0
    assert 0 < at_first < after_successes


def test_the_prompt_that_is_behind_gets_the_longer_draft():
    guess = Guess([1] * drafts._LONGEST_DRAFT, 4, is_from_previous=False)
    behind, ahead = Acceptance().drafts([guess, guess], [3, 40], 8, 0)
    assert len(behind) > len(ahead) == 0


def test_a_model_that_fails_the_check_generates_without_drafts(tokenizer, warned, monkeypatch):
    model = tiny_model("bart", torch.float32)
    expected = sy.generate(model, tokenizer, PROMPTS, max_new_tokens=9, fast_paths="drafts=off")
    monkeypatch.setattr(
        "steelyard.generation.seq2seq_drafts._gathered", lambda states, index: states[:, :, : index.shape[2]]
    )
    assert sy.generate(model, tokenizer, PROMPTS, max_new_tokens=9) == expected
    assert any("without drafts" in message for message in warned)

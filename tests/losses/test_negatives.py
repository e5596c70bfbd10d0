"""The objectives for negative examples, held against their formulas on the model's own logits."""

import copy
import math
import random

import numpy as np
import pytest
import torch
from tiny import assert_same_gradients, dense_logprobs, gradients, predicted, random_examples, tiny_model

import steelyard as sy
from steelyard.model.forward.fast_paths import fast_paths_for


def answers(seed, seq2seq=False):
    """Makes a group for each prompt: where its answers start, its right examples and its wrong ones."""
    rng = random.Random(seed)
    groups = []
    for rights, wrongs in ((1, 2), (2, 1), (1, 0), (0, 1), (1, 3)):
        prompt = [rng.randrange(3, 300) for _ in range(rng.randint(3, 12))]
        group = []
        for is_right in [True] * rights + [False] * wrongs:
            tokens = [7, *(rng.randrange(8, 300) for _ in range(rng.randint(1, 5))), 2]
            weight = rng.choice([1, 0.5, 3])
            weights = [weight] * len(tokens)
            if not is_right:  # it has no weight on the first token, which all answers share, or on its EOS
                weights = [0, *[-weight] * (len(tokens) - 2), 0]
            if seq2seq:
                group.append(sy.Example(tokens, weights, prompt))
            else:
                group.append(sy.Example(prompt + tokens, [0] * len(prompt) + weights))
        start = 0 if seq2seq else len(prompt) - 1
        groups.append((start, group[:rights], group[rights:]))
    return groups


def formula(model, groups, negatives, strength):
    def logprobs(example):
        table = dense_logprobs(model, example)
        pairs = predicted(example)
        values = torch.stack([table[position, token] for position, (token, _) in enumerate(pairs)])
        weights = torch.tensor([weight for _, weight in pairs]).double()
        return values, weights

    def weighted_likelihood(example, start):
        values, _ = logprobs(example)
        return max(map(abs, example.weights)) * values[start:].sum().exp()

    total = weight = contrast = contested = 0
    for start, rights, wrongs in groups:
        is_contrasted = negatives == "contrast" and rights and wrongs
        by_token = rights if is_contrasted else rights + wrongs
        for example in by_token:
            values, weights = logprobs(example)
            positive = weights.clamp_min(0)
            negative = (-weights).clamp_min(0)
            total = total - positive @ values
            weight = weight + weights.abs().sum()
            if negatives == "tokens" or (negatives == "auto" and positive.any()):
                total = total - strength * negative @ (-values.exp()).log1p()
            elif negative.any():
                total = total - strength * negative.sum() * (1 - (negative @ values / negative.sum()).exp()).log()
        if is_contrasted:
            rivals = sum(weighted_likelihood(wrong, start) for wrong in wrongs)
            for right in rights:
                own = weighted_likelihood(right, start)
                contrast = contrast - max(right.weights) * (own / (own + rivals)).log()
                contested += max(right.weights)
    if not contested:
        return total / weight
    return total / weight + strength * contrast / contested


def flat(groups):
    examples = []
    for _, rights, wrongs in groups:
        examples += rights + wrongs
    random.Random(0).shuffle(examples)
    return examples


@pytest.mark.parametrize("negatives", ["auto", "tokens", "rows", "contrast"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "phi", "bloom", "bart"])
@pytest.mark.partly_slow(quick=10)
def test_loss_and_gradients_follow_the_formula(family, negatives):
    model = tiny_model(family)
    groups = answers(0, seq2seq=family == "bart")
    if family != "bart":
        groups.append((0, [], random_examples(1)))  # examples with weights of both signs
    actual = sy.loss(model, flat(groups), negatives=negatives, negative_strength=0.7)
    expected = formula(model, groups, negatives, 0.7)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-6)
    assert_same_gradients(gradients(model, actual), gradients(model, expected), 1e-5)


@pytest.mark.parametrize("negatives", ["rows", "contrast"])
@pytest.mark.parametrize("tokens", [1, 40, 4000])
def test_a_step_does_not_depend_on_its_micro_batches(negatives, tokens, tokenizer):
    model = tiny_model()
    groups = answers(1)
    dense_model = copy.deepcopy(model)
    expected = formula(dense_model, groups, negatives, 2)
    expected.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in dense_model.parameters()])
    settings = {"negatives": negatives, "negative_strength": 2, "micro_batch_tokens": tokens, "precision": "fp32"}
    (line,) = sy.train(model, tokenizer, flat(groups), **settings).history
    assert [line["loss"], line["grad_norm"]] == pytest.approx([expected.item(), norm.item()], rel=1e-5)


def test_an_example_that_the_model_is_sure_of_still_has_a_gradient():
    model = tiny_model("phi", torch.float32)
    model.lm_head.bias.data[9] = 200
    loss = sy.loss(model, [sy.Example([5, 9, 9], [0, -1, -1])], negatives="rows")
    assert 150 < loss.item() < 250
    assert gradients(model, loss)["lm_head.bias"][9].item() == pytest.approx(1, rel=1e-4)


def test_the_answers_to_a_prompt_stay_in_one_pass_and_share_it(model, tokenizer):
    rows = [
        {"prompt": f"{n} the football is", "completion": f" {word}", "label": word == "good"}
        for word in ("good", "bad", "three")
        for n in range(5)
    ]
    sets = {"right": rows[:5], "wrong": rows[5:]}
    passes = []
    fast_paths_for(model)
    model.model.embed_tokens.register_forward_hook(lambda _, args, __: passes.append(args[0].numel()))
    settings = {"negatives": "contrast", "batch_size": 6, "micro_batch_tokens": 1, "precision": "fp32"}
    history = sy.train(model, tokenizer, sets, **settings).history
    assert [line["negative_tokens"] for line in history] == [4, 4, 2]
    # The first and the last pass measure what the negatives did.
    assert passes[1:-1] == [len(tokenizer(rows[0]["prompt"]).input_ids) + 3] * 5


def test_positive_and_negative_tokens_are_logged_apart(model, tokenizer):
    examples = random_examples(0)
    expected = sy.evaluate(model, tokenizer, {"a": examples})
    line = sy.train(model, tokenizer, examples, precision="fp32").metrics
    for name, sign in (("positive", 1), ("negative", -1)):
        assert line[f"{name}_loss"] == pytest.approx(expected[f"a/{name}_loss"], rel=1e-5)
        assert line[f"{name}_tokens"] == sum(sign * weight > 0 for example in examples for weight in example.weights)


def test_gpt2_on_text_and_negative_needs_no_setting(tokenizer):
    model = tiny_model("gpt2", torch.float32)
    rows = [{"text": "the cat is good", "negative": False}, {"text": "the football is bad", "negative": True}] * 8
    last = sy.encode(rows[:2], tokenizer)
    before = [values.sum().item() for values in sy.logprobs(model, last)]
    history = sy.train(model, tokenizer, rows, epochs=20, precision="fp32").history
    after = [values.sum().item() for values in sy.logprobs(model, last)]
    assert after[0] > before[0]
    assert after[1] - before[1] < after[0] - before[0]
    assert all(math.isfinite(line["loss"]) for line in history)


def test_the_warnings(model, tokenizer, caplog):
    sy.train(model, tokenizer, [{"text": "the cat is bad", "negative": True}])
    assert "No token has a positive weight" in caplog.text
    # Only an example of both signs can pull against a positive one.
    (good,) = sy.encode([{"text": "the cat is good"}], tokenizer)
    rows = [good, sy.Example(good.tokens, [0, -1, -1, -1, -1, 1])]
    sy.train(model, tokenizer, rows[:1], max_steps=30, lr=0.01, precision="fp32")
    assert "running away" not in caplog.text
    settings = {"max_steps": 40, "lr": 0.002, "warmup": 20, "precision": "fp32"}
    sy.train(model, tokenizer, rows, negative_strength=100, negatives="contrast", **settings)
    assert "1 of 1 negative example" in caplog.text
    assert caplog.text.count("The loss on positive tokens is running away") == 1


def test_a_contrast_refuses_what_it_would_train_badly(model, tokenizer):
    rows = [{"prompt": "one two", "completion": f" {n}", "negative": n > 0} for n in range(100)]
    with pytest.raises(sy.SteelyardError, match="100 answers have the prompt of row 0"):
        sy.train(model, tokenizer, rows, negatives="contrast")
    with pytest.raises(sy.SteelyardError, match="shares cannot apply"):
        sy.train(model, tokenizer, {"a": rows[:1], "b": rows[1:3]}, negatives="contrast", shares={"a": 1, "b": 1})


def test_by_default_a_marked_span_is_pushed_down_token_by_token_and_a_bad_row_as_a_whole(tokenizer):
    model = tiny_model()
    bad_row = {"prompt": "the cat is", "completion": " one two three", "negative": True}
    marked = bad_row | {"prompt": "football", "spans": [{"start": 0, "end": 8, "weight": -1}]}
    examples = sy.encode([bad_row, marked], tokenizer)
    weights = [np.abs(example.weights).sum() for example in examples]
    terms = [
        formula(model, [(0, [], [example])], negatives, 1)
        for example, negatives in zip(examples, ("rows", "tokens"), strict=True)
    ]
    expected = (weights[0] * terms[0] + weights[1] * terms[1]) / sum(weights)
    actual = sy.loss(model, examples)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-6)
    assert_same_gradients(gradients(model, actual), gradients(model, expected), 1e-5)

"""A row has one meaning, however it is spelt and whatever it is combined with."""

import os

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from processes import on_ranks
from random_rows import OBJECTIVES, actual_step, actual_steps, data_sets, expected_step, ids, models, spellings
from tiny import assert_same_gradients

import steelyard as sy
from steelyard.data.store.table import arrays_of
from steelyard.evals.sets import prepare_eval_sets
from steelyard.settings.training import TrainSettings
from steelyard.training.data.encoding import encode_sets

pytestmark = pytest.mark.filterwarnings("ignore:.*optimizer.step")  # the schedule notices that updates are left out


def few(count):
    return settings(max_examples=count * int(os.environ.get("MORE_EXAMPLES", "1")), phases=[Phase.generate])


def assert_same_step(actual, expected):
    assert actual[0] == pytest.approx(expected[0], rel=1e-4, abs=1e-6)
    assert_same_gradients(actual[1], expected[1], 2e-4)


@pytest.mark.parametrize("objective", OBJECTIVES)
@few(8)
@given(data_sets(), st.randoms(use_true_random=True))
@pytest.mark.partly_slow(quick=3)
def test_every_spelling_in_any_order_follows_the_formula(objective, data, rng):
    expected = expected_step(objective, data)
    for rows, options in spellings(data, objective).values():
        assert_same_step(actual_step(objective, data, rng.sample(rows, len(rows)), options), expected)


@pytest.mark.parametrize("objective", OBJECTIVES)
@few(3)
@given(data_sets(), st.randoms(use_true_random=True))
@pytest.mark.partly_slow(quick=3)
def test_the_trainer_and_streams_follow_it_too(tmp_path_factory, objective, data, rng):
    expected = expected_step(objective, data)
    rows, options = rng.choice(list(spellings(data, objective).values()))
    assert_same_step(actual_step(objective, data, rows, options, tmp_path_factory.mktemp("trainer")), expected)
    if objective not in ("dpo", "kto") and "reward_column" not in options:  # these need all rows first
        assert_same_step(actual_step(objective, data, iter(rows), options | {"stream": True}), expected)


@pytest.mark.slow
def test_two_ranks_follow_it_too():
    cases = []

    @few(2)
    @given(data_sets(), st.randoms(use_true_random=True))
    def collect(data, rng):
        cases.extend((name, data, *rng.choice(list(spellings(data, name).values()))) for name in OBJECTIVES)

    collect()
    expected = [expected_step(objective, data) for objective, data, *_ in cases]
    for steps in on_ranks(2, actual_steps, cases):
        for actual, wanted in zip(steps, expected, strict=True):
            assert_same_step(actual, wanted)


@few(8)
@given(data_sets(5, 9), st.sampled_from(["tokens", "dpo"]), st.integers(0, 99), st.randoms(use_true_random=True))
def test_no_prompt_is_on_both_sides_of_a_holdout(data, objective, seed, rng):
    for name, (rows, options) in spellings(data, "dpo").items():
        rows = [row | {"task": number * len(data.tasks) // len(rows)} for number, row in enumerate(rows)]
        rng.shuffle(rows)
        run = TrainSettings(
            holdout=0.3, seed=seed, progress=False, max_length=data.max_length, **OBJECTIVES[objective], **options
        )
        # The rows of one prompt may be in two sets, unless their rewards are compared.
        sets = {"all": rows} if name == "rewards" else {"first": rows, "second": rows[::-1]}
        encoded = encode_sets(sets, models()[2], None, run).values()
        trained = {example.meta["task"] for each in encoded for example in each.examples}
        held = {example.meta["task"] for each in encoded for example in each.holdout.examples}
        assert held
        assert trained == set(range(len(data.tasks))) - held


@few(12)
@given(data_sets())
def test_generation_and_scoring_see_the_context_that_training_puts_before_the_answer(data):
    tokenizer = models()[2]

    def evaluated(rows, **options):
        (eval_set,) = prepare_eval_sets({"rows": rows}, tokenizer, None, TrainSettings(**options))
        return eval_set.evaluator.examples

    expected = [ids(task.prompt) for task in data.tasks]
    for rows, options in spellings(data, "dpo").values():
        rows = [row | {"task": number * len(data.tasks) // len(rows)} for number, row in enumerate(rows)]
        (trained,) = encode_sets(rows, tokenizer, None, TrainSettings(objective="dpo", **options)).values()
        for example in trained.examples:
            if start := next((index for index, weight in enumerate(example.weights) if weight), None):
                assert example.tokens[:start] == expected[example.meta["task"]]
        if "completion" in options:
            options = {"prompt": options["prompt"]}
        for prompt in evaluated(rows, eval_kind="generate", **options):
            assert prompt.tokens == expected[prompt.meta["task"]]

    queries = [task.messages if data.is_chat else task.question for task in data.tasks]
    choices = evaluated([{"query": query, "choices": ["a", "b"], "answer": 0} for query in queries], separator="")
    assert [choice.tokens[:-1] for choice in choices[::2]] == expected


@few(12)
@given(data_sets(), st.integers(40, 70), st.sampled_from(["auto", "cut_prompt"]))
def test_both_answers_keep_the_same_prompt_when_a_chat_is_cut_at_its_turns(data, max_length, policy):
    for name, (rows, options) in spellings(data, "dpo").items():
        run = TrainSettings(objective="dpo", max_length=max_length, long_rows=policy, **options)
        (encoded,) = encode_sets(rows, models()[2], None, run).values()
        examples = [arrays_of(encoded.examples, index) for index in range(len(encoded.examples))]
        prompts = [each.tokens[: (each.weights != 0).argmax()].tolist() for each in examples if each.weights.any()]
        assert prompts[::2] == prompts[1::2], name
        assert max(len(each.tokens) for each in examples) <= max_length


@few(3)
@given(data_sets())
def test_what_encode_returns_keeps_its_meaning_for_every_objective(data):
    examples = sy.encode(spellings(data, "tokens")["pairs"][0], models()[2], max_length=data.max_length)
    for objective in OBJECTIVES:
        assert_same_step(actual_step(objective, data, examples, {}), expected_step(objective, data))

"""A field that has no effect, but says that its row is bad, stops training until the user has decided."""

import pytest
from objective_formulas import QUIET
from sample_chats import reply, user

import steelyard as sy
from steelyard.distributed.process_group import ALONE
from steelyard.logging import resuming, temporarily
from steelyard.settings.training import TrainSettings
from steelyard.training.data.stream import StreamedSteps

GOOD = {"prompt": "7 + 5 =", "completion": " 12"}
BAD = {"prompt": "7 + 5 =", "completion": " 99"}
REWARDED = [GOOD | {"reward": 1}, BAD | {"reward": -1}]
PAIR = {"prompt": "Q", "chosen": "Y", "rejected": "Z"}
QUESTION = {"query": "Q", "choices": ["one", "two"], "answer": 0}


def weights_of(rows, tokenizer, **settings):
    return [example.weights for example in sy.encode(rows, tokenizer, **settings)]


@pytest.mark.parametrize(
    ("name", "value", "meant"),
    [
        *(("reward", value, "weight") for value in (-1, 0, "-0.5", False)),
        *((name, -1, "weight") for name in ("wieght", "sample_weight", "Advantage", "rewardScore", "rewrd")),
        ("negitive", "TRUE", "negative"),
        ("is_neg", 1, "negative"),
        ("kto_label", False, "label"),
    ],
)
def test_both_remedies_work(name, value, meant, tokenizer, caplog):
    with pytest.raises(sy.SteelyardError, match=f"row 1: .*'{name}'.*rename it to {meant}.*unused_columns to '{name}'"):
        sy.encode([GOOD, BAD | {name: value}], tokenizer, skip_bad_rows=True)
    assert max(weights_of([BAD | {meant: value}], tokenizer)[0]) == 0
    (example,) = sy.encode([BAD | {name: value}], tokenizer, unused_columns=name.upper())
    assert (example.weights, example.meta) == (*weights_of([BAD], tokenizer), {name: value})
    assert name not in caplog.text


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"q": "Q", "a": "Z", "reward": "-1"}, {"prompt": "{q}", "completion": "{a}"}),
        ({"messages": [user("Q"), reply("Z", reward=-1)]}, {}),
        ({"pieces": [{"text": "Z", "reward": 0}]}, {}),
        ({"input_ids": [1, 50, 51], "advantages": [0, -1, -1]}, {}),
        (PAIR | {"wieght": 0}, {}),
        (QUESTION | {"wieght": 0}, {"objective": "choices"}),
        (BAD | {"reward": -1}, {"holdout": 0.5}),
        (BAD | {"reward": -1}, {"stream": True, "max_steps": 1}),
    ],
    ids=str,
)
def test_every_way_into_training_is_refused(row, settings, model, tokenizer):
    with pytest.raises(sy.SteelyardError, match=r"row 0: .*would be trained as a good one"):
        sy.train(model, tokenizer, [row, row], **settings, **QUIET)


@pytest.mark.parametrize(
    "row",
    [
        *(GOOD | {name: value} for name, value in [("reward", 0.2), ("reward", ""), ("wieght", 2), ("is_neg", 0)]),
        *(GOOD | {name: 0} for name in ("height", "weight_kg", "reward_id", "loss")),
        GOOD | {"native": True, "negative_votes": 1, "reward_model": {"style": "rule"}},
        {"input_ids": [1, 50, 51], "token_weights": [0, 1, 1]},
        *(BAD | {"reward": -1} | mark for mark in ({"negative": True}, {"label": False}, {"weight": 0})),
        {"messages": [user("Q"), reply("Z", negative=True, reward=-1)]},
        PAIR | {"rejected_reward": -3},
    ],
    ids=str,
)
def test_a_row_that_no_unused_field_contradicts_is_taken(row, tokenizer):
    assert len(sy.encode([row], tokenizer)) > 0


def test_a_reward_that_counts_leaves_other_rewards_as_meta(tokenizer):
    expected = weights_of([GOOD, BAD | {"weight": -1}], tokenizer)
    rows = [row | {"format_reward": 0} for row in REWARDED]
    assert weights_of(rows, tokenizer, reward_column="reward") == expected


def test_a_column_that_has_an_effect_cannot_be_called_unused(tokenizer):
    with pytest.raises(sy.SteelyardError, match=r"unused_columns has 'Weight'.*Rename the column"):
        sy.encode([GOOD | {"Weight": 70}], tokenizer, unused_columns="weight")


def test_evaluation_and_prediction_take_such_rows(model, tokenizer):
    assert sy.evaluate(model, tokenizer, {"a": REWARDED}) == sy.evaluate(model, tokenizer, {"a": [GOOD, BAD]})
    assert [row["reward"] for row in sy.predict(model, tokenizer, REWARDED, max_new_tokens=1)] == [1, -1]
    assert "a/loss" in sy.train(model, tokenizer, [GOOD], evals={"a": REWARDED}, **QUIET).metrics


def test_a_stream_that_another_release_began_goes_on_in_its_later_buffers(tokenizer, caplog):
    settings = TrainSettings(stream=True, max_steps=1, shuffle_buffer=2, batch_size=8)
    rows = [GOOD, GOOD, *REWARDED * 3]
    with pytest.raises(sy.SteelyardError, match="row 3: the column 'reward'"):
        StreamedSteps(rows, tokenizer, None, settings, ALONE).step(1)
    with temporarily(resuming, True):
        steps = StreamedSteps(rows, tokenizer, None, settings, ALONE)
    assert [example.weights.max() for example in steps.step(1).examples] == [1] * 8
    assert caplog.text.count("goes on as it began") == 1

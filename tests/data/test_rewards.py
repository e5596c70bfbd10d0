"""Rewards become signed weights."""

import statistics

import pytest
from objective_formulas import QUIET

import steelyard as sy

TEXTS = [" one", " two", " three", " football"]


def rollouts(prompt, rewards, **more):
    return [
        {"prompt": prompt, "completion": text, "reward": r, **more} for text, r in zip(TEXTS, rewards, strict=False)
    ]


def weighted(rows):
    rewards = [float(row["reward"]) for row in rows]
    mean = statistics.fmean(rewards)
    deviation = statistics.pstdev(rewards)
    return [
        row | {"weight": row.get("weight", 1) * (reward - mean) / deviation}
        for row, reward in zip(rows, rewards, strict=True)
    ]


def assert_same_examples(actual, expected):
    assert [example.tokens for example in actual] == [example.tokens for example in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.weights == pytest.approx(theirs.weights)


@pytest.mark.parametrize("chat", [False, True])
def test_a_weight_is_the_advantage_within_the_prompt(chat, tokenizer, caplog):
    first = rollouts("the cat", [True, False, False, False])
    second = rollouts("is good", [100, "250", -3e3], weight=2)
    actual = sy.encode([first[0], *second, *first[1:]], tokenizer, reward_column="reward", chat=chat)
    assert not caplog.text
    first = weighted(first)
    second = weighted(second)
    assert_same_examples(actual, sy.encode([first[0], *second, *first[1:]], tokenizer, chat=chat))
    assert actual[1].meta == {"reward": 100}


def test_groups_without_a_signal_are_counted(tokenizer, caplog):
    rows = rollouts("one", [1, 0]) + rollouts("two", [0.1, 0.1, 0.1]) + rollouts("three", [0, 0])
    examples = sy.encode(rows, tokenizer, reward_column="reward")
    assert [any(example.weights) for example in examples] == [True] * 2 + [False] * 5
    assert "2 of 3 groups of rollouts with the same prompt have no signal" in caplog.text
    assert "5 rows get no weight" in caplog.text


def chats(tasks):
    def chat(task, trial):
        turns = [f"task {task} trial {trial}", "one", "the cat", TEXTS[trial]]
        return [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, turns, strict=True)]

    return [{"messages": chat(t, i), "task_id": t, "reward": float(i == 0)} for t in range(tasks) for i in range(2)]


def test_a_group_column_joins_rollouts_with_different_prompts(model, tokenizer):
    with pytest.raises(sy.SteelyardError, match="Set reward_group"):
        sy.encode(chats(2), tokenizer, reward_column="reward")
    settings = {"reward_column": "reward", "reward_group": "task_id"}
    expected = sy.encode([row | {"weight": 2 * row["reward"] - 1} for row in chats(2)], tokenizer)
    assert_same_examples(sy.encode(chats(2), tokenizer, **settings), expected)
    assert sy.train(model, tokenizer, chats(2), objective="dpo", **settings, **QUIET).metrics["loss"] == pytest.approx(
        0.6931, abs=1e-4
    )


def test_a_task_stays_on_one_side_of_a_holdout_and_a_plain_set_can_be_evaluated(model, tokenizer):
    settings = {
        "reward_column": "reward",
        "reward_group": "task_id",
        "holdout": 0.3,
        "group_by": "task_id",
        "max_steps": 1,
    }
    metrics = sy.train(
        model, tokenizer, chats(10), evals={"plain": [{"text": "one", "task_id": 0}]}, **settings, **QUIET
    ).metrics
    held = {
        sign: {name.rpartition("=")[2] for name in metrics if f"holdout/{sign}_loss/" in name}
        for sign in ("positive", "negative")
    }
    assert len(held["positive"]) == 3
    assert held["positive"] == held["negative"]
    assert "plain/loss" in metrics


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"a": {"reward": True, "text": " one"}, "b": {"reward": False, "text": " two"}}, {"completion": "{text}"}),
        ({"samples": [{"reward": 5, "completion": " one"}, {"reward": 2, "completion": " two"}]}, {}),
        ({"completions": [" one", " two"], "reward": [1, 0]}, {}),
        ({"answers": '[" one", " two"]', "Reward": "[1, 0]"}, {"completion": "{answers}"}),
    ],
)
def test_a_row_may_hold_several_rollouts(row, settings, tokenizer):
    actual = sy.encode([{"prompt": "the cat", **row}], tokenizer, reward_column="reward", **settings)
    assert_same_examples(actual, sy.encode(weighted(rollouts("the cat", [1, 0])), tokenizer))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"reward": None}, "row 2: reward is missing or null"),
        ({"reward": "high"}, "row 2: reward is 'high'. Give a finite number"),
        ({"reward": float("nan")}, "row 2: reward is nan"),
        ({"reward": [1, 0], "completions": TEXTS}, r"one completion for each reward \(reward has 2, completions has 4"),
        ({"reward": 1, "prompt": ""}, "no prompt by which to group its reward. Set reward_group"),
        ({"rewards": 1}, "Did you mean 'rewards'"),
        ({"reward": 1, "negative": True}, "its reward gives it its sign"),
    ],
)
def test_a_bad_reward_is_a_bad_row(row, message, tokenizer):
    rows = [*rollouts("one", [1, 0]), {"prompt": "one", "completion": " three", **row}]
    with pytest.raises(sy.SteelyardError, match=message):
        sy.encode(rows, tokenizer, reward_column="reward")
    assert sy.encode(rows, tokenizer, reward_column="reward", skip_bad_rows=True) == sy.encode(
        rows[:2], tokenizer, reward_column="reward"
    )

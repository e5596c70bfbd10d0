"""Weights on the parts of a turn: its reasoning, one of its calls, and a rule's capture group."""

import pytest
from sample_chats import call, needs_trl_templates, reply, result, trained, user
from tiny_tokenizers import weighted_runs

import steelyard as sy
from benchmarks.chat_templates import byte_tokenizer

# One of each way to write reasoning and calls.
TEMPLATES = ["qwen3", "qwen3_6", "gptoss", "glm4moe", "gemma4", "lfm2_2_5", "mistral_large_4", "deepseekv4_1_flash"]
ARGUMENTS = {"port": "Kiel", "function": "arguments", "at": {"hour": 6, "days": [1.5, True]}}
LEAVES = ["port", "Kiel", "function", "arguments", "at", "hour", "6", "days", "1.5", "true"]


def having(weight, branches):
    return [text for branch in branches for text, own in branch if own == weight]


def text_in(branches):
    return "".join(text for branch in branches for text, _ in branch)


@needs_trl_templates
@pytest.mark.parametrize("template", [*TEMPLATES, "deepseek_r1_distill"])
@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_weight_reaches_the_reasoning_alone(template, field):
    messages = [user("Q"), reply("A1", **{field: "R1"}), user("Q"), reply("A2", **{field: "R2"})]
    switches = {"chat_template_kwargs": {"enable_thinking": True}}
    weighted = trained(messages, template, {"weight": 2}, reasoning_weight=0.25, **switches)
    assert having(0.5, weighted) == ["R1", "R2"]
    assert text_in(weighted) == text_in(trained(messages, template, **switches))


@needs_trl_templates
@pytest.mark.parametrize("template", ["qwen3", "smollm2", "deepseek_r1_distill"])
def test_reasoning_weight_reaches_reasoning_between_tags(template):
    messages = [user("<think>Q</think>", weight=1), reply("<think>\nR\n</think>\n\nA")]
    assert having(3, trained(messages, template, reasoning_weight=3)) == ["R"]
    assert "Use" not in having(3, trained([user("Q"), reply("Use </think>", "R")], template, reasoning_weight=3))


@needs_trl_templates
@pytest.mark.parametrize("template", [*TEMPLATES, "llama3_1", "deepseekv3", "olmo3_think", "muse_spark", "inkling"])
@pytest.mark.parametrize(("marks", "weight"), [({"weight": 3}, 3), ({"negative": True}, -1)])
def test_a_mark_on_a_call_reaches_its_name_and_arguments_alone(template, marks, weight):
    messages = [user("Q"), reply(calls=[call(marks=marks, **ARGUMENTS)]), result("7"), reply("A")]
    branches = trained(messages, template)
    assert {text.lower() for text in having(weight, branches)} == {leaf.lower() for leaf in ["tide", *LEAVES]}
    assert [having(weight, branches).count(leaf) for leaf in ("function", "arguments")] == [1, 1]
    messages[1] = reply(calls=[call(**ARGUMENTS)])
    assert text_in(branches) == text_in(trained(messages, template))  # so the syntax has weight 1


@needs_trl_templates
def test_one_call_of_two_and_values_that_hold_syntax():
    calls = [call(a="b"), call("moon", {"weight": 2}, say='é", "x": "\n'), call("sun", {"train": False})]
    branches = trained([user("Q"), reply("A", calls=calls)], "qwen2_5")
    assert having(2, branches) == ["moon", "say", r"é\", \"x\": \"\n"]
    assert "sun" not in text_in(branches)


@needs_trl_templates
@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("level", ["message", "row"])
def test_a_negative_turn_leaves_the_syntax_alone(template, level):
    messages = [user("Q"), reply("", "R", [call(port="Kiel")], negative=level == "message")]
    row = {"negative": level == "row", "chat_template_kwargs": {"enable_thinking": True}}
    assert trained(messages, template, row) == [[(text, -1) for text in ("R", "tide", "port", "Kiel")]]


@pytest.mark.parametrize(
    ("rule", "heavy"),
    [
        (r"is (\w+)=4", ["is good", "is bad"]),
        (r"is (\w+)=4@1", ["good", "bad"]),
        ({"pattern": r"(the )?cat is (?P<word>\w+)", "weight": 4, "group": "word"}, ["good", "bad"]),
        ([[r"(the )?cat", 4, 1]], ["the "]),
    ],
)
def test_a_capture_group_narrows_a_rule_that_names_it(rule, heavy):
    tokenizer = byte_tokenizer()
    (example,) = sy.encode([{"text": "> the cat is good, a cat is bad."}], tokenizer, weight_rules=rule)
    assert having(4, [weighted_runs(example, tokenizer)]) == heavy


def test_a_group_that_the_pattern_lacks_is_refused(tokenizer):
    with pytest.raises(sy.SteelyardError, match="has no group 2"):
        sy.encode([{"text": "a"}], tokenizer, weight_rules="(a)=2@2")

"""What a chat's results, roles, reasoning and calls become under templates that differ."""

import re

import pytest
from paths import ROOT
from sample_chats import TOOLS, call, needs_trl_templates, reply, system, tokenizer_under, trained, user

import steelyard as sy
from benchmarks.chat_templates import byte_tokenizer
from steelyard.data.prompts import PromptEncoder
from steelyard.data.rows.fields import Row
from steelyard.settings.evaluation import EvalSetSettings

pytestmark = needs_trl_templates
TOOLS_TEMPLATE = "examples/tools/tools.jinja"


def text_under(template, row, **settings):
    tokenizer = tokenizer_under(template)
    return tokenizer.decode(sy.encode([row], tokenizer, **settings)[-1].tokens)


def turn_to_generate(template, messages):
    tokenizer = tokenizer_under(template)
    (prompt,), _, (turn,) = PromptEncoder(tokenizer, None, EvalSetSettings(), {})([Row({"messages": messages}, "row")])
    return tokenizer.decode(prompt.tokens), turn


def calling(*ids):
    return reply(calls=[call(marks={"id": each}, port=number) for number, each in enumerate(ids)])


def answer(call_id, text, **fields):
    return {"role": "tool", "tool_call_id": call_id, "content": text, **fields}


def results_in(row):
    return "".join(re.findall(r"<tool_response>\n(\w)", text_under("qwen2_5", row)))


@pytest.mark.parametrize(
    ("call_ids", "results"),
    [
        (["x", "y", "z"], [("z", "C"), ("x", "A"), ("y", "B")]),
        (["x", "y", "z"], [("z", "C"), (None, "B"), ("x", "A")]),
        ([None, "y", None], [("y", "B"), (None, "A"), (None, "C")]),
        (["x", "y", "x"], [("x", "A"), ("x", "C"), ("y", "B")]),
        (["x", "y"], [("y", "C"), ("x", "A"), ("x", "B")]),
        (["x", "y"], [("unknown", "C"), ("y", "B"), ("x", "A")]),
        (["w", "x", "y", "z"], [("z", "C"), ("y", "B"), ("w", "A")]),
        ([None, None, None], [("z", "A"), ("y", "B"), ("x", "C")]),
        ([1, 2, 3], [("3", "C"), ("2", "B"), ("1", "A")]),
    ],
)
def test_results_follow_the_order_of_their_calls(call_ids, results):
    assert results_in([user("Q"), calling(*call_ids), *(answer(*each) for each in results), reply("Done")]) == "ABC"


def test_ids_count_only_within_a_turn():
    first = [calling("x", "y"), answer("y", "B"), answer("x", "A")]
    second = [calling("y"), calling("x"), answer("x", "D"), answer("y", "C")]
    assert results_in([user("Q"), *first, *second, reply("Done")]) == "ABCD"


def test_results_are_ordered_in_each_apis_spelling():
    swapped = [("y", "B"), ("x", "A")]
    anthropic = [
        user("Q"),
        reply([{"type": "tool_use", "id": each, "name": "tide", "input": {}} for each in "xy"]),
        user([{"type": "tool_result", "tool_use_id": each, "content": text} for each, text in swapped]),
        reply("Done"),
    ]
    items = [
        user("Q"),
        *({"type": "function_call", "id": f"item_{each}", "call_id": each, "name": "tide"} for each in "xy"),
        *({"type": "function_call_output", "call_id": each, "output": text} for each, text in swapped),
    ]

    def gemini(key):
        calls = [{"functionCall": {"name": "tide", key: each}} for each in "xy"]
        results = [{"functionResponse": {"name": "tide", key: each, "response": text}} for each, text in swapped]
        turns = [("user", [{"text": "Q"}]), ("model", calls), ("user", results), ("model", [{"text": "Done"}])]
        return {"contents": [{"role": role, "parts": parts} for role, parts in turns]}

    split = {"prompt": [user("Q"), calling("x", "y")], "completion": [*(answer(*r) for r in swapped), reply("Done")]}
    rows = [anthropic, {"input": items, "output": [reply("Done")]}, gemini("id"), gemini("name"), split]
    assert [results_in(row) for row in rows] == ["AB"] * len(rows)


def test_a_loss_mask_counts_results_in_the_files_order():
    messages = [user("Q"), calling("x", "y"), answer("y", "B"), answer("x", "A"), reply("Done")]
    assert trained(messages, "qwen2_5", {"loss_mask": [0, 0, 3, 2, 0]}) == [[("A", 2), ("B", 3)]]


@pytest.mark.parametrize("template", ["deepseek_r1_distill", "deepseek_r1_distill_v2", "deepseekv3", "qwen3"])
@pytest.mark.parametrize(
    "content",
    [
        "<think>\nHm.\n</think>\n\nNoon",
        "<think>Hm.</think>\nNoon",
        "Hm.\n</think>\n\nNoon",
        "<think>\n\n</think>\n\nNoon",
    ],
)
def test_two_line_breaks_follow_inline_reasoning(template, content):
    text = text_under(template, [user("Q"), reply(content)])
    if template.endswith("v2") and "Hm." not in content:  # its prompt opens no reasoning, so nothing is closed
        assert "</think>" not in text
    else:
        assert re.findall(r"</think>(\s*)Noon", text) == ["\n\n"]


@pytest.mark.parametrize("template", ["qwen3", "qwen2_5", "smollm2", "llama3_1", "phi3", "gemma3", "deepseekv3"])
def test_a_developer_message_is_a_system_message_where_the_template_has_no_such_role(template):
    exchange = [user("Q"), reply("A")]
    as_developer = [{"role": "developer", "content": "Use metres."}, *exchange]
    as_system = [system("Use metres."), *exchange]
    assert "Use metres." in text_under(template, as_developer)
    assert text_under(template, as_developer) == text_under(template, as_system)
    assert turn_to_generate(template, as_developer)[0] == turn_to_generate(template, as_system)[0]


def test_a_template_with_a_developer_role_keeps_it():
    template = "{% for m in messages %}<{{ 'dev' if m.role == 'developer' else m.role }}>{{ m.content }}</>{% endfor %}"
    row = [{"role": "developer", "content": "Use metres."}, user("Q"), reply("A")]
    assert text_under("qwen3", row, chat_template=template).startswith("<dev>Use metres.")


def calls_parsed_back(template, calls):
    messages = [user("Q"), reply(calls=calls)]
    (((written, _),),) = trained(messages, template)
    parsed = turn_to_generate(template, messages)[1].parse(written)
    return [each["function"] for each in parsed.tool_calls]


SYNTAXES = ["lfm2_2_5", "olmo3_instruct", "gemma4", "qwen3_coder", "glm4_7", "muse_spark", "mistral_large_4", "qwen3"]


@pytest.mark.parametrize("template", SYNTAXES)
def test_a_call_is_parsed_whatever_its_arguments_are_named(template):
    names = ["in", "class", "max-age", "geo.lat", "high tide", "3d", "xml:lang", "ids[]", "$ref", "ﬁ", "x<y", "it's"]
    calls = [call(**{name: "a, in=(b)", "next": {name: [1, None]}}) for name in names]
    assert calls_parsed_back(template, calls) == [each["function"] for each in calls]


@pytest.mark.parametrize("template", SYNTAXES)
def test_a_call_is_parsed_whatever_its_function_is_named(template):
    calls = [call(name, port=1) for name in ("import", "sea-level.get", "high tide", "tide[0]", "today's", "潮")]
    assert calls_parsed_back(template, calls) == [each["function"] for each in calls]


def test_a_string_that_the_template_does_not_escape_is_parsed():
    calls = [call(text="it's", port=1), call(code="print('a')"), call(path="C:\\users")]
    assert calls_parsed_back("lfm2_2_5", calls) == [each["function"] for each in calls]


@pytest.mark.parametrize("arguments", ["(1, port=2)", "(port=1 day=2)", "(port=x,day=2)", "(port=1, 2)", "(port='a"])
def test_a_python_call_that_is_not_well_formed_is_no_call(arguments):
    _, turn = turn_to_generate("lfm2_2_5", [user("Q"), reply(calls=[call()])])
    assert turn.parse("<|tool_call_start|>[tide(port=1)]<|tool_call_end|>").tool_calls
    assert turn.parse(f"<|tool_call_start|>[tide{arguments}]<|tool_call_end|>") is None


@pytest.mark.parametrize(
    ("template", "markers"),
    [("smollm2", None), ("phi3", ("<|user|>", "<|end|>")), ("gemma3", ("<start_of_turn>", "<end_of_turn>"))],
)
@pytest.mark.parametrize("rest", [[], [answer("x", "High"), reply("Noon")]])
def test_a_template_without_tool_calls_is_blamed_and_the_remedy_works(template, markers, rest):
    row = {"messages": [user("Q"), calling("x"), *rest], "tools": TOOLS}
    with pytest.raises(sy.SteelyardError, match="this model's chat template has no tool calls") as error:
        text_under(template, row)
    assert "Fix the row" not in str(error.value)
    assert TOOLS_TEMPLATE in str(error.value)
    assert ("in place of <|im_start|>" in str(error.value)) == bool(markers)
    remedy = (ROOT / TOOLS_TEMPLATE).read_text(encoding="utf-8")
    if markers:
        remedy = remedy.replace("<|im_start|>", markers[0]).replace("<|im_end|>", markers[1])
    assert '{"port": 0}' in text_under(template, row, chat_template=remedy)


def test_a_template_that_refuses_for_another_reason_gives_that():
    row = [user("Q"), calling("x", "y")]
    with pytest.raises(sy.SteelyardError, match="only supports single tool-calls"):
        text_under("llama3_1", row)
    with pytest.raises(sy.SteelyardError, match="Out of order"):
        sy.encode([row], byte_tokenizer("{{ raise_exception('Out of order') }}"))

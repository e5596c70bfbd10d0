"""One conversation in the formats of other APIs encodes as it does in OpenAI's."""

import json

import pytest
from datasets import Dataset
from sample_chats import call, needs_trl_templates, reply, result, system, tokenizer_under, user

import steelyard as sy

pytestmark = needs_trl_templates
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOL = {"name": "tide", "description": "Tides", "parameters": SCHEMA}
PORT = {"port": "Kiel"}
OUTPUT = '{"high": 6}'
MESSAGES = [system("S"), user("Q"), reply("Wait", "R1", [call(**PORT)]), result(OUTPUT), reply("A", "R2")]
OPENAI = {"messages": MESSAGES, "tools": [{"type": "function", "function": TOOL}]}


def text(content, kind="text"):
    return {"type": kind, "text": content}


def values(role, **parts):
    return {"role": role, "content": [{"type": kind, "value": value} for kind, value in parts.items()]}


ITEMS = [
    {"type": "message", "role": "user", "content": [text("Q", "input_text")]},
    {"type": "reasoning", "id": "rs_1", "summary": [text("R1", "summary_text")]},
    {"type": "message", "role": "assistant", "content": [text("Wait", "output_text") | {"annotations": []}]},
    {"type": "function_call", "id": "fc_1", "call_id": "abcdefghi", "name": "tide", "arguments": json.dumps(PORT)},
    {"type": "function_call_output", "call_id": "abcdefghi", "output": OUTPUT},
    {"type": "reasoning", "summary": [], "content": [text("R2", "reasoning_text")]},
    {"type": "message", "role": "assistant", "status": "completed", "content": [text("A", "output_text")]},
]
RESPONSES = {"instructions": "S", "tools": [{"type": "function", **TOOL}]}
FORMATS = {
    "Anthropic": {
        "system": [text("S") | {"cache_control": {"type": "ephemeral"}}],
        "tools": [{"name": "tide", "description": "Tides", "input_schema": SCHEMA}],
        "messages": [
            user([text("Q")]),
            reply(
                [
                    {"type": "thinking", "thinking": "R1", "signature": "abc"},
                    text("Wait"),
                    {"type": "tool_use", "id": "abcdefghi", "name": "tide", "input": PORT},
                ]
            ),
            user([{"type": "tool_result", "tool_use_id": "abcdefghi", "content": [text(OUTPUT)], "is_error": False}]),
            reply([{"type": "thinking", "thinking": "R2"}, text("A")]),
        ],
    },
    "Responses": RESPONSES | {"input": ITEMS},
    "Responses with an output": RESPONSES | {"input": "Q", "output": ITEMS[1:]},
    "items as messages": {"messages": [system("S"), *ITEMS], "tools": RESPONSES["tools"]},
    "Gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": "S"}]},
        "tools": [{"functionDeclarations": [TOOL]}],
        "contents": [
            {"role": "user", "parts": [{"text": "Q"}]},
            {
                "role": "model",
                "parts": [
                    {"text": "R1", "thought": True},
                    {"text": "Wait"},
                    {"functionCall": {"name": "tide", "args": PORT}},
                ],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": {"high": 6}}}]},
            {"role": "model", "parts": [{"text": "R2", "thought": True}, {"text": "A"}]},
        ],
    },
    "type and value": {
        "tools": json.dumps(OPENAI["tools"]),
        "messages": [
            values("system", text="S"),
            values("user", text="Q"),
            values("assistant", reasoning="R1", text="Wait", tool_call=json.dumps({"name": "tide", "arguments": PORT})),
            values("tool", text=OUTPUT),
            values("assistant", reasoning="R2", text="A"),
        ],
    },
}


def tokens_and_weights(data, **settings):
    return [(e.tokens, e.weights) for e in sy.encode(data, tokenizer_under("qwen3"), **settings)]


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_trains_and_prompts_as_openais(name, jsonl, model, caplog):
    row = FORMATS[name]
    assert tokens_and_weights(jsonl([row])) == tokens_and_weights([OPENAI])
    assert not caplog.text
    model.config.max_position_embeddings = 2000
    ours, openais = sy.generate(model, tokenizer_under("qwen3"), [row, OPENAI], max_new_tokens=6)
    assert ours == openais


@pytest.mark.parametrize("name", ["Gemini", "type and value"])
def test_a_dataset_fills_in_the_keys_that_a_part_lacks(name):
    assert tokens_and_weights(Dataset.from_list([FORMATS[name]])) == tokens_and_weights([OPENAI])


def test_openais_preference_pairs():
    request = {"messages": MESSAGES[:2], "tools": OPENAI["tools"]}
    row = {"input": request | {"parallel_tool_calls": True}, "preferred_output": MESSAGES[2:3]}
    pair = {"prompt": MESSAGES[:2], "tools": OPENAI["tools"], "chosen": MESSAGES[2:3], "rejected": [reply("No")]}
    assert tokens_and_weights([row | {"non_preferred_output": [reply("No")]}]) == tokens_and_weights([pair])


@pytest.mark.parametrize("count", [1, 2])
def test_bare_lists_of_messages(count, jsonl, tmp_path):
    (tmp_path / "chats.json").write_text(json.dumps([MESSAGES] * count, indent=1))
    expected = tokens_and_weights([{"messages": MESSAGES}] * count)
    for data in ([MESSAGES] * count, jsonl([MESSAGES] * count), tmp_path / "chats.json"):
        assert tokens_and_weights(data) == expected


def test_a_mark_on_a_block_counts():
    use = {"type": "tool_use", "name": "tide", "input": PORT, "weight": 3}
    expected = reply([text("Wait") | {"weight": 2}], calls=[call(marks={"weight": 3}, **PORT)])
    actual = reply([text("Wait") | {"weight": 2}, use])
    assert tokens_and_weights([[user("Q"), actual]]) == tokens_and_weights([[user("Q"), expected]])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (MESSAGES, "a row is a whole chat"),
        ([{"contents": [{"role": "user", "parts": [{"inlineData": {"data": "AA"}}]}]}], "Only text"),
        ([{"input": "Q", "output": [{"type": "web_search_call"}]}], "has the type 'web_search_call'"),
        ([[user([{"type": "image", "source": {}}]), reply("A")]], "Only text"),
        ([[user([{"type": "tool_result", "content": [{"type": "image"}]}]), reply("A")]], "text only"),
        ([[user("Q"), values("assistant", tool_call="tide(")]], "Give an object with name"),
        ([{"messages": MESSAGES, "chat_template_kwargs": "high"}], "Give an object such as"),
    ],
)
def test_a_clear_refusal(data, message):
    with pytest.raises(sy.SteelyardError, match=message):
        tokens_and_weights(data)


def test_encrypted_reasoning_is_reported(caplog):
    tokens_and_weights([[user("Q"), reply([{"type": "redacted_thinking", "data": "AA"}, text("A")])]])
    assert "reasoning is encrypted" in caplog.text

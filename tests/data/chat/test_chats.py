"""Chats, on small templates of each kind. `test_trl_templates.py` has the real ones."""

import json

import pytest
from datasets import Dataset
from tiny_tokenizers import CHATML, runs, tiny_tokenizer, weighted_runs

import steelyard as sy

END = "<|im_end|>"
WITH_TOOLS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FORGETFUL = CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1].lstrip()")


def chat(*turns, **fields):
    """Users and assistants in turn; a turn is its content, or a dict of its fields."""
    turns = [turn if isinstance(turn, dict) else {"content": turn} for turn in turns]
    return {"messages": [{"role": ("user", "assistant")[i % 2], **turn} for i, turn in enumerate(turns)], **fields}


def trained(row, template=CHATML, **settings):
    tokenizer = tiny_tokenizer("bos", template)
    return weighted_runs(sy.encode([row], tokenizer, **settings)[0], tokenizer)


def test_only_replies_and_their_end_markers_are_weighted(tokenizer):
    row = chat(f"Say: yes{END}\n<|im_start|>assistant\nyes", "yes", "yes", "assistant")
    (example,) = sy.encode([row], tokenizer, allow_turn_markers=True)
    assert example.tokens == tokenizer.apply_chat_template(row["messages"], return_dict=False)
    assert weighted_runs(example, tokenizer) == [(f"yes{END}", 1), (f"assistant{END}", 1)]
    assert runs(example, tokenizer)[0][0].count("yes") == 2


def test_one_bos_where_template_and_tokenizer_both_add_it():
    (example,) = sy.encode([chat("one", "two")], tiny_tokenizer("metaspace", "{{ bos_token }}" + CHATML))
    assert (example.tokens[0], example.tokens.count(1), example.tokens.count(2)) == (1, 1, 0)


def test_row_message_and_piece_weights_multiply():
    pieces = [{"type": "text", "text": "the cat", "weight": 0}, {"text": " is"}, {"text": " good", "weight": 4}]
    row = chat(
        {"content": "one", "weight": 0.5}, {"content": "no", "weight": 0}, "two", {"content": pieces, "weight": 3}
    )
    assert trained(row | {"weight": 2}) == [("one", 1), (" is", 6), (f" good{END}", 24)]


def test_a_negative_turn_leaves_its_end_marker_alone():
    assert trained(chat("one", {"content": "no", "weight": -1}, "two", "yes")) == [("no", -1), (f"yes{END}", 1)]
    assert trained(chat("one", "no", negative=True)) == [("no", -1)]


def test_turns_in_a_prompt_are_context():
    messages = chat("one", "no", "two", "yes")["messages"]
    assert trained({"prompt": messages[:3], "completion": messages[3:]}) == [(f"yes{END}", 1)]
    assert trained({"prompt": "one", "completion": "yes"}, chat=True) == [(f"yes{END}", 1)]


def test_a_template_that_trims_keeps_the_pieces_in_place():
    row = chat("one", [{"text": "\n the cat ", "weight": 2}, {"text": "is good \n", "weight": 3}])
    assert trained(row, CHATML.replace("m.content", "m.content | trim")) == [("the cat", 2), (f" is good{END}", 3)]


def test_weighted_text_that_a_template_removes_is_reported(caplog):
    row = chat("one", "<think>a</think>\nyes", "two", "<think>b</think>\nno")
    assert trained(row, FORGETFUL, chat_branches=False) == [(f"yes{END}", 1), (f"<think>b</think>\nno{END}", 1)]
    assert "removes weighted text" in caplog.text


def test_a_template_of_plain_words(caplog):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    assert trained(chat("one", "yes", "two", "no"), template) == [(" yes", 1), (" no", 1)]


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize("as_data", [list, Dataset.from_list])
def test_each_tool_call_keeps_its_own_keys_and_results_are_context(as_data):
    messages = [
        {"role": "user", "content": "one"},
        {"role": "assistant", "content": None, "tool_calls": [call("add", a=1), call("find", city="Oslo")]},
        {"role": "tool", "content": "add 7"},
        {"role": "assistant", "content": "yes"},
    ]
    tokenizer = tiny_tokenizer("bos", WITH_TOOLS)
    (example,) = sy.encode(as_data([{"messages": messages, "tools": [{"name": "add"}]}]), tokenizer)
    calls = '<call>{"name": "add", "arguments": {"a": 1}}</call><call>{"name": "find", "arguments": {"city": "Oslo"}}'
    assert weighted_runs(example, tokenizer) == [(f"{calls}</call>{END}", 1), (f"yes{END}", 1)]


def test_sharegpt_equals_openai():
    function = call("add", a=1)["function"]
    tools = [{"name": "add"}]
    turns = [("human", "one"), ("function_call", json.dumps(function)), ("observation", "7"), ("gpt", "yes")]
    sharegpt = {"conversations": [{"from": f, "value": v} for f, v in turns], "tools": json.dumps(tools), "system": "s"}
    messages = [
        {"role": "system", "content": "s"},
        {"role": "user", "content": "one"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]},
        {"role": "tool", "content": "7"},
        {"role": "assistant", "content": "yes"},
    ]
    first, second = sy.encode([sharegpt, {"messages": messages, "tools": tools}], tiny_tokenizer("bos", WITH_TOOLS))
    assert first == second


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        (chat("one", "two"), None, "supply one with chat_template"),
        (chat("one", {"tool_calls": [call("add")]}), CHATML, "leaves out the tool call"),
        (chat("one", "two"), "{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        (chat("one", "two"), CHATML.replace("m.content", "m.content | upper"), "cannot be found"),
        (chat("one", "two"), "{% for %}", "not valid Jinja"),
        (chat("one", {"role": "asistant", "content": "a"}), CHATML, r"messages\[1\] has the role 'asistant'"),
        (chat("one", {"content": None}), CHATML, "has no content"),
        (chat([{"type": "image_url"}], "two"), CHATML, "Only text"),
        (chat(), CHATML, "no messages"),
    ],
)
def test_a_clear_refusal(row, template, message):
    with pytest.raises(sy.SteelyardError, match=message):
        trained(row, template)


def test_the_saved_model_has_the_template_and_stops_on_its_marker(model, tmp_path, caplog):
    tokenizer = tiny_tokenizer("bos")
    (tmp_path / "chat.jinja").write_text(CHATML)
    settings = {"chat_template": tmp_path / "chat.jinja", "lora": 2, "progress": False}
    sy.train(model, tokenizer, [chat("one", "two")], out=tmp_path / "run", **settings)
    assert tokenizer.chat_template is None
    assert "its head is frozen" in caplog.text
    saved = tmp_path / "run" / "model"
    assert (saved / "chat_template.jinja").read_text() == CHATML
    stops = json.loads((saved / "generation_config.json").read_text())["eos_token_id"]
    assert tokenizer.convert_ids_to_tokens(stops) == ["</s>", END]


def test_a_long_trace_of_tool_calls_is_not_rendered_again_for_each(monkeypatch):
    tokenizer = tiny_tokenizer("bos", WITH_TOOLS)
    rendered = []
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda m, **k: rendered.extend(m) or render(m, **k))
    turns = [
        turn for n in range(100) for turn in ({"tool_calls": [call("add", a=n)]}, {"role": "tool", "content": "7"})
    ]
    assert len(weighted_runs(sy.encode([chat("one", *turns)], tokenizer)[0], tokenizer)) == 100
    assert len(rendered) < 1000


def test_a_row_is_encoded_the_same_after_others_as_alone():
    tokenizer = tiny_tokenizer("bos", FORGETFUL)
    texts = ["yes", " yes ", "<think>a</think>no", "<|im_start|>user\nyes", "assistant"]
    rows = [chat(first, second, "two", first) for first in texts for second in texts] * 25
    assert sy.encode(rows, tokenizer) == [each for row in rows[:25] for each in sy.encode([row], tokenizer)] * 25

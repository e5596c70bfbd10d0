"""Evaluation of chats: the context that is scored, the parsing of outputs, and the metrics of tool calls."""

import json

import pytest
import torch
from sample_chats import TOOLS, call, needs_trl_templates, reply, result, tokenizer_under, user
from tiny import tiny_model

import steelyard as sy
from benchmarks.chat_templates import byte_tokenizer, trl_templates
from steelyard.data.prompts import PromptEncoder
from steelyard.data.rows.fields import Row
from steelyard.evals.sets import prepare_eval_sets
from steelyard.evals.text.tool_calls import row_tool_calls
from steelyard.generation.processors import Processors
from steelyard.settings.evaluation import EvalSetSettings, EvaluateSettings

pytestmark = needs_trl_templates


def memorising(tokenizer, rows, **settings):
    model = tiny_model(dtype=torch.float32, max_position_embeddings=2000)
    sy.train(model, tokenizer, rows, lr=2e-2, epochs=120, precision="fp32", progress=False, **settings)
    return model


@pytest.fixture
def writing(monkeypatch):
    """Makes a model that writes the given text after any prompt, and then dots without end."""
    process = Processors.__call__

    def make(tokenizer, text):
        model = tiny_model(dtype=torch.float32, max_position_embeddings=4000)
        model.generation_config.eos_token_id = 299
        script = tokenizer.encode(text + "." * 300, add_special_tokens=False)

        def forced(processors, scores, histories):
            scores = scores.clone()
            next_tokens = [script[len(history.generated)] for history in histories]
            scores[range(len(scores)), next_tokens] += 100
            return process(processors, scores, histories)

        monkeypatch.setattr(Processors, "__call__", forced)
        return model

    return make


def trained_text(tokenizer, message):
    (example,) = sy.encode([[user("Q"), message]], tokenizer)
    return tokenizer.decode([token for token, weight in zip(example.tokens, example.weights, strict=True) if weight])


def parsed(tokenizer, text, gold_reply=None):
    rows = [Row({"messages": [user("Q"), gold_reply or reply("A")]}, "row")]
    return PromptEncoder(tokenizer, None, EvalSetSettings(), {})(rows).turns[0].parse(text)


@pytest.mark.parametrize("template", ["qwen3", "gptoss", "llama3_1", "mistral", "nemotron_3_nano"])
@pytest.mark.parametrize("settings", [{}, {"completion": " {label} "}, {"chat_branches": False}])
def test_a_class_is_scored_after_all_that_training_put_before_it(template, settings):
    extras = {"system": "Name it.", "history": [["a", "b"]], "tools": TOOLS, "chat_template_kwargs": {"x": 1}}
    rows = [{"text": "plum", "label": label, **extras} for label in ("fruit", "purple")]
    tokenizer = tokenizer_under(template)
    settings = settings | {"prompt": "{text}", "label_column": "label", "chat": True}
    (eval_set,) = prepare_eval_sets({"a": rows}, tokenizer, None, EvaluateSettings(**settings))
    for scored, example in zip(eval_set.evaluator.examples[:2], sy.encode(rows, tokenizer, **settings), strict=True):
        assert scored.tokens == example.tokens[: len(scored.tokens)]
        assert tokenizer.decode(scored.tokens).rstrip().endswith(example.meta["label"])


def test_a_model_that_writes_every_label_gets_full_marks(tmp_path):
    tokenizer = tokenizer_under("qwen3")
    settings = {"prompt": "{text}", "label_column": "label", "chat": True}
    rows = [{"text": text, "label": label} for text, label in (("sun", "hot"), ("ice", "cold"), ("rain", "wet"))]
    model = memorising(tokenizer, rows, **settings)
    evals = {"classes": rows, "text": {"data": rows, "metrics": "exact_match", "max_new_tokens": 40}}
    metrics = sy.evaluate(model, tokenizer, evals, **settings)
    assert (metrics["classes/acc"], metrics["text/exact_match"]) == (1, 1)
    assert sy.generate(model, tokenizer, [[user("sun")]]) == ["<think>\n\n</think>\n\nhot"]


def test_from_the_file_to_the_metric_under_gpt_oss(tmp_path):
    """The template is cut down to its turns, which a tiny model learns faster."""
    tokenizer = tokenizer_under("gptoss")
    template = trl_templates()["gptoss"]
    settings = {"chat_template": template.replace("{{- build_system_message() }}", "")}
    right = [user("Q"), reply("", "Ask.", [call(port="Kiel")]), result("6"), reply("Six", "Add.")]
    model = memorising(tokenizer, [right], **settings)
    others = [[user("Q"), reply(calls=[each])] for each in (call(port="Oslo"), call("moon", port="Kiel"))]
    bad = [user("Q"), reply(calls=[call(marks={"negative": True})])]
    evals = {"a": [right, *others, bad]}
    metrics = sy.evaluate(model, tokenizer, evals, metrics="tool_calls,exact_match", out=tmp_path, **settings)
    assert [metrics[f"a/{name}"] for name in ("tool_name_acc", "tool_call_acc", "exact_match")] == [2 / 3, 1 / 3, 1]
    calling, answering, *_ = map(json.loads, (tmp_path / "a.results.jsonl").read_text().splitlines())
    written = [{"type": "function", "function": {"name": "tide", "arguments": {"port": "Kiel"}}}]
    keys = ("turn", "reasoning", "prediction", "tool_calls")
    assert [calling[key] for key in keys] == [1, "Ask.", "", written]
    assert [answering[key] for key in keys] == [3, "Add.", "Six", []]
    assert sy.generate(model, tokenizer, [right[:-1]], **settings) == ["Six"]
    assert sy.evaluate(model, tokenizer, {"a": others}, eval_kind="generate", **settings)["a/tool_name_acc"] == 0.5


def test_held_out_chats_are_judged_at_each_turn_with_calls(tmp_path):
    rows = [[user(f"Q{n}"), *[reply(calls=[call()]), result("6")] * 2, reply("A"), user("Bye")] for n in range(4)]
    settings = {"holdout": 0.25, "metrics": "tool_calls", "max_new_tokens": 2, "max_steps": 1, "out": tmp_path / "run"}
    metrics = sy.train(tiny_model(), tokenizer_under("qwen3"), rows, progress=False, **settings).metrics
    assert metrics["holdout/tool_call_acc"] == 0
    results = max((tmp_path / "run" / "evals").rglob("*.jsonl")).read_text().splitlines()
    assert [json.loads(line)["turn"] for line in results] == [1, 3]
    assert "Bye" not in (tmp_path / "run" / "report.html").read_text()  # it shows what precedes each turn


@pytest.mark.parametrize(
    ("rows", "metrics", "message"),
    [
        ([[user("Q"), reply("A")]], "tool_calls", "no row is a chat in which the assistant calls a tool"),
        ([[user("Q"), reply(calls=[call(marks={"train": False})])]], "tool_calls", "no row is a chat in which"),
        ([[user("Q"), reply(calls=[call()])]], "rouge", "Set metrics to tool_calls"),
    ],
)
def test_metrics_without_their_references_are_refused(rows, metrics, message, model):
    with pytest.raises(sy.SteelyardError, match=message):
        sy.evaluate(model, tokenizer_under("qwen3"), {"a": rows}, metrics=metrics)


@pytest.mark.parametrize(
    "template",
    [
        "qwen3",
        "qwen3_coder_v2",
        "glm4_7",
        "gemma4",
        "lfm2_2_5",
        "olmo3_instruct",
        "mistral_large_4",
        "muse_spark",
        "inkling",
    ],
)
def test_content_and_several_calls_come_back_from_what_is_trained(template):
    tokenizer = tokenizer_under(template)
    # This one template escapes nothing.
    text = "a b)\nc" if template == "lfm2_2_5" else 'a "b", {c}: (d)\ne'
    odd_name = "é" if "_" in template or "olmo" in template else "é x"
    calls = [call(text=text, number="7", items=[1, None]), call("sun.rise"), call("moon", **{odd_name: -2.5})]
    written = trained_text(tokenizer, reply("Wait <a>", calls=calls))
    expected = [{"type": "function", "function": each["function"]} for each in calls]
    assert parsed(tokenizer, written, reply(calls=calls)) == ("Wait <a>", "", expected)


@pytest.mark.parametrize(
    ("template", "text", "expected"),
    [
        ("qwen3", "<think>\nIt is 4, or", ("", "It is 4, or", [])),
        ("qwen3_6", "Add.\n</think>\n\n4", ("4", "Add.", [])),
        ("qwen3", "The tag </think> ends it.", None),
        ("qwen3", '<tool_call>\n{"name": "tide", "arguments": {"a": }}\n</tool_call>', None),
        ("llama3_1", '{"name": "Ada", "address": {"city": "Kiel"}}', None),
        (
            "gptoss",
            '<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"a":1}',
            ("", "", [{"type": "function", "function": {"name": "tide", "arguments": {"a": 1}}}]),
        ),
    ],
)
def test_outputs_that_no_template_writes(template, text, expected):
    assert parsed(tokenizer_under(template), text) == expected


def test_a_tokenizers_response_template_is_used():
    tokenizer = byte_tokenizer(trl_templates()["smollm2"])
    fields = {"thinking": {"open": "((", "close": "))", "content": "text"}, "content": {"content": "text"}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    assert parsed(tokenizer, "((Add.)) 4") == ("4", "Add.", [])


@pytest.mark.parametrize(
    ("predicted", "scores"),
    [
        ([call("b"), call("a", y=[2.0], x=1)], [1, 1]),
        ([call("b"), call("a", x=True, y=[2])], [1, 0]),
        ([call("b"), call("a", x="1", y=[2])], [1, 0]),
        ([call("a", x=1, y=[2])], [0, 0]),
        ([call("b"), call("b"), call("a", x=1, y=[2])], [0, 0]),
    ],
)
def test_arguments_are_compared_as_json(predicted, scores):
    assert list(row_tool_calls(predicted, [call("a", x=1, y=[2]), call("b")]).values()) == scores


def test_calls_that_a_reference_has_as_text_count_as_text_and_as_calls():
    tokenizer = tokenizer_under("qwen3")
    text = '<tool_call>\n{"name": "tide", "arguments": {"p": 1}}\n</tool_call>'
    rows = [[user("Q"), reply(text)]]
    metrics = sy.evaluate(memorising(tokenizer, rows), tokenizer, {"a": rows}, metrics="exact_match,tool_calls")
    assert (metrics["a/exact_match"], metrics["a/tool_call_acc"]) == (1, 1)


def test_encoded_examples_with_reasoning_are_reported(model, caplog):
    tokenizer = tokenizer_under("qwen3")
    examples = sy.encode([[user("Q"), reply("A", "R")]], tokenizer)
    sy.evaluate(model, tokenizer, {"a": examples}, metrics="exact_match", max_new_tokens=1)
    assert "judged with its reasoning" in caplog.text


@pytest.mark.parametrize("search", [{}, {"do_sample": True}, {"num_beams": 2, "early_stopping": True}], ids=str)
@pytest.mark.parametrize("template", ["qwen3", "qwen3_6", "gptoss"])  # The prompt of qwen3_6 opens the reasoning.
@pytest.mark.partly_slow(quick=3)
def test_a_stop_string_ends_the_content_and_not_the_reasoning(template, search, writing):
    tokenizer = tokenizer_under(template)
    text = trained_text(tokenizer, reply("Ebb\n\nFlow", "Look.\n\nWait."))
    model = writing(tokenizer, text)
    settings = {"stop_strings": "\n\n", "max_new_tokens": 90, **search}
    rows = [[user("Q"), reply("Ebb")]]
    (row,) = sy.predict(model, tokenizer, rows, **settings)
    assert (row["reasoning"], row["prediction"], row["hit_cap"]) == ("Look.\n\nWait.", "Ebb", False)
    assert row["output_tokens"] == len(tokenizer.encode(text.partition("Flow")[0]))
    assert sy.evaluate(model, tokenizer, {"a": rows}, metrics="exact_match", **settings)["a/exact_match"] == 1
    expected = "Ebb" if template == "gptoss" else text.partition("\n\nFlow")[0]
    assert sy.generate(model, tokenizer, rows, **settings) == [expected]


@pytest.mark.parametrize("stop", ["\n", " ", "n", "a", "<", ">"])
@pytest.mark.parametrize("template", ["qwen3", "deepseek_r1_distill", "gptoss", "gemma4", "muse_spark", "inkling"])
@pytest.mark.partly_slow(quick=12)
def test_the_templates_syntax_is_no_stop_string(template, stop, writing):
    tokenizer = tokenizer_under(template)
    text = trained_text(tokenizer, reply(f"4{stop}5", f"1{stop}2"))
    (row,) = sy.predict(writing(tokenizer, text), tokenizer, [[user("Q")]], stop_strings=stop)
    assert row["prediction"] == "4"
    assert row["output_tokens"] == len(tokenizer.encode(text.partition(f"4{stop}5")[0] + f"4{stop}"))


def test_only_a_chat_has_reasoning_and_reasoning_that_is_cut_off_hits_the_cap(writing):
    tokenizer = tokenizer_under("qwen3")
    model = writing(tokenizer, "<think>1;2;3;4;")
    rows = [{"prompt": "A"}, {"messages": [user("Q")]}]
    plain, chat = sy.predict(model, tokenizer, rows, stop_strings=";", max_new_tokens=13)
    assert (plain["prediction"], plain["hit_cap"]) == ("<think>1", False)
    assert (chat["reasoning"], chat["hit_cap"]) == ("1;2;3;", True)


def test_stop_strings_follow_a_tokenizers_response_template(writing):
    tokenizer = byte_tokenizer(trl_templates()["smollm2"])
    fields = {"thinking": {"open": "((", "close": "))", "content": "text"}, "content": {"content": "text"}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    (row,) = sy.predict(writing(tokenizer, "((1;2)) 4;5"), tokenizer, [[user("Q")]], stop_strings=";")
    assert (row["reasoning"], row["prediction"]) == ("1;2", "4")


@pytest.mark.parametrize("message", [reply("Ebb", "Look."), reply(calls=[call(), call("moon")])], ids=["text", "calls"])
@pytest.mark.parametrize("template", ["qwen3", "glm4_7", "inkling", "laguna_v4", "deepseekv3_v2"])
@pytest.mark.partly_slow(quick=5)
def test_generation_stops_where_the_template_ends_a_turn(template, message, writing):
    """Some of these end markers are tokens, and others are text."""
    tokenizer = tokenizer_under(template)
    text = trained_text(tokenizer, message)
    (row,) = sy.predict(writing(tokenizer, text), tokenizer, [[user("Q")]], max_new_tokens=290)
    assert (row["output_tokens"], row["hit_cap"]) == (len(tokenizer.encode(text)), False)


@pytest.mark.parametrize("message", [reply("Ebb", "Look."), reply("", "Look.", [call()])], ids=["text", "call"])
def test_gpt_oss_stops_after_its_reply_or_its_call_and_not_after_its_reasoning(message, writing):
    tokenizer = tokenizer_under("gptoss")
    text = trained_text(tokenizer, message)
    (row,) = sy.predict(writing(tokenizer, text), tokenizer, [[user("Q")]])
    assert row["output_tokens"] == len(tokenizer.encode(text))


def test_a_tag_that_ends_each_call_does_not_end_the_turn(writing):
    tokenizer = tokenizer_under("deepseekv3_v3_training")
    text = trained_text(tokenizer, reply(calls=[call(), call("moon")]))
    (output,) = sy.generate(writing(tokenizer, text), tokenizer, [[user("Q")]], max_new_tokens=290)
    assert "moon" in output


@pytest.mark.parametrize("is_a_token", [True, False])
def test_a_trained_model_does_not_stop_after_a_tag_that_ends_each_call(is_a_token, caplog):
    tokenizer = byte_tokenizer(trl_templates()["deepseekv3_v3_training"])
    turn_end = "<\uff5cend▁of▁sentence\uff5c>"
    call_end = "<\uff5ctool▁call▁end\uff5c>"
    special_tokens = [turn_end, call_end] if is_a_token else [turn_end]
    tokenizer.add_special_tokens({"additional_special_tokens": special_tokens})
    model = tiny_model(dtype=torch.float32, eos_token_id=tokenizer.eos_token_id)
    rows = [{"messages": [user("Q"), message]} for message in (reply("Ebb"), reply(calls=[call()]))]
    sy.train(model, tokenizer, rows, progress=False)
    assert tokenizer.convert_ids_to_tokens(model.generation_config.eos_token_id) == [tokenizer.eos_token, turn_end]
    assert "as a stop string" not in caplog.text


def test_the_end_marker_is_that_of_the_template_in_the_settings(writing):
    tokenizer = byte_tokenizer(trl_templates()["llama3"])
    model = writing(tokenizer, "Ebb<|im_end|>")
    assert sy.generate(model, tokenizer, [[user("Q")]], chat_template=trl_templates()["smollm2"]) == ["Ebb"]

"""Plain transformers uses a saved or exported model as Steelyard does. The card's program is run as it is."""

import copy
import json
import re
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch
import yaml
from markdown_it import MarkdownIt
from sample_chats import TOOLS, call, needs_trl_templates, reply, tokenizer_under, user
from tiny import tiny_model
from tiny_tokenizers import CHATML, tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import steelyard as sy
from benchmarks.chat_templates import trl_templates
from steelyard.data.chat.output.serving import response_template, with_defaults
from steelyard.report.card.usage import chat_template_of, sample_chat
from steelyard.settings.data import DataSettings

ROWS = [
    {"text": "the cat is", "answer": "good"},
    {"text": "one two ", "answer": "three"},
    {"text": "7 & 8\n\n", "answer": "yes it is"},
]
CHATS = [{"messages": [user(row["text"]), reply(row["answer"])]} for row in ROWS]
PLAIN = [{"prompt": row["text"], "completion": row["answer"]} for row in ROWS]
FAST = {"max_steps": 1, "lr": 1e-3, "precision": "fp32", "progress": False}
TEMPLATES = {"prompt": "Q: {text}", "completion": " {answer}"}
BEAMS = {"num_beams": 3, "max_new_tokens": 6, "repetition_penalty": 1.3, "no_repeat_ngram_size": 2}
SHORT = {"max_new_tokens": 5}
CLASSES = {"prompt": "{text} target:", "label_column": "answer"}
# Its variable decides whether the prompt opens the reasoning.
THINKING = CHATML.replace("assistant\n{% endif %}", "assistant\n{% if think %}<think>{% endif %}{% endif %}")
slow = pytest.mark.slow


def program_of(folder):
    """Runs the card's program in its folder, and returns its `predict`."""
    card = (folder / "README.md").read_text(encoding="utf-8")
    (code,) = (match[2] for match in re.finditer(r"(?ms)^(`{3,})python\n(.*?)\n\1$", card))
    names = {}
    with chdir(folder):
        exec(code, names)
    return names["predict"]


def without_answers(rows):
    return [row | {"messages": row["messages"][:-1]} if "messages" in row else row for row in rows]


@pytest.fixture
def predicted(command, jsonl):
    def predict(*model, rows):
        status, output, error = command("predict", *model, "--data", jsonl(rows, "new.jsonl"), "--precision", "fp32")
        assert status == 0, error
        return [json.loads(line)["prediction"] for line in output.splitlines()]

    return predict


@pytest.mark.parametrize(
    ("family", "kind", "rows", "settings"),
    [
        pytest.param("llama", "metaspace", ROWS, TEMPLATES | SHORT | {"lora": 2, "add_tokens": "<a>"}, id="adapter"),
        pytest.param("llama", "bos", CHATS, SHORT | {"chat_template_kwargs": {"think": True}}, id="chat"),
        pytest.param("llama", "bos", ROWS, CLASSES, id="classes"),
        pytest.param("t5", "metaspace", ROWS, TEMPLATES | BEAMS | {"max_source_length": 8}, id="t5", marks=slow),
        pytest.param("llama", "bos", ROWS, TEMPLATES | SHORT | {"prompt": "<s>{text} "}, id="own BOS", marks=slow),
        pytest.param("gpt2", "trimmed", PLAIN, {}, id="default cap", marks=slow),
        pytest.param("llama", "bos", ROWS, TEMPLATES | BEAMS | {"chat": True}, id="as a chat", marks=slow),
        pytest.param("llama", "bos", CHATS, SHORT | {"stop_strings": list("aeiou123")}, id="chat stops", marks=slow),
        pytest.param("llama", "bos", ROWS, CLASSES | {"chat": True}, id="chat classes", marks=slow),
        pytest.param(
            "llama", "metaspace", ROWS, CLASSES | {"completion": "={answer}."}, id="in a template", marks=slow
        ),
        pytest.param("bart", "metaspace", ROWS, CLASSES, id="bart classes", marks=slow),
        pytest.param("led", "metaspace", ROWS, TEMPLATES | SHORT | {"lora": 2}, id="led", marks=slow),
        pytest.param("flan-t5", "metaspace", PLAIN, SHORT | {"lora": 2, "add_tokens": list("αβγ")}, marks=slow),
        pytest.param(
            "llama",
            "plain",
            [{"query": row["text"].strip(), "choices": ["one", "the cat", "bad"], "answer": 0} for row in ROWS],
            {"objective": "choices"},
            id="choices",
            marks=slow,
        ),
    ],
)
@pytest.mark.partly_slow(quick=1)
def test_the_cards_program_predicts_as_the_run_does(family, kind, rows, settings, command, predicted, tmp_path):
    tokenizer = tiny_tokenizer(kind, THINKING if kind == "bos" else None)
    tiny_model(family, torch.float32, vocab_size=len(tokenizer)).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    run = tmp_path / "run"
    result = sy.train(tmp_path / "base", None, rows, out=run, **FAST | settings)
    assert command("export", run, "--out", tmp_path / "export")[0] == 0

    rows = without_answers(rows)
    of_training = {name: value for name, value in settings.items() if name not in ("lora", "add_tokens", "objective")}
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "base")
    tokenizer.add_tokens(settings.get("add_tokens", []))
    expected = [row["prediction"] for row in sy.predict(result.model, tokenizer, rows, precision="fp32", **of_training)]
    assert predicted(run, rows=rows) == expected
    for folder in (run / "model", tmp_path / "export"):
        assert list(map(program_of(folder), rows)) == expected


@pytest.fixture(scope="module")
def evaluated(model_folder, tmp_path_factory):
    """A run that was evaluated with beams and stop strings, with its model and that model's outputs."""
    run = tmp_path_factory.mktemp("evaluated") / "run"
    model, tokenizer = sy.load(model_folder)
    unstopped = sy.generate(model, tokenizer, ROWS, precision="fp32", **TEMPLATES | BEAMS)
    # The second would match across the end of a prompt.
    stops = [unstopped[0][3], "\n" + unstopped[2][0]]
    settings = TEMPLATES | BEAMS | {"stop_strings": stops}
    sy.train(model, tokenizer, ROWS, evals={"v": ROWS}, metrics="chrf", out=run, **FAST | {"lr": 0} | settings)
    texts = sy.generate(model, tokenizer, ROWS, precision="fp32", **settings)
    assert texts != unstopped
    return run, model, stops, texts


def test_the_export_generates_as_the_run_was_evaluated(evaluated, command, jsonl, tmp_path, caplog):
    run, model, stops, texts = evaluated
    assert (model.generation_config.num_beams, model.generation_config.stop_strings) == (None, None)
    caplog.clear()
    error = command("predict", run, "--data", jsonl(ROWS))[2]
    assert "generation config" not in error + caplog.text

    moved = shutil.copytree(run / "model", tmp_path / "moved")  # which has all that an export needs
    assert command("export", moved, "--out", tmp_path / "export")[0] == 0
    for folder in (run / "model", tmp_path / "export"):
        config = AutoModelForCausalLM.from_pretrained(folder).generation_config.to_dict()
        assert config | BEAMS | {"stop_strings": stops} == config
    assert list(map(program_of(tmp_path / "export"), ROWS)) == texts
    assert "prompt: 'Q: {text}'" in (tmp_path / "export/README.md").read_text(encoding="utf-8")


def test_the_run_of_an_earlier_release_and_a_checkpoint_are_exported_alike(evaluated, model_folder, command, tmp_path):
    run = shutil.copytree(evaluated[0], tmp_path / "run")
    (run / "model/steelyard_usage.json").unlink()
    shutil.copy(Path(model_folder, "generation_config.json"), run / "model")
    assert command("export", run, "--out", tmp_path / "a")[0] == 0

    (run / "overview.json").unlink()  # so that the last step is taken from its checkpoint
    assert "checkpoints" in command("export", run, "--step", 1, "--out", tmp_path / "b")[1]
    expected = (evaluated[0] / "model/generation_config.json").read_text()
    assert [(tmp_path / name / "generation_config.json").read_text() for name in "ab"] == [expected] * 2
    assert "for 1 step." in (tmp_path / "a/README.md").read_text(encoding="utf-8")
    assert "for 1 step." in (tmp_path / "b/README.md").read_text(encoding="utf-8")


def test_the_saved_settings_are_those_that_the_sets_agree_on(model, tokenizer, tmp_path):
    model.generation_config.update(do_sample=True, temperature=0.5, max_length=30)
    own = {"data": PLAIN[:1], "metrics": "chrf", "num_beams": 2}
    evals = {"a": own | {"max_new_tokens": 1}, "b": own | {"no_repeat_ngram_size": 2}, "loss": PLAIN}
    sy.train(model, tokenizer, PLAIN, evals=evals, max_new_tokens=2, out=tmp_path / "a", **FAST)
    saved = json.loads((tmp_path / "a/model/generation_config.json").read_text())
    names = ("num_beams", "do_sample", "max_new_tokens", "temperature", "max_length", "no_repeat_ngram_size")
    assert [saved.get(name) for name in names] == [2, False, 2, None, None, None]


def test_a_bare_model_gets_a_card_for_text_and_for_chats(model_folder, command, predicted, tmp_path, monkeypatch):
    monkeypatch.setattr("steelyard.generation.options.DEFAULT_NEW_TOKENS", 4)
    assert command("export", model_folder, "--out", tmp_path / "a")[0] == 0
    rows = without_answers([PLAIN[1], CHATS[0]])
    assert list(map(program_of(tmp_path / "a"), rows)) == predicted("--model", model_folder, rows=rows)
    assert model_folder not in (tmp_path / "a/README.md").read_text(encoding="utf-8")


def test_a_users_text_stays_text(model, tokenizer, tmp_path, predicted):
    prompt = '```\n# <b>"""\'); raise SystemExit #\\N{{x}}\u202e{a b.c[0]} '
    rows = [{"a b": {"c": [row["text"]]}, "answer": row["answer"]} for row in ROWS[:1]]
    settings = {"prompt": prompt, "completion": "{answer}", "stop_strings": "'''\n```", "run_name": "<b>"}
    sy.train(model, tokenizer, rows, out=tmp_path / "a", **FAST | SHORT | settings)
    assert list(map(program_of(tmp_path / "a/model"), rows)) == predicted(tmp_path / "a", rows=rows)
    html = MarkdownIt().render((tmp_path / "a/model/README.md").read_text(encoding="utf-8"))
    assert ("<b>" in html, "\u202e" in html, html.count("<pre>")) == (False, False, 3)


def test_export_leaves_the_users_files_beside_its_folder(model_folder, command, tmp_path):
    original = shutil.copytree(model_folder, tmp_path / "out.being-written")
    (tmp_path / "out.being-removed").write_text("mine")
    (tmp_path / "out").mkdir()
    assert command("export", original, "--out", tmp_path / "out")[0] == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "out.being-removed", "out.being-written"]
    assert {path.name for path in original.iterdir()} == {path.name for path in Path(model_folder).iterdir()}


@needs_trl_templates
def test_the_exported_tokenizer_renders_and_parses_chats_as_the_run_did(model, command, tmp_path):
    tokenizer = tokenizer_under("qwen3")
    sy.train(model, tokenizer, CHATS, chat_template_kwargs={"enable_thinking": False}, out=tmp_path / "a", **FAST)
    assert (tokenizer.chat_template, tokenizer.response_template) == (trl_templates()["qwen3"], None)
    assert command("export", tmp_path / "a", "--out", tmp_path / "b")[0] == 0
    exported = AutoTokenizer.from_pretrained(tmp_path / "b")

    def prompt(of, **variables):
        return of.apply_chat_template([user("Q")], add_generation_prompt=True, tokenize=False, **variables)

    assert prompt(exported) == prompt(tokenizer, enable_thinking=False) != prompt(tokenizer)
    assert prompt(exported, enable_thinking=True) == prompt(tokenizer)
    turn = (
        '<think>\nHm.\n</think>\n\nNo <think>.\n<tool_call>\n{"name": "f", "arguments": {"a": {"b": 1}}}\n</tool_call>'
    )
    calls = [{"type": "function", "function": {"name": "f", "arguments": {"a": {"b": 1}}}}]
    expected = {"role": "assistant", "reasoning_content": "Hm.", "content": "No <think>.", "tool_calls": calls}
    assert exported.parse_response(f"{turn}<|im_end|>", prefix=prompt(tokenizer)) == expected
    assert exported.parse_response(exported.encode(turn), prefix=prompt(tokenizer)) == expected
    cut_off = '<tool_call>\n{"name": "f", "arguments": {"a'
    assert exported.parse_response(cut_off, prefix=prompt(exported)) == {"role": "assistant", "content": cut_off}
    # Steelyard goes on with its own parser, which leaves plain content as it is.
    assert chat_template_of(exported, DataSettings()).parser(sample_chat())(" a ", "") is None


@needs_trl_templates
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["qwen3_5_think", "gptoss", "gemma4_v7", "glm4_7", "lfm2_2_5", "llama3_1", "deepseekv3_v5", "mistral_large_4"],
)
def test_transformers_parses_a_trained_turn(name):
    tokenizer = tokenizer_under(name)
    settings = DataSettings(chat_template_kwargs={"enable_thinking": True})
    template = response_template(chat_template_of(tokenizer, settings).parser(sample_chat()), tokenizer)
    tools = copy.deepcopy(TOOLS)
    tools[0]["function"]["parameters"]["properties"] = {"days": {"type": "integer"}, "zip": {"type": "string"}}
    for turn in (reply("Ebb at 6.", "Look."), reply(calls=[call(days=2, zip="1234")])):
        (example,) = sy.encode([{"messages": [user("Q"), turn], "tools": tools}], tokenizer, **settings.model_dump())
        start = next(index for index, weight in enumerate(example.weights) if weight)
        written = [token for token, weight in zip(example.tokens, example.weights, strict=True) if weight]
        message = tokenizer.parse_response(written, template, prefix=example.tokens[:start], tools=tools)
        assert message["content"] == turn["content"]
        assert [each["function"] for each in message.get("tool_calls", [])] == [
            each["function"] for each in turn.get("tool_calls", [])
        ]
        if "Look." in tokenizer.decode(written):
            assert "Look." in (message.get("reasoning_content"), message.get("thinking"), message.get("reasoning"))


@slow
def test_a_response_template_is_kept_only_with_its_chat_template(model, tokenizer, tmp_path):
    theirs = tokenizer.response_template = {"start_anchor": "x", "fields": {"content": {"content": "text"}}}
    tokenizer.save_pretrained(tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "base")
    for name, template, rows in (("a", None, CHATS), ("b", THINKING, CHATS), ("c", THINKING, ROWS)):
        settings = TEMPLATES if rows is ROWS else {}
        sy.train(model, tokenizer, rows, chat_template=template, out=tmp_path / name, **FAST | settings)
        saved = AutoTokenizer.from_pretrained(tmp_path / name / "model")
        assert (saved.chat_template, saved.response_template == theirs) == (template or CHATML, template is None)


def test_any_value_is_a_templates_default(tokenizer):
    template = "\n {{ [a, b, documents] | tojson }}{% macro m() %}{{ b }}{% endmacro %}{{ m() }}"
    variables = {"a": {"k": [None, 1e-7, {"x": True}]}, "b": "%} {{ 1 }} \\n\n\"' é😀", "documents": [{"text": "d"}]}

    def rendered(text, **given):
        return tokenizer.apply_chat_template([user("Q")], chat_template=text, tokenize=False, **given)

    assert rendered(with_defaults(template, variables)) == rendered(template, **variables)
    assert rendered(with_defaults(template, variables), b=None) == rendered(template, **variables | {"b": None})


@slow
def test_a_damaged_config_brings_no_other_file_into_an_export(evaluated, command, tmp_path):
    run = shutil.copytree(evaluated[0], tmp_path / "run")
    (run / "model/steelyard_usage.json").unlink()
    (tmp_path / "notes.txt").write_text("private")
    config = yaml.safe_load((run / "config.yaml").read_text()) | {"chat_template": str(tmp_path / "notes.txt")}
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    assert command("export", run, "--out", tmp_path / "a")[0] == 0
    assert (tmp_path / "a/chat_template.jinja").read_text() == CHATML

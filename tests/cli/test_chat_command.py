"""`steelyard chat` prompts a model as its run trained it."""

import io

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import steelyard as sy
from steelyard.api.arguments import ModelArguments
from steelyard.api.chat import Chat
from steelyard.colours import printable_lines

SYSTEM = {"role": "system", "content": "football"}
USUAL = {"max_steps": 1, "progress": False, "max_new_tokens": 5}


@pytest.fixture
def chat(command, monkeypatch):
    def run(text, *arguments):
        monkeypatch.setattr("sys.stdin", io.StringIO(text))
        status, output, error = command("chat", *arguments)
        assert status == 0, error
        return output

    return run


def plain_reply(folder, prompt):
    """Generates the reply with plain transformers."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if isinstance(prompt, str):
        tokens = tokenizer.encode(prompt)
    else:
        tokens = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
    output = model.generate(torch.tensor([tokens]), max_new_tokens=5, do_sample=False)
    return tokenizer.decode(output[0, len(tokens) :], skip_special_tokens=True)


def test_a_conversation_has_the_runs_system_message_and_its_history(chat, model_folder, tmp_path):
    turns = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]
    sy.train(model_folder, None, [{"messages": [SYSTEM, *turns]}], out=tmp_path, **USUAL)
    opening = [SYSTEM, {"role": "user", "content": "the cat"}]
    first = plain_reply(tmp_path / "model", opening)
    history = [*opening, {"role": "assistant", "content": first}, {"role": "user", "content": "is\ngood"}]
    second = plain_reply(tmp_path / "model", history)
    output = chat("the cat\nis\\\ngood\n/reset\nthe cat\n/exit\nmore\n", tmp_path)
    assert output == printable_lines(f"{first}\n{second}\n{first}\n")
    assert chat("one\n", tmp_path, "--no-chat") == printable_lines(plain_reply(tmp_path / "model", "one") + "\n")


def test_a_template_is_filled_with_a_line_for_each_column(chat, model_folder, tmp_path):
    rows = [{"a": "one", "b": "two", "label": name} for name in ("good", "three")]
    sy.train(model_folder, None, rows, prompt="{a} is {b}:", completion=" {label}", out=tmp_path / "text", **USUAL)
    expected = plain_reply(tmp_path / "text/model", "one is three:")
    assert chat("one\nthree\n", tmp_path / "text") == printable_lines(f"{expected}\n")
    sy.train(model_folder, None, rows, prompt="{a}:", label_column="label", out=tmp_path / "class", max_steps=1)
    (row,) = sy.predict(tmp_path / "class", None, [{"a": "two"}])
    assert chat("two\n", tmp_path / "class") == f"{row['prediction']} ({max(row['probabilities'].values()):.0%})\n"


def test_a_run_on_plain_text_is_not_put_through_the_chat_template(chat, model_folder, tmp_path):
    sy.train(model_folder, None, [{"prompt": "one", "completion": " two"}], out=tmp_path, **USUAL)
    assert chat("one\n", tmp_path) == printable_lines(plain_reply(tmp_path / "model", "one") + "\n")


def test_the_reply_comes_in_pieces_and_never_shows_a_stop_string(model_folder):
    def pieces(**settings):
        written = []
        Chat(ModelArguments(model_folder, None, {"max_new_tokens": 12, **settings}), None).answer(
            {"prompt": "one"}, written.append
        )
        return written

    streamed = pieces()
    whole = "".join(streamed)
    assert len(streamed) > 3
    stop = next(whole[n : n + 2] for n in range(3, len(whole)) if "\ufffd" not in whole[n : n + 2])
    assert "".join(pieces(stop_strings=stop)) == whole[: whole.index(stop)]

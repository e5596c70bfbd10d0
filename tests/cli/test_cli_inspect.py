"""`steelyard inspect`, and training on several sets."""

import json
import re
import shutil

import pytest

import steelyard as sy
from steelyard.cli import main

ROWS = [
    {"prompt": "the cat is", "completion": " good", "id": 1},
    {"prompt": "the cat is", "completion": " good", "id": 2},
    {"prompt": "the cat is", "completion": " bad", "negative": True},
    {"text": "[bold]\x1b[31m", "weight": 0},
]


def example_in(line):
    fields = json.loads(line)
    return sy.Example(fields["tokens"], fields["weights"], meta=fields["meta"])


@pytest.fixture
def without_weights(model_folder, tmp_path):
    return shutil.copytree(model_folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))


def test_json_has_a_line_for_every_row(command, without_weights, jsonl, tokenizer):
    status, out, _ = command("inspect", "--model", without_weights, "--data", jsonl(ROWS), "--json")
    assert status == 0
    assert list(map(example_in, out.splitlines())) == sy.encode(ROWS, tokenizer)
    assert json.loads(out.splitlines()[2])["place"].endswith("data.jsonl, line 3")


def test_the_views_and_the_summary(command, without_weights, jsonl):
    evals = f"val={jsonl(ROWS[:1], 'val.jsonl')}"
    status, out, _ = command("inspect", "--model", without_weights, "--data", jsonl(ROWS), "--eval", evals, "--show", 4)
    out = re.sub(" +", " ", out)
    assert status == 0
    assert "«0»<s>the cat is«1» good</s>" in out
    assert "«-1» bad«0»</s>" in out
    assert "[bold]\\x1b[31m" in out
    assert '3 " is" " good" 1' in out
    assert "nothing: a root" in out
    for fact in (
        "rows 4 (left out: 1 with no weight)",
        "duplicates 1",
        "2 in val",
        "trained in 2 of 3",
        "5.6% negative",
    ):
        assert fact in out
    assert "save 64.3%" in out  # 5 + 5 + 4 input tokens lie in 5 nodes


def test_flags_take_templates_with_line_breaks_and_rules(command, model_folder, jsonl, tokenizer):
    rows = [{"q": "one", "a": "two three"}]
    flags = ["--prompt", r"{q}\n", "--completion", "{a}", "--weight-rule", "three=4", "--weight-rule", "two=2"]
    _, out, _ = command("inspect", "--model", model_folder, "--data", jsonl(rows), "--json", *flags)
    (expected,) = sy.encode([{"pieces": [["one\n", 0], ["two", 2], [" three", 4]], **rows[0]}], tokenizer)
    assert example_in(out) == expected


def test_characters_of_several_tokens_are_shown_whole(command, model_folder, jsonl):
    assert "日本 🙂" in command("inspect", "--model", model_folder, "--data", jsonl([{"text": "日本 🙂"}]))[1]


def test_a_rejected_answer_is_masked_against_another_set(command, model_folder, jsonl):
    good = {"prompt": "A:", "completion": " the cat is good", "label": True}
    bad = {"prompt": "A:", "completion": " the cat is bad", "label": False}
    sets = ["--data", jsonl([good], "good.jsonl"), "--data", jsonl([bad], "bad.jsonl")]
    assert "the cat is«-1» bad" in command("inspect", "--model", model_folder, *sets)[1]


def test_each_set_has_its_share_and_its_own_loss(model, tokenizer):
    first = [{"text": "one two"}] * 6
    second = [{"q": "the cat", "a": " is bad"}] * 2
    data = {"first": first, "second": {"data": second, "prompt": "{q}", "completion": "{a}"}}
    settings = {"shares": {"first": 1, "second": 3}, "batch_size": 8, "lr": 0, "progress": False, "precision": "fp32"}
    line = sy.train(model, tokenizer, data, **settings).metrics
    one = sy.encode(first, tokenizer)[0]
    other = sy.encode(**data["second"], tokenizer=tokenizer)[0]
    assert line["first/train_loss"] == pytest.approx(sy.loss(model, [one]).item())
    assert line["second/train_loss"] == pytest.approx(sy.loss(model, [other]).item())
    assert line["loss"] == pytest.approx(sy.loss(model, [one] * 2 + [other] * 6).item())


def test_held_out_rows_go_by_the_seed_and_keep_pairs_together(model, tokenizer, tmp_path):
    rows = [{"prompt": f"{n}:", "completion": c, "label": c == "a", "n": n} for n in range(10) for c in "ab"]

    def held(seed, name):
        settings = {"holdout": 0.2, "batch_size": 1, "seed": seed, "progress": False, "save_model": False}
        assert sy.train(model, tokenizer, rows, out=tmp_path / name, **settings).metrics["step"] == 16
        lines = (tmp_path / name / "evals" / "holdout" / "step-000000.jsonl").read_text().splitlines()
        return [json.loads(line)["n"] for line in lines]

    first = held(0, "a")
    assert (len(first), len(set(first))) == (4, 2)
    assert first == held(0, "b") != held(1, "c")


def test_a_closed_stdout_is_no_error(model_folder, jsonl, monkeypatch):
    monkeypatch.setattr("sys.stdout", None)
    assert main(["inspect", "--model", model_folder, "--data", jsonl([{"text": "one"}])]) == 0

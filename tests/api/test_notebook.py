"""`sy.predict`, `sy.inspect`, the display of a result, and quiet progress."""

import json
import logging

import pytest
import torch
from tiny import tiny_model
from tiny_tokenizers import tiny_tokenizer

import steelyard as sy

PAIRS = [{"prompt": "the cat is", "completion": " good"}, {"prompt": "one <b>", "completion": " two", "id": 7}]
QUIZ = [{"query": "the cat is", "choices": ["red", "a blue one"], "answer": 1}]
CLASSES = [{"text": "the cat", "label": "good"}, {"text": "one two", "label": "bad"}]
LABELLED = {"prompt": "{text} is", "label_column": "label"}


@pytest.mark.parametrize(("rows", "settings"), [(PAIRS, {"max_new_tokens": 3}), (QUIZ, {}), (CLASSES, LABELLED)])
def test_predict_gives_the_commands_rows(rows, settings, command, model_folder, jsonl, tmp_path):
    flags = [part for name, value in settings.items() for part in (f"--{name}", value)]
    printed = command("predict", "--model", model_folder, "--data", jsonl(rows), *flags)[1]
    predicted = sy.predict(*sy.load(model_folder), rows, out=tmp_path / "out.jsonl", **settings)
    assert predicted == list(map(json.loads, printed.splitlines()))
    assert all("prediction" in row and given.items() <= row.items() for given, row in zip(rows, predicted, strict=True))
    assert (tmp_path / "out.jsonl").read_text() == printed
    with pytest.raises(sy.SteelyardError, match="exists"):
        sy.predict(*sy.load(model_folder), rows, out=tmp_path / "out.jsonl", **settings)


def test_predict_takes_prompts(model, tokenizer):
    prompts = ["the cat is", "one"]
    rows = sy.predict(model, tokenizer, prompts, max_new_tokens=3)
    assert [row["prediction"] for row in rows] == sy.generate(model, tokenizer, prompts, max_new_tokens=3)
    assert sy.predict(model, tokenizer, []) == []


def test_inspect_is_the_commands_view(command, model_folder, tokenizer, jsonl, capsys):
    data = jsonl(PAIRS)
    quiz = jsonl(QUIZ, "quiz.jsonl")
    printed = command("inspect", "--model", model_folder, "--data", data, "--eval", quiz)[1]
    view = sy.inspect(data, tokenizer, model=model_folder, evals={"quiz": quiz})
    assert capsys.readouterr().out == printed
    assert "«2» is the weight of the tokens after it" in printed
    assert "«0»<s>the cat is«1» good</s>" in str(view)
    assert "&lt;b&gt;" in view._repr_html_()
    assert "<b>" not in view._repr_html_()


@pytest.mark.parametrize(
    ("data", "settings", "expected"),
    [
        (QUIZ, {}, "«0»<s>the cat is\n  wrong 0: «1» red\n  right 1: «1» a blue one"),
        (None, {"evals": {"quiz": QUIZ}}, "Evaluation set quiz: 1 row, whose choices are scored"),
        (CLASSES, LABELLED | {"evals": {"val": CLASSES}}, "the cat is\n  wrong 0: «1» bad\n  right 1: «1» good"),
        (PAIRS, {"metrics": "rouge,loss"}, "«0»<s>the cat is«the model writes from here»\n  reference: good"),
        ([{"prompt": "one"}], {"eval_kind": "generate"}, "one«the model writes from here»\n  reference: (none)"),
    ],
)
def test_inspect_shows_choices_and_prompts(data, settings, expected, tokenizer):
    assert expected in str(sy.inspect(data, tokenizer, **settings))


def test_inspect_keeps_an_error_of_training_and_leaves_the_tokenizer_alone(tokenizer):
    with pytest.raises(sy.SteelyardError, match="completion is missing"):
        sy.inspect([{"prompt": "one", "answr": "two"}], tokenizer)
    size = len(tokenizer)
    assert '"<new>"' in str(sy.inspect([{"text": "one<new>"}], tokenizer, add_tokens="<new>"))
    assert len(tokenizer) == size


def test_a_result_shows_its_evaluations(model, tokenizer, tmp_path):
    result = sy.train(
        model, tokenizer, PAIRS, evals={"val": PAIRS}, epochs=2, lr=1e-2, keep_best=True, out=tmp_path / "<a>"
    )
    assert isinstance(result, sy.TrainResult)
    first = f"{result.history[0]['val/loss']:.4f}"
    last = f"{result.metrics['val/loss']:.4f}"
    assert ["val/loss", first, last] in [line.split() for line in repr(result).splitlines()]
    assert "step 2 (best)" in repr(result)
    assert f"<td>val/loss</td><td>{first}</td><td>{last}</td>" in result._repr_html_()
    assert "&lt;a&gt;" in result._repr_html_()
    assert repr(sy.train(model, tokenizer, PAIRS)).startswith("Trained 1 step in ")


def test_other_libraries_chatter_is_dropped_only_during_a_run(caplog, monkeypatch):
    model = tiny_model("led", torch.float32)
    kernels = logging.getLogger("bitsandbytes.backends.cpu.ops")
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    logging.Logger.warning_once.cache_clear()

    def chatter(*_):
        kernels.warning("Failed to load CPU gemm_4bit_forward from kernels-community: %s.", "no")
        kernels.warning("Something else")
        return 0

    sy.train(model, tiny_tokenizer("metaspace"), PAIRS, evals={"other": chatter})
    assert "automatically padded" not in caplog.text
    assert ("gemm_4bit" in caplog.text, "Something else" in caplog.text) == (False, True)
    model(torch.full((1, 37), 5), decoder_input_ids=torch.tensor([[5]]))
    assert "automatically padded" in caplog.text

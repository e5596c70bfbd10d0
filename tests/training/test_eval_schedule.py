"""Evaluation during training."""

import json
import random
from operator import itemgetter

import numpy as np
import pytest
import torch
from tiny import tiny_model

import steelyard as sy

ROWS = [{"q": f"{n}:", "a": " yes"} for n in range(6)]
QUIZ = [{"query": f"{n}:", "choices": ["yes", "no"], "answer": 0} for n in range(6)]
SETTINGS = {"prompt": "{q}", "completion": "{a}", "batch_size": 2, "lr": 3e-3, "progress": False, "precision": "fp32"}


def steps_with(result, key):
    return [line["step"] for line in result.history if key in line]


def test_each_set_has_its_own_schedule_and_sample(model, tokenizer, tmp_path):
    evals = {
        "val": ROWS,
        "quiz": {"data": QUIZ, "eval_every": 2, "eval_sample": 3},
        "last": {"data": ROWS, "eval_every": "end"},
    }
    result = sy.train(model, tokenizer, ROWS, evals=evals, eval_train=True, max_steps=7, out=tmp_path, **SETTINGS)
    assert [line["step"] for line in result.history] == list(range(8))
    assert steps_with(result, "val/loss") == steps_with(result, "train/loss") == [0, 3, 6, 7]
    assert steps_with(result, "quiz/acc") == steps_with(result, "quiz/seconds") == [0, 2, 4, 6, 7]
    assert steps_with(result, "last/loss") == [0, 7]
    assert (
        result.metrics["val/loss"]
        == sy.evaluate(model, tokenizer, {"val": ROWS}, prompt="{q}", completion="{a}")["val/loss"]
    )
    files = sorted((tmp_path / "evals" / "quiz").iterdir())
    samples = [[json.loads(line)["query"] for line in file.read_text().splitlines()] for file in files]
    assert samples == [samples[0]] * 5
    assert len(samples[0]) == 3


def test_evaluation_leaves_no_trace(tokenizer):
    def noisy(model, tokenizer):
        model.config.use_cache = False
        return {"noise": torch.rand(()) + random.random() + np.random.rand(), "training": float(model.training)}

    def run(**extra):
        model = tiny_model("gpt2", torch.float32)  # with dropout
        return model, sy.train(model, tokenizer, ROWS, epochs=2, activation_checkpointing=True, **SETTINGS, **extra)

    states = random.getstate(), np.random.get_state()[2]
    plain, _ = run()
    watched, result = run(evals={"val": ROWS, "quiz": QUIZ, "own": noisy}, eval_every=1)
    torch.testing.assert_close(watched.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert (result.metrics["own/training"], watched.config.use_cache) == (0, True)
    assert (random.getstate(), np.random.get_state()[2]) == states


def test_the_best_model_is_kept_and_patience_stops(model, tokenizer, tmp_path):
    values = iter([0.1, 0.5, 0.9, 0.9, 0.2, 1.0])
    weights = []

    def scripted(model, tokenizer):
        weights.append(model.lm_head.weight.cpu().clone())
        return next(values)

    evals = {"own": scripted, "val": {"data": ROWS, "eval_every": "end"}}
    settings = {"best_metric": "own/score", "patience": 2, "eval_every": 1, "max_steps": 9, **SETTINGS}
    result = sy.train(model, tokenizer, ROWS, evals=evals, out=tmp_path, **settings)
    assert (result.best_step, steps_with(result, "val/loss")) == (2, [0, 4])
    for folder, step in (("best", 2), ("model", 4)):
        assert torch.equal(sy.load(tmp_path / folder)[0].lm_head.weight.cpu(), weights[step])


def test_the_default_is_the_lowest_loss_on_positive_tokens(model, tokenizer, tmp_path):
    evals = {"quiz": QUIZ, "val": [ROWS[1], ROWS[2] | {"weight": -99}]}
    result = sy.train(model, tokenizer, ROWS, evals=evals, keep_best=True, epochs=8, out=tmp_path, **SETTINGS)
    lines = [line for line in result.history if "val/loss" in line]
    positive = min(lines, key=itemgetter("val/positive_loss"))["step"]
    overall = min(lines, key=itemgetter("val/loss"))["step"]
    assert result.best_step == positive != overall


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"evals": {"val": ROWS}, "best_metric": "val/los"}, "Did you mean 'val/loss'"),
        ({"patience": 2}, "need an evaluation set"),
        ({"evals": {"val": "no-such-file.jsonl"}}, "Evaluation set val: no-such-file.jsonl: there is no such file"),
        ({"evals": {"../up": ROWS}}, "cannot name a set"),
        ({"evals": {"val": {"data": ROWS, "shot": 1}}}, "set val: 'shot' is not a setting"),
        ({"evals": {"val": ROWS}, "group_by": "genre"}, "which no row has"),
        ({"evals": {"val": ROWS}, "eval_every": "often"}, "epoch, end, or a number of steps"),
        ({"evals": {"own": lambda model, tokenizer: "good"}}, "Return a number"),
    ],
)
def test_a_fault_shows_before_training(extra, message, model, tokenizer, tmp_path):
    with pytest.raises(sy.SteelyardError, match=message):
        sy.train(model, tokenizer, ROWS, out=tmp_path / "run", **SETTINGS, **extra)
    assert not (tmp_path / "run").exists()


def test_a_runs_classes_and_model_serve_its_evaluations_and_later_commands(command, model_folder, jsonl, tmp_path):
    rows = [{"s": f"{n}", "label": (-1, 0, 1)[n % 3]} for n in range(12)]
    flags = ["--prompt", "{s}:", "--label-column", "label", "--holdout", 0.25, "--lr", 1e-2, "--out", tmp_path / "run"]
    sets = ["--eval", f"val={jsonl(rows[:2], 'val.jsonl')}", "--eval", jsonl([{"text": "one"}], "plain.jsonl")]
    assert (
        command("train", "--model", model_folder, "--data", jsonl(rows), *sets, *flags, "--precision", "fp32")[0] == 0
    )
    last = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    assert list(last["val/confusion"]) == list(last["holdout/confusion"]) == ["-1", "0", "1"]
    assert sum(sum(row.values()) for row in last["val/confusion"].values()) == 2

    config = tmp_path / "run" / "config.yaml"
    assert json.loads(command("eval", config, "--json")[1])["plain/loss"] == pytest.approx(last["plain/loss"])
    _, out, _ = command("predict", config, "--data", jsonl([{"s": "1"}], "new.jsonl"))
    assert list(json.loads(out)["probabilities"]) == ["-1", "0", "1"]

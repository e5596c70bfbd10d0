"""Callbacks, functions that are named in YAML, and the metric of several holdouts."""

import copy
import json
from functools import partial

import pytest
import torch
import yaml
from objective_formulas import PAIRS, QUESTIONS, QUIET, dft
from processes import on_ranks
from tiny import tiny_model
from transformers import TrainerCallback
from trials import ROWS, lines_of, stopped_by_one_rank

import steelyard as sy

RUN = {"batch_size": 4, "max_steps": 5, "lr": 1e-2, **QUIET}
EVALS = {"often": {"data": ROWS[:2], "eval_every": 2}, "rarely": {"data": ROWS[2:4], "eval_every": "end"}}


def test_callbacks_see_each_step_and_evaluation_and_leave_no_trace(tokenizer):
    model = tiny_model("gpt2", torch.float32)
    events = []
    plain = sy.train(copy.deepcopy(model), tokenizer, ROWS, **RUN)
    callbacks = [events.append, lambda event: event.model.eval(), lambda _: torch.rand(1), lambda _: 1]
    history = sy.train(model, tokenizer, ROWS, evals=EVALS, callbacks=callbacks, **RUN).history
    assert [f"{event.kind[0]}{event.step}" for event in events] == [
        "e0",
        "s1",
        "s2",
        "e2",
        "s3",
        "s4",
        "e4",
        "s5",
        "e5",
    ]
    assert events[2].metrics | events[3].metrics == history[2]
    assert [line["loss"] for line in history[1:]] == [line["loss"] for line in plain.history]


@pytest.mark.parametrize(("kind", "step"), [("step", 3), ("evaluation", 2), ("evaluation", 0)])
def test_a_callback_ends_the_run_with_every_evaluation_and_file(kind, step, model, tokenizer, tmp_path):
    def stop(event):
        return (event.kind, event.step) == (kind, step)

    result = sy.train(model, tokenizer, ROWS, evals=EVALS, callbacks=[stop], out=tmp_path / "a", **RUN)
    assert lines_of(tmp_path / "a")[-1]["step"] == result.metrics["step"] == step
    assert {"often/loss", "rarely/loss"} <= result.metrics.keys()
    assert all(map(torch.equal, sy.load(tmp_path / "a" / "model")[0].parameters(), model.parameters()))
    assert (tmp_path / "a" / "report.html").exists()


def test_the_last_evaluation_of_a_stopped_run_counts_for_the_best_model(model, tokenizer, tmp_path):
    settings = {"evals": EVALS, "best_metric": "rarely/loss", "out": tmp_path / "a", **RUN}
    result = sy.train(
        model, tokenizer, ROWS, callbacks=lambda event: (event.kind, event.step) == ("evaluation", 4), **settings
    )
    assert result.best_step == 4


def test_a_resume_tells_one_partial_from_another(model, tokenizer, tmp_path):
    def scaled(targets, by):
        return by * dft(targets)

    settings = {"out": tmp_path / "a", "resume": True, "callbacks": lambda event: True, **RUN}
    sy.train(model, tokenizer, ROWS, objective=partial(scaled, by=1), **settings)
    with pytest.raises(sy.SteelyardError, match=r"scaled\(by=1\)' and is"):
        sy.train(model, tokenizer, ROWS, objective=partial(scaled, by=2), **settings)


@pytest.mark.slow
def test_one_ranks_callback_stops_all():
    assert on_ranks(2, stopped_by_one_rank) == [2, 2]


def test_a_callback_that_fails_loses_nothing(model, tokenizer, tmp_path):
    expected = sy.train(copy.deepcopy(model), tokenizer, ROWS, objective=dft, **RUN).metrics["loss"]
    settings = {"objective": dft, "out": tmp_path / "a", "resume": True, **RUN}
    with pytest.raises(ZeroDivisionError):
        sy.train(model, tokenizer, ROWS, callbacks=lambda event: 1 / (3 - event.step), **settings)
    with pytest.raises(sy.SteelyardError, match="objective was 'objective_formulas:dft' and is 'weighted'"):
        sy.train(model, tokenizer, ROWS, **settings | {"objective": "weighted"})
    assert sy.train(model, tokenizer, ROWS, **settings).metrics["loss"] == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"callbacks": [TrainerCallback()]}, "Give it to WeightedTrainer"),
        ({"callbacks": [lambda step, metrics: None]}, r"must be a function of \(event\)"),
        ({"objective": "nowhere.py:dft"}, "there is no file nowhere.py"),
        ({"objective": "objective_formulas:dtf"}, "Did you mean 'dft'"),
        ({"evals": {"a": ROWS}, "metrics": lambda texts: 0}, r"must be a function of \(predictions, references\)"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_before_training(settings, message, model, tokenizer):
    with pytest.raises(sy.SteelyardError, match=message):
        sy.train(model, tokenizer, ROWS, **settings, **QUIET)


FUNCTIONS = """
from beside_mine import LAST_STEP

def _log_ratios(targets):
    return targets.logprobs - targets.reference_logprobs

def gain(targets):
    return 2 - targets.weights * _log_ratios(targets)

def rows(predictions, references):
    return len(predictions)

def stop(event):
    return event.step == LAST_STEP
"""


def test_functions_are_named_from_yaml(command, model_folder, jsonl, tmp_path):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    (tmp_path / "beside_mine.py").write_text("LAST_STEP = 2")
    evals = {"val": {"data": jsonl(PAIRS[:3]), "metrics": "chrf,mine.py:rows", "max_new_tokens": 2}}
    settings = {"model": model_folder, "data": jsonl(ROWS, "train.jsonl"), "evals": evals, "out": str(tmp_path / "a")}
    settings |= {"objective": "mine.py:gain", "callbacks": ["mine.py:stop"], "divide_by": "tokens", **RUN}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings))
    assert command("train", tmp_path / "run.yaml")[0] == 0
    lines = lines_of(tmp_path / "a")
    assert (lines[1]["loss"], lines[-1]["step"], lines[-1]["val/rows"]) == (pytest.approx(2), 2, 3)

    status, _, errors = command("train", tmp_path / "a" / "config.yaml", "--resume")
    assert (status, lines_of(tmp_path / "a")[-1]["step"]) == (0, 5)
    assert f"names code, which will be run: {tmp_path}/mine.py:rows" in errors
    assert json.loads(command("eval", tmp_path / "a" / "config.yaml", "--json")[1])["val/rows"] == 3


@pytest.mark.parametrize(("objective", "rows"), [("dpo", PAIRS), ("kto", PAIRS), ("choices", QUESTIONS)])
@pytest.mark.partly_slow(quick=1)
def test_the_commands_take_each_objective(objective, rows, command, model_folder, jsonl, tmp_path):
    given = ("--model", model_folder, "--data", jsonl(rows), "--objective", objective, "--anchor", 0.1, "--lora", 2)
    assert json.loads(command("plan", *given, "--gpu-memory", 16, "--json")[1])["steps"] == 1
    assert command("inspect", *given)[0] == 0
    status, _, errors = command("train", *given, "--holdout", 0.3, "--keep-best", "--out", tmp_path / "a")
    assert status == 0
    assert f"highest holdout/{'acc' if objective == 'choices' else 'reward_acc'}" in errors


def test_several_holdouts_have_a_combined_metric_that_picks_the_best_model(model, tokenizer, tmp_path):
    sets = {"a": [{"text": f"one {n}"} for n in range(10)], "b": [{"text": f"the cat is {n}"} for n in range(10)]}
    settings = {"holdout": 0.2, "shares": {"a": 1, "b": 3}, "keep_best": True, "save_every": 5, "eval_every": 1}
    result = sy.train(model, tokenizer, sets, out=tmp_path / "a", **settings, **RUN)
    for line in result.history:
        assert line["holdout/loss"] == pytest.approx((line["a-holdout/loss"] + 3 * line["b-holdout/loss"]) / 4)
    state = json.loads((tmp_path / "a/checkpoints/step-000005/state.json").read_text())
    assert state["watch"]["metric"] == "holdout/positive_loss"
    assert result.best_step == min(result.history, key=lambda line: line["holdout/loss"])["step"]

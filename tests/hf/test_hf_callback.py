"""EvalCallback, in trainers that know nothing of Steelyard."""

import copy
import json

import pytest
import torch
from datasets import Dataset
from hf_ranks import QUIZ, TEXTS, arguments, logged, model_and_tokenizer
from tiny import tiny_model
from transformers import (
    DataCollatorForSeq2Seq,
    EarlyStoppingCallback,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainerCallback,
)
from transformers.integrations.integration_utils import rewrite_logs
from trl import SFTConfig, SFTTrainer

import steelyard as sy
from steelyard.hf import EvalCallback, WeightedTrainer

ROWS = [{"input_ids": [n, 5, 6, 7], "labels": [n, 5, 6, 7]} for n in range(10, 16)]  # three steps an epoch
PAIRS = [{"prompt": "the cat sat " * n, "completion": "a cat"} for n in (1, 2, 3)]


class Tracker(TrainerCallback):
    """Names metrics as the callbacks of W&B and TensorBoard do."""

    def __init__(self):
        self.points = {}

    def on_log(self, args, state, control, logs, **kwargs):
        self.points |= {(name, state.global_step): value for name, value in rewrite_logs(logs).items()}


def stock(folder, eval_dataset=None, callbacks=None, **changes):
    model, tokenizer = model_and_tokenizer("llama")
    given = {"train_dataset": ROWS, "eval_dataset": eval_dataset, "callbacks": callbacks}
    tokenizer.pad_token = tokenizer.eos_token
    return Trainer(model, arguments(folder, **changes), processing_class=tokenizer, **given)


def scripted(trainer, scores):
    return lambda *_: scores[trainer.state.global_step]


def build(kind, folder):
    if kind is Seq2SeqTrainer:
        model = tiny_model("t5", torch.float32)
        tokenizer = model_and_tokenizer("t5")[1]
        tokenizer.pad_token = tokenizer.eos_token
        args = arguments(folder, Seq2SeqTrainingArguments, eval_strategy="epoch", predict_with_generate=True)
        given = {"train_dataset": ROWS, "eval_dataset": ROWS[:1], "processing_class": tokenizer}
        trainer = kind(model, args, DataCollatorForSeq2Seq(tokenizer), **given)
        return trainer, {"val": PAIRS, "gen": {"data": PAIRS, "metrics": "chrf", "max_new_tokens": 3, "num_beams": 2}}
    model = tiny_model(dtype=torch.float32, attention_dropout=0.2)
    tokenizer = model_and_tokenizer("llama")[1]
    tokenizer.pad_token = tokenizer.eos_token
    args = arguments(folder, SFTConfig) if kind is SFTTrainer else arguments(folder)
    data = ROWS if kind is Trainer else Dataset.from_list(TEXTS[:6])
    return kind(model, args, train_dataset=data, processing_class=tokenizer), {"val": TEXTS, "quiz": QUIZ}


@pytest.mark.parametrize("kind", [Trainer, Seq2SeqTrainer, SFTTrainer, WeightedTrainer])
@pytest.mark.partly_slow(quick=2)
def test_metrics_reach_the_log_and_the_trackers_and_leave_no_trace(kind, tmp_path, caplog):
    untrained = build(kind, tmp_path)[0].model
    plain = build(kind, tmp_path)[0]
    plain.train()
    trainer, evals = build(kind, tmp_path)
    tracker = Tracker()
    trainer.add_callback(EvalCallback(trainer, evals))
    trainer.add_callback(tracker)
    trainer.train()
    for step, model in ((0, untrained), (3, trainer.model)):
        for name, value in sy.evaluate(model, trainer.processing_class, evals).items():
            assert logged(trainer, f"eval_{name}")[step] == tracker.points[f"eval/{name}", step] == pytest.approx(value)
    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    assert [line for line in trainer.state.log_history if "loss" in line] == [
        line for line in plain.state.log_history if "loss" in line
    ]
    assert trainer.evaluate()["eval_val/loss"] == pytest.approx(tracker.points["eval/val/loss", 3])
    assert "slower" not in caplog.text and "more memory" not in caplog.text


@pytest.mark.parametrize(
    ("changes", "followed"),
    [
        ({}, [0, 3, 6, 7]),
        ({"eval_strategy": "steps", "eval_steps": 4, "eval_dataset": ROWS, "eval_on_start": True}, [0, 3, 4, 6, 7]),
        ({"eval_strategy": "epoch", "eval_dataset": {"a": ROWS, "b": ROWS}}, [0, 3, 6, 7]),
    ],
)
@pytest.mark.partly_slow(quick=1)
def test_each_set_is_evaluated_once_when_it_is_due(changes, followed, tmp_path):
    trainer = stock(tmp_path, max_steps=7, **changes)
    periods = {"two": 2, "epoch": "epoch", "end": "end"}
    evals = {name: {"data": QUIZ, "eval_every": every} for name, every in periods.items()}
    trainer.add_callback(EvalCallback(trainer, evals | {"usual": QUIZ}))
    trainer.train()
    for name, steps in {"two": [0, 2, 4, 6, 7], "epoch": [0, 3, 6, 7], "end": [0, 7], "usual": followed}.items():
        assert [line["step"] for line in trainer.state.log_history if f"eval_{name}/acc" in line] == steps
    assert list(logged(trainer)) == [1, 2, 3, 4, 5, 6, 7]
    rows = map(json.loads, (tmp_path / "_evals" / "two" / "step-000004.jsonl").read_text().splitlines())
    assert [len(row["choice_logliks"]) for row in rows] == [2] * len(QUIZ)


@pytest.mark.parametrize("eval_dataset", [{}, ROWS, {"a": ROWS, "b": ROWS}], ids=["none", "one", "two"])
@pytest.mark.partly_slow(quick=1)
def test_a_metric_selects_the_best_model_and_stops_early(eval_dataset, tmp_path):
    changes = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "max_steps": 9}
    changes |= {"load_best_model_at_end": True, "metric_for_best_model": "mine/score"}
    trainer = stock(tmp_path, eval_dataset, [EarlyStoppingCallback(2)], **changes)
    evals = {"mine": scripted(trainer, [0, 1, 3, 2, 2, 9]), "val": TEXTS, "last": {"data": TEXTS, "eval_every": "end"}}
    trainer.add_callback(EvalCallback(trainer, evals))
    trainer.train()
    assert (trainer.state.global_step, trainer.state.best_global_step) == (4, 2)
    losses = logged(trainer, "eval_val/loss")
    assert logged(trainer, "eval_last/loss") == {0: losses[0], 4: losses[4]}
    assert trainer.evaluate()["eval_val/loss"] == losses[2] != losses[4]


def test_the_best_model_of_a_trainer_that_never_evaluates(tmp_path):
    trainer = stock(tmp_path, save_strategy="best", load_best_model_at_end=True, metric_for_best_model="mine/score")
    trainer.add_callback(EvalCallback(trainer, {"val": TEXTS}, eval_every=1))
    trainer.add_callback(EvalCallback(trainer, {"mine": scripted(trainer, [0, 1, 3, 2])}, eval_every=1))
    trainer.train()
    losses = logged(trainer, "eval_val/loss")
    assert trainer.evaluate()["eval_val/loss"] == losses[2] != losses[3]


def test_an_sft_trainer_without_a_set_of_its_own_stops_early(model, tokenizer, tmp_path):
    args = arguments(tmp_path, SFTConfig, eval_strategy="steps", eval_steps=1, metric_for_best_model="mine/score")
    data = {"train_dataset": Dataset.from_list(TEXTS), "eval_dataset": {}, "processing_class": tokenizer}
    trainer = SFTTrainer(model, args, callbacks=[EarlyStoppingCallback(1)], **data)
    trainer.add_callback(EvalCallback(trainer, {"mine": scripted(trainer, [0, 2, 1, 9])}))
    trainer.train()
    assert (trainer.state.global_step, trainer.state.best_metric) == (2, 2)


def test_bf16_keeps_the_fast_paths(tmp_path, caplog):
    trainer = stock(tmp_path, bf16=True)
    expected = sy.evaluate(copy.deepcopy(trainer.model), trainer.processing_class, {"val": TEXTS}, precision="bf16")
    trainer.add_callback(EvalCallback(trainer, {"val": TEXTS}))
    trainer.train()
    assert logged(trainer, "eval_val/loss")[0] == expected["val/loss"]
    assert "LlamaForCausalLM" not in caplog.text


def test_another_data_set_and_other_trainers_are_left_alone(tmp_path):
    trainer = stock(tmp_path, ROWS)
    evaluate = Trainer.evaluate
    trainer.add_callback(EvalCallback(trainer, {"quiz": QUIZ}))
    assert {"eval_loss", "eval_quiz/acc"} <= set(trainer.evaluate())
    assert "eval_quiz/acc" not in trainer.evaluate(ROWS)
    trainer.remove_callback(EvalCallback)
    assert "eval_quiz/acc" not in trainer.evaluate()
    assert Trainer.evaluate is evaluate


def test_mistakes_are_refused_before_training(tmp_path):
    trainer = stock(tmp_path, metric_for_best_model="quiz/accc")
    with pytest.raises(sy.SteelyardError, match="Give the trainer first"):
        EvalCallback(trainer.model, {"quiz": QUIZ})
    with pytest.raises(sy.SteelyardError, match="Did you mean 'eval_every'"):
        EvalCallback(trainer, {"quiz": QUIZ}, eval_evry=2)
    trainer.add_callback(EvalCallback(trainer, {"quiz": QUIZ}))
    with pytest.raises(sy.SteelyardError, match="Did you mean 'quiz/acc'"):
        trainer.train()
    assert trainer.state.global_step == 0
    trainer.is_deepspeed_enabled = True
    with pytest.raises(sy.SteelyardError, match=r"DeepSpeed.*sy\.train"):
        EvalCallback(trainer, {"quiz": QUIZ})


def test_it_inherits_the_trainers_templates_and_evaluates_the_training_set(model, tokenizer, tmp_path):
    rows = [{"q": "the cat" + " is" * n, "a": " good" * n, "b": " bad"} for n in (1, 2, 3)]
    templates = {"prompt": "{q}", "completion": "{a}", "weight_rules": "good=3"}
    trainer = WeightedTrainer(model, arguments(tmp_path), None, rows, None, tokenizer, **templates)
    trainer.add_callback(EvalCallback(trainer, {"val": rows[:2], "quiz": QUIZ}, eval_train=True))
    trainer.add_callback(EvalCallback(trainer, {"other": rows}, completion="{b}"))
    evals = {"val": rows[:2], "quiz": QUIZ, "train": rows, "other": {"data": rows, "completion": "{b}"}}
    expected = sy.evaluate(model, tokenizer, evals, **templates)
    actual = trainer.evaluate()
    assert {name: actual[f"eval_{name}"] for name in expected} == pytest.approx(expected)


def test_it_inherits_the_generation_arguments_and_gives_loss_with_rouge(tmp_path, caplog):
    model, tokenizer = model_and_tokenizer("t5")
    rows = [{"prompt": "the cat", "completion": "good"}]
    (example,) = sy.encode(rows, tokenizer, model=model)
    tokenised = [{"input_ids": example.source, "labels": example.tokens}]
    changes = {"generation_max_length": 4, "generation_num_beams": 3, "metric_for_best_model": "val/loss"}
    trainer = Seq2SeqTrainer(
        model, arguments(tmp_path, Seq2SeqTrainingArguments, **changes), None, tokenised, None, tokenizer
    )
    EvalCallback(trainer, {"plain": rows})
    assert "no effect" not in caplog.text
    trainer = Seq2SeqTrainer(model, trainer.args, None, tokenised, None, tokenizer)
    evals = {
        "val": {"data": rows, "metrics": "rouge"},
        "short": {"data": rows, "metrics": "rouge", "max_new_tokens": 1},
    }
    trainer.add_callback(EvalCallback(trainer, evals, eval_train=True))
    metrics = trainer.evaluate()
    assert (metrics["eval_val/output_tokens"], metrics["eval_short/output_tokens"]) == (3, 1)
    assert metrics["eval_val/loss"] == metrics["eval_train/loss"] == pytest.approx(sy.loss(model, [example]).item())
    prediction = json.loads((tmp_path / "_evals" / "val.results.jsonl").read_text())["prediction"]
    assert [prediction] == sy.generate(model, tokenizer, rows, num_beams=3, max_new_tokens=3)


@pytest.mark.parametrize(
    ("changes", "settings", "schedule"),
    [
        ({}, {}, "at step 0, after each epoch and at the end"),
        ({}, {"eval_every": "end"}, "at step 0 and at the end"),
        (
            {"eval_strategy": "steps", "eval_steps": 3},
            {},
            "at step 0, after each epoch, with the trainer's evaluation (every 3 steps) and",
        ),
        ({"eval_strategy": "epoch"}, {"eval_every": 2}, "at step 0, every 2 steps and at the end"),
    ],
)
def test_it_says_when_it_will_run(changes, settings, schedule, model, tokenizer, tmp_path, capsys):
    trainer = WeightedTrainer(model, arguments(tmp_path, **changes), None, TEXTS[:1], {}, tokenizer)
    trainer.add_callback(EvalCallback(trainer, {"quiz": QUIZ}, **settings))
    trainer.train()
    assert f"EvalCallback evaluates quiz {schedule}" in capsys.readouterr().err


def test_a_set_has_the_same_names_and_start_wherever_it_is_evaluated(model, tokenizer, tmp_path):
    settings = {"evals": {"w": TEXTS}, "precision": "fp32", "progress": False}
    loop = sy.train(copy.deepcopy(model), tokenizer, TEXTS[:2], **settings).history[0]
    expected = {name.removeprefix("w/"): value for name, value in loop.items() if name.startswith("w/")}
    args = arguments(tmp_path, eval_strategy="steps", eval_steps=2, metric_for_best_model="eval_w_perplexity")
    trainer = WeightedTrainer(model, args, None, TEXTS[:6], {"w": TEXTS, "both": TEXTS}, tokenizer)
    trainer.add_callback(EvalCallback(trainer, {"v": TEXTS, "both": TEXTS[:1]}))
    trainer.train()
    start = {name: value for line in trainer.state.log_history if line["step"] == 0 for name, value in line.items()}
    for prefix in ("eval_v", "eval_w"):
        actual = {name.removeprefix(f"{prefix}/"): value for name, value in start.items() if name.startswith(prefix)}
        assert actual | {"seconds": 0} == pytest.approx(expected | {"seconds": 0})
        assert actual["seconds"] > 0
    assert start["eval_both_loss"] == start["eval_w/loss"] != start["eval_both/loss"]
    assert list(logged(trainer, "eval_w/loss")) == [0, 2, 3]
    metrics = trainer.evaluate()
    assert metrics["eval_w_loss"] == metrics["eval_w/loss"]
    assert trainer.state.best_metric == min(logged(trainer, "eval_w/perplexity").values())
    assert "epoch" in trainer.evaluate({"other": TEXTS})
    assert list(logged(trainer, "eval_other/loss")) == [3]


@pytest.mark.parametrize(("changes", "steps"), [({}, [0, 2, 3]), ({"eval_delay": 3}, [3])])
def test_a_weighted_trainer_evaluates_at_step_0_unless_delayed(changes, steps, model, tokenizer, tmp_path):
    args = arguments(tmp_path, eval_strategy="steps", eval_steps=2, save_strategy="steps", save_steps=2, **changes)
    trainer = WeightedTrainer(model, args, None, TEXTS[:6], TEXTS[:1], tokenizer)
    for resume in (None, str(tmp_path / "checkpoint-2")):
        trainer.train(resume)
        assert [line["step"] for line in trainer.state.log_history if "eval_loss" in line] == steps
    assert not args.eval_on_start


def test_a_plain_trainers_own_set_gets_a_start_that_changes_no_dropout(tokenizer, tmp_path):
    runs = []
    for has_callback in (False, True):
        args = arguments(tmp_path, eval_strategy="steps", eval_steps=2)
        model = tiny_model(dtype=torch.float32, attention_dropout=0.2)
        tokenizer.pad_token = tokenizer.eos_token
        runs.append(Trainer(model, args, None, ROWS, ROWS, tokenizer))
        if has_callback:
            runs[-1].add_callback(EvalCallback(runs[-1], {"quiz": QUIZ}))
        runs[-1].train()
    assert list(logged(runs[1], "eval_loss")) == [0, 2, 3]
    assert logged(runs[1]) == logged(runs[0])


def test_a_second_callback_replaces_the_sets_of_the_same_name(tmp_path):
    trainer = stock(tmp_path)
    calls = []
    first = EvalCallback(trainer, {"mine": lambda *_: calls.append("first") or 1, "quiz": QUIZ})
    second = EvalCallback(trainer, {"mine": lambda *_: calls.append("second") or 2})
    for callback in (first, second, second):
        trainer.add_callback(callback)
    trainer.train()
    assert calls == ["second", "second"]
    for name in ("eval_mine/score", "eval_quiz/acc"):
        assert [line["step"] for line in trainer.state.log_history if name in line] == [0, 3]
    trainer.remove_callback(first)
    metrics = trainer.evaluate()
    assert (metrics["eval_mine/score"], "eval_quiz/acc" in metrics) == (2, False)
    with pytest.raises(sy.SteelyardError, match="made for another trainer"):
        stock(tmp_path, callbacks=[first]).train()


@pytest.mark.parametrize(
    ("metric", "eval_dataset", "logged_as"),
    [
        ("perplexity", TEXTS, "eval_perplexity"),
        ("v/bits_per_byte", {}, "eval_v/bits_per_byte"),
        (None, {}, "eval_v/positive_loss"),
    ],
)
def test_the_best_model_has_the_lowest_value(metric, eval_dataset, logged_as, model, tokenizer, tmp_path):
    changes = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    args = arguments(tmp_path, load_best_model_at_end=True, metric_for_best_model=metric, **changes)
    trainer = WeightedTrainer(model, args, None, TEXTS[:4], eval_dataset, tokenizer)
    trainer.add_callback(EvalCallback(trainer, {"v": TEXTS}))
    trainer.train()
    values = logged(trainer, logged_as)
    assert trainer.evaluate()[logged_as] == trainer.state.best_metric == values[2] < values[1]
    assert args.metric_for_best_model == (metric or "loss")


@pytest.mark.parametrize(
    ("metric", "given", "is_greater", "warns"),
    [
        ("errors/loss/topic=a", None, False, False),
        ("errors/acc", None, True, False),
        ("errors/acc", False, False, False),
        ("errors/loss", True, True, False),
        ("errors/wer", None, False, True),
        ("wer", None, True, False),  # the trainer's own, from compute_metrics
    ],
)
def test_the_direction_is_that_of_train_unless_the_user_chose(metric, given, is_greater, warns, tmp_path, warned):
    trainer = stock(tmp_path, metric_for_best_model=metric, greater_is_better=given)
    EvalCallback(trainer, {"errors": lambda *_: 0})
    assert (trainer.args.greater_is_better, bool(warned)) == (is_greater, warns)


def test_a_set_that_names_its_answer_inherits_no_other(model, tokenizer, tmp_path):
    rows = [{"q": "one", "label": "yes", "y": "good"}, {"q": "two", "label": "no", "y": "bad"}]
    trainer = WeightedTrainer(
        model, arguments(tmp_path), None, rows, None, tokenizer, prompt="{q}", label_column="label"
    )
    evals = {"text": {"data": rows, "completion": " {y}"}, "other": {"data": rows, "label_column": "y"}}
    trainer.add_callback(EvalCallback(trainer, evals))
    expected = sy.evaluate(model, tokenizer, evals, prompt="{q}")
    actual = trainer.evaluate()
    assert [actual["eval_text/loss"], actual["eval_other/nll"]] == [expected["text/loss"], expected["other/nll"]]

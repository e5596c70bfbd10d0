"""The mixin on TRL's SFTTrainer, held against the dense loss and against TRL itself."""

import copy

import pytest
import torch
from datasets import Dataset
from hf_ranks import QUIZ, TEXTS, Gradients, arguments, assert_steps, in_steps, logged, steps_without_updates
from peft import LoraConfig, PeftModel
from tiny import assert_same_gradients, dense_loss, tiny_model
from transformers import AutoModelForCausalLM, TrainingArguments
from trl import SFTConfig, SFTTrainer

import steelyard as sy
from steelyard.hf import EvalCallback, WeightedLossMixin, WeightedTrainer


class Mine(WeightedLossMixin, SFTTrainer):
    pass


PIECES = [
    {"pieces": [{"text": "the cat", "weight": 0.0}, {"text": " sat" * n, "weight": 3.0}, {"text": ".", "weight": 1.0}]}
    for n in (1, 2, 3)
]
PAIRS = [{"prompt": "the cat" + " is" * n, "completion": " good" * n} for n in (1, 2, 3)]
CHATS = [
    {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "the cat" * n}]}
    for n in (1, 2, 3)
]
QA = [{"q": "the cat", "a": "sat " * n + "down", "weight": float(n)} for n in (1, 2, 3)]
FORMATS = {
    "pieces": PIECES,
    "completion": PAIRS,
    "chat": CHATS,
    "negative": [{"text": "the cat sat", "negative": False}, {"text": "the cat is bad", "negative": True}],
    "preference": [{"prompt": "the cat is", "chosen": " good", "rejected": " bad"}],
    "alpaca": [{"instruction": "say one", "input": "", "output": "one"}],
    "sharegpt": [{"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "one"}]}],
    "tokens": [{"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]}],
}


def sft_steps(folder, model, tokenizer, rows, changes=(), kind=Mine, **settings):
    data = Dataset.from_list(rows) if isinstance(rows, list) else rows
    return steps_without_updates(folder, model, tokenizer, data, {"kind": SFTConfig, **dict(changes)}, settings, kind)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.partly_slow(quick=3)
def test_every_format_keeps_its_weights(name, model, tokenizer, tmp_path):
    examples = sy.encode(FORMATS[name], tokenizer)
    dense_model = copy.deepcopy(model)
    changes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    steps = sft_steps(tmp_path, model, tokenizer, FORMATS[name], changes, negatives="tokens")
    assert_steps(steps, dense_model, in_steps(examples, 2))


def test_a_wholly_bad_row_is_pushed_down_as_a_whole_by_default(model, tokenizer, tmp_path):
    examples = sy.encode(FORMATS["negative"], tokenizer)
    same_model = copy.deepcopy(model)
    steps = sft_steps(tmp_path, model, tokenizer, FORMATS["negative"], {"per_device_train_batch_size": 2})
    assert_steps(steps, same_model, [examples], lambda model, step: sy.loss(model, step, negatives="rows"))


@pytest.mark.parametrize(
    ("rows", "changes", "given"),
    [
        (PAIRS, {}, {}),
        (PAIRS, {"completion_only_loss": False}, {}),
        (PAIRS, {"loss_type": "dft"}, {}),
        (TEXTS, {"max_length": 6}, {}),
        # trl 0.29 adds an EOS only to the column text.
        ([{"body": row["text"] + "</s>"} for row in TEXTS], {"dataset_text_field": "body"}, {}),
        ([{"instruction": "a", "output": "b", **row} for row in TEXTS], {}, {}),
        (
            [{"instruction": "the cat", "output": "sat"}],
            {},
            {"formatting_func": "{0[instruction]}: {0[output]}".format},
        ),
    ],
)
@pytest.mark.partly_slow(quick=3)
def test_with_weights_of_1_it_takes_trls_steps(rows, changes, given, model, tokenizer, tmp_path):
    theirs = sft_steps(tmp_path, copy.deepcopy(model), tokenizer, rows, changes, SFTTrainer, **given)
    ours = sft_steps(tmp_path, model, tokenizer, rows, changes, **given)
    assert ours[0] == pytest.approx(theirs[0], rel=1e-5)
    for actual, expected in zip(ours[1], theirs[1], strict=True):
        assert_same_gradients(actual, expected, 1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda row: f"{row['q']} {row['a']}",
        lambda row: {"text": f"{row['q']} {row['a']}"},
        lambda row: [f"{row['q']} {row['a']}"],
        lambda rows: [f"{q} {a}" for q, a in zip(rows["q"], rows["a"], strict=False)],
        lambda rows: [f"{rows['q'][i]} {rows['a'][i]}" for i in range(len(rows["weight"]))],
    ],
)
@pytest.mark.partly_slow(quick=2)
def test_a_formatting_func_keeps_the_rows_weights_and_serves_evaluation(function, model, tokenizer, tmp_path):
    examples = sy.encode([{"text": f"{row['q']} {row['a']}", "weight": row["weight"]} for row in QA], tokenizer)
    seen = Gradients()
    args = arguments(tmp_path, SFTConfig, learning_rate=0.0, max_grad_norm=0.0)
    trainer = Mine(model, args, None, QA, QA, tokenizer, callbacks=[seen], formatting_func=function)
    trainer.add_callback(EvalCallback(trainer, {"val": QA, "quiz": QUIZ}))
    trainer.train()
    assert_steps((list(logged(trainer).values()), seen.steps), model, in_steps(examples, 2))
    metrics = trainer.evaluate()
    expected = pytest.approx(dense_loss(model, examples).item(), rel=1e-5)
    assert metrics["eval_loss"] == metrics["eval_val/loss"] == expected
    assert trainer.evaluate(Dataset.from_list(QA))["eval_loss"] == expected
    assert metrics["eval_quiz/acc"] == sy.evaluate(model, tokenizer, {"quiz": QUIZ})["quiz/acc"]


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda row: row["z"], "row 0: formatting_func needs the column 'z'"), (len, "gave 3. Return a string")],
)
def test_a_bad_formatting_func_is_named(function, message, model, tokenizer, tmp_path):
    with pytest.raises(sy.SteelyardError, match=message):
        sft_steps(tmp_path, model, tokenizer, QA, formatting_func=function)


@pytest.mark.parametrize(("kind", "config"), [(Mine, SFTConfig), (Mine, TrainingArguments), (WeightedTrainer, None)])
def test_a_name_and_a_peft_config_give_an_adapter_that_reloads(kind, config, model_folder, jsonl, tmp_path):
    args = arguments(tmp_path, config or TrainingArguments)
    trainer = kind(model_folder, args, train_dataset=jsonl(PIECES), peft_config=LoraConfig(r=2, task_type="CAUSAL_LM"))
    trainer.train()
    trainer.save_model(str(tmp_path / "final"))
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    tokens = torch.tensor([[5, 6, 7]])
    before = base(tokens).logits
    after = trainer.model.eval()(tokens).logits
    assert not torch.allclose(before, after, atol=1e-4)
    torch.testing.assert_close(PeftModel.from_pretrained(base, tmp_path / "final")(tokens).logits, after)


def test_what_differs_from_trl_is_said(model, tokenizer, tmp_path, caplog):
    agreed = {"assistant_only_loss": True, "padding_free": True}
    expected = sft_steps(tmp_path, model, tokenizer, CHATS, agreed)[0]
    assert not [record for record in caplog.records if record.name == "steelyard"]
    assert sft_steps(tmp_path, model, tokenizer, CHATS, {"packing": True})[0] == expected
    assert "the batch size counts rows" in caplog.text
    assert "Only the assistant's turns are trained" in caplog.text


def test_the_trainers_own_settings_come_before_the_config(model, tokenizer, tmp_path):
    actual = sft_steps(tmp_path, model, tokenizer, TEXTS[:2], {"max_length": 4}, max_length=64)
    assert_steps(actual, model, [sy.encode(TEXTS[:2], tokenizer)])


def test_trls_default_length_cuts_nothing(tokenizer, tmp_path, warned, capsys):
    model = tiny_model(dtype=torch.float32, max_position_embeddings=2048)
    rows = [{"prompt": " cat" * 1100, "completion": " sat"}]
    examples = sy.encode(rows, tokenizer)
    assert SFTConfig.max_length < len(examples[0].tokens) < 2048
    trainer = Mine(model, arguments(tmp_path, SFTConfig), None, rows, rows, tokenizer)
    assert trainer.train().training_loss == pytest.approx(
        dense_loss(tiny_model(max_position_embeddings=2048), examples).item(), rel=1e-5
    )
    assert warned == []
    assert "give max_length=1024 to the trainer itself" in capsys.readouterr().err
    limited = Mine(model, arguments(tmp_path, SFTConfig), None, rows, None, tokenizer, max_length=1024)
    assert limited.train_dataset[0]["examples"] == list(sy.encode(rows, tokenizer, max_length=1024))


def test_a_subclass_in_between_sees_the_rows(model, tokenizer, tmp_path):
    class Filtered(SFTTrainer):
        def __init__(self, *args, train_dataset, **kwargs):
            super().__init__(*args, train_dataset=train_dataset.select([2]), **kwargs)

    actual = sft_steps(tmp_path, model, tokenizer, PIECES, kind=type("Both", (WeightedLossMixin, Filtered), {}))
    assert_steps(actual, model, [sy.encode(PIECES[2:], tokenizer)])


@pytest.mark.parametrize(
    ("changes", "given", "message"),
    [
        ({"dataset_text_field": "bodyy"}, {}, "no column 'bodyy'"),
        ({}, {"formatting_func": str, "completion": "{text}"}, "Leave one of them out"),
        ({}, {"formatting_func": "{0[text]}".format, "eval_dataset": PAIRS}, "needs the column 'text'"),
        ({}, {"dataset_text_field": "text"}, "Set dataset_text_field in the SFTConfig"),
    ],
)
def test_no_way_of_making_text_is_ignored(changes, given, message, model, tokenizer, tmp_path):
    with pytest.raises(sy.SteelyardError, match=message):
        sft_steps(tmp_path, model, tokenizer, TEXTS, changes, **given)


def test_a_formatting_func_may_make_text_of_choices(model, tokenizer, tmp_path):
    trainer = Mine(model, arguments(tmp_path), None, QUIZ, QUIZ, tokenizer, formatting_func="{0[query]}".format)
    expected = sy.evaluate(model, tokenizer, {"a": [{"text": row["query"]} for row in QUIZ]})["a/loss"]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected)


def test_eval_train_takes_trls_packed_blocks_apart(model, tokenizer, tmp_path):
    args = arguments(tmp_path, SFTConfig, packing=True)
    trainer = SFTTrainer(model, args, train_dataset=Dataset.from_list(TEXTS), processing_class=tokenizer)
    trainer.add_callback(EvalCallback(trainer, {"val": TEXTS}, eval_train=True))
    metrics = trainer.evaluate()
    assert len(trainer.train_dataset) == 1
    assert metrics["eval_train/loss"] == pytest.approx(metrics["eval_val/loss"], rel=1e-5)

"""The weighted trainer, held against the loop, the dense loss and a stock Trainer."""

import copy
import inspect
import types

import pytest
import torch
from datasets import Dataset
from hf_ranks import (
    QUIZ,
    TEXTS,
    Gradients,
    arguments,
    assert_steps,
    contests,
    evaluation_on_ranks,
    examples_for,
    in_steps,
    logged,
    model_and_tokenizer,
    steps_on_ranks,
    steps_without_updates,
)
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from processes import on_ranks
from tiny import assert_same_gradients, dense_loss, gradients, random_examples, tiny_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainingArguments,
)
from trl import DPOTrainer, SFTConfig

import steelyard as sy
from steelyard import hf
from steelyard.hf import WeightedLossMixin, WeightedTrainer
from steelyard.hf.arguments import TrainerSettings
from steelyard.settings.data import DataSettings
from steelyard.settings.evaluation import ChoiceSettings

# transformers renamed it between the supported versions.
CHECKPOINTING = "gradient_checkpointing"
if hasattr(TrainingArguments, "activation_checkpointing"):
    CHECKPOINTING = "activation_checkpointing"
STREAM = Dataset.from_list(TEXTS).to_iterable_dataset()


def contrast(model, examples):
    return sy.loss(model, examples, negatives="contrast")


def by_prompts(examples, size):
    half = len(examples) // 2
    return [a + b for a, b in zip(in_steps(examples[:half], size), in_steps(examples[half:], size), strict=True)]


def test_public_names_and_their_parameters():
    assert hf.__all__ == ["EvalCallback", "WeightedLossMixin", "WeightedTrainer"]
    assert list(inspect.signature(hf.EvalCallback).parameters) == ["trainer", "evals", "settings"]
    others = {"negatives", "negative_strength", "divide_by", "micro_batch_tokens", "fast_paths"}
    others |= {"teacher", "top_logprobs", "keep_tokens"}
    others |= {"objective", "beta", "sft_weight", "anchor", "reference_model", *ChoiceSettings.model_fields}
    assert set(TrainerSettings.model_fields) == set(DataSettings.model_fields) | others
    assert not set(TrainerSettings.model_fields) & set(inspect.signature(Trainer).parameters)
    defined = {name for part in WeightedLossMixin.__mro__[:-1] for name in vars(part)}
    assert {name for name in defined if not name.startswith("_")} <= set(vars(Trainer))
    private = {name for name in defined if name.startswith("_") and not name.startswith("__")}
    assert private.isdisjoint(dir(Trainer))


@pytest.mark.parametrize(
    ("family", "batch", "accumulation", "settings"),
    [
        ("llama", 4, 1, {}),
        ("llama", 2, 2, {"micro_batch_tokens": 16}),
        ("llama", 1, 4, {"negatives": "rows", "negative_strength": 0.5}),
        ("llama", 2, 2, {"divide_by": "tokens"}),
        ("t5", 1, 4, {}),
        ("led", 2, 2, {}),
    ],
)
@pytest.mark.partly_slow(quick=3)
def test_the_trainer_and_the_loop_take_the_same_steps(family, batch, accumulation, settings, tmp_path):
    model, tokenizer = model_and_tokenizer(family)
    examples = examples_for(family, 11)
    loop = sy.train(
        copy.deepcopy(model),
        tokenizer,
        examples,
        **{"lr": 1e-2, "schedule": "constant", "warmup": 0, "shuffle": False, "batch_size": 4, "precision": "fp32"},
        **settings,
    )
    args = arguments(tmp_path, per_device_train_batch_size=batch, gradient_accumulation_steps=accumulation)
    trainer = WeightedTrainer(model=model, args=args, train_dataset=examples, processing_class=tokenizer, **settings)
    trainer.train()
    for name in ("loss", "grad_norm"):
        assert logged(trainer, name) == pytest.approx({line["step"]: line[name] for line in loop.history}, rel=1e-4)
    # Adam blows up the rounding of gradients that are zero in theory, so the weights are compared by their effect.
    assert sy.loss(model.eval(), examples).item() == pytest.approx(sy.loss(loop.model, examples).item(), rel=1e-4)


@pytest.mark.parametrize("sampling", ["random", "group_by_length"])
def test_with_all_weights_1_it_is_a_stock_trainer(sampling, tmp_path):
    model, tokenizer = model_and_tokenizer("llama")
    examples = random_examples(2, 11, weights=(1,))
    tokenizer.pad_token = tokenizer.eos_token
    rows = [{"input_ids": example.tokens, "labels": example.tokens} for example in examples]
    changes = {"gradient_accumulation_steps": 2, "num_train_epochs": 2, "train_sampling_strategy": sampling}
    changes["include_num_input_tokens_seen"] = "non_padding"
    runs = []
    for kind, own in ((Trainer, {"data_collator": DataCollatorForSeq2Seq(tokenizer)}), (WeightedTrainer, {})):
        args = arguments(tmp_path, optim="sgd", learning_rate=0.1, **changes)
        runs.append(kind(copy.deepcopy(model), args, train_dataset=rows, processing_class=tokenizer, **own))
        runs[-1].train()
    stock, ours = runs
    assert logged(ours) == pytest.approx(logged(stock), rel=1e-5)
    assert ours.state.num_input_tokens_seen == stock.state.num_input_tokens_seen > 0
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())


def test_two_processes_take_the_step_of_one(tmp_path):
    # With 9 examples the last batch has one, and the second process only repeats. With 11 it has one of its own.
    nine = random_examples(1, 9)
    eleven = random_examples(1, 11)
    pairs = examples_for("t5", 7)
    rivals = contests(5)
    twice = {"gradient_accumulation_steps": 2}
    # transformers 5.17 cannot load an optimizer's state into several CPU processes.
    saving = {"save_strategy": "steps", "save_steps": 1, "save_only_model": True}
    cases = [
        ("llama", nine, twice | {"num_train_epochs": 2}, {"micro_batch_tokens": 30}, None),
        ("llama", nine, {"gradient_accumulation_steps": 3, "train_sampling_strategy": "random"}, {}, None),
        ("llama", eleven, saving | {CHECKPOINTING: True}, {}, None),
        ("llama", eleven, {}, {}, str(tmp_path / "checkpoint-1")),
        ("llama", eleven, {"dataloader_drop_last": True}, {}, None),
        ("llama", eleven, {"per_device_train_batch_size": 4, "accelerator_config": {"split_batches": True}}, {}, None),
        ("t5", pairs, twice | {"per_device_train_batch_size": 1}, {}, None),
        ("llama", rivals, {}, {"negatives": "contrast", "micro_batch_tokens": 8}, None),
        ("one-by-one", rivals, {}, {"negatives": "contrast"}, None),
    ]
    llama = model_and_tokenizer("llama")[0]
    t5 = model_and_tokenizer("t5")[0]
    for results in on_ranks(2, steps_on_ranks, tmp_path, cases):
        split, shuffled, saved, resumed, dropped, halved, seq2seq, *contested = results
        assert_steps(shuffled, llama, [nine])
        assert_steps(split, llama, in_steps(nine, 8) * 2)
        assert_steps(saved, llama, in_steps(eleven, 4))
        assert_steps((resumed[0][1:], resumed[1]), llama, in_steps(eleven, 4)[1:])
        assert_steps(dropped, llama, in_steps(eleven[:8], 4))
        assert_steps(halved, llama, in_steps(eleven, 4))
        assert_steps(seq2seq, t5, in_steps(pairs, 4))
        for own in contested:
            assert_steps(own, llama, by_prompts(rivals, 4), contrast)


def test_two_processes_evaluate_each_row_once(tmp_path):
    model, tokenizer = model_and_tokenizer("llama")
    for metrics, weights in on_ranks(2, evaluation_on_ranks, tmp_path):
        model.load_state_dict(weights)
        alone = sy.evaluate(model, tokenizer, {"a": TEXTS, "b": TEXTS[:1], "quiz": QUIZ})
        assert [metrics[f"eval_{name}"] for name in ("a/loss", "b_loss", "quiz/acc", "rank/score")] == pytest.approx(
            [alone["a/loss"], alone["b/loss"], alone["quiz/acc"], 0], rel=1e-5
        )
    assert len((tmp_path / "_evals" / "quiz" / "step-000002.jsonl").read_text().splitlines()) == len(QUIZ)


def test_a_contrast_keeps_the_answers_to_a_prompt_together(model, tokenizer, tmp_path):
    changes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
    actual = steps_without_updates(tmp_path, model, tokenizer, contests(5), changes, {"negatives": "contrast"})
    assert_steps(actual, model, by_prompts(contests(5), 3), contrast)


@pytest.mark.parametrize("changes", [{}, {"remove_unused_columns": False}, {"dataloader_num_workers": 1}])
def test_no_column_is_lost(changes, model, tokenizer, tmp_path):
    rows = [{"q": "the cat", "a": " sat" * n, "weight": n, "negative": n == 2, "id": n} for n in (1, 2, 3, 0)]
    templates = {"prompt": "{q}", "completion": "{a}."}
    ids = []

    class Mine(WeightedTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            ids.extend(example.meta["id"] for example in inputs["examples"])
            return super().compute_loss(model, inputs, **kwargs)

    actual = steps_without_updates(tmp_path, model, tokenizer, Dataset.from_list(rows), changes, templates, Mine)
    assert_steps(actual, model, in_steps(sy.encode(rows[:3], tokenizer, **templates), 2))
    assert ids == [1, 2, 3]


@pytest.mark.parametrize(("family", "reentrant"), [("llama", False), ("llama", True), ("t5", False)])
@pytest.mark.partly_slow(quick=1)
def test_an_adapter_with_activation_checkpointing(family, reentrant, tmp_path):
    base, tokenizer = model_and_tokenizer(family)
    examples = examples_for(family, 4)
    model = get_peft_model(base, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    dense_model = copy.deepcopy(model)
    changes = {CHECKPOINTING: True, f"{CHECKPOINTING}_kwargs": {"use_reentrant": reentrant}}
    assert_steps(
        steps_without_updates(tmp_path, model, tokenizer, examples, changes, {}), dense_model, in_steps(examples, 2)
    )


def test_bf16_keeps_the_fast_paths(model, tokenizer, tmp_path, caplog):
    examples = random_examples(3, 4)
    dense_model = copy.deepcopy(model)
    seen = []
    model.model.layers[0].mlp.register_forward_hook(
        lambda module, _, output: seen.append((output.dtype, len(output))) if module.training else None
    )
    actual = steps_without_updates(
        tmp_path, model, tokenizer, examples, {"bf16": True, "per_device_train_batch_size": 4}, {}
    )
    assert_steps(actual, dense_model, [examples], tolerance=0.1)
    assert seen == [(torch.bfloat16, 1)]  # one prefix tree
    assert "LlamaForCausalLM" not in caplog.text
    assert model(input_ids=torch.tensor([[3, 4]])).logits.dtype == torch.float32
    assert seen[-1][0] == torch.bfloat16  # Accelerate's autocast is back


def test_a_scaled_loss_gives_the_same_gradients(model, tokenizer, tmp_path):
    examples = random_examples(3, 2)
    seen = Gradients()
    args = arguments(tmp_path, learning_rate=0.0, max_grad_norm=1e9)
    trainer = WeightedTrainer(model, args, train_dataset=examples, processing_class=tokenizer, callbacks=[seen])
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)  # as fp16 has on a GPU
    trainer.train()
    expected = gradients(model, dense_loss(model, examples))
    assert_same_gradients({name: gradient / 1024 for name, gradient in seen.steps[0].items()}, expected, 1e-4)


@pytest.mark.parametrize("faithful", [True, False])
def test_a_replaced_forward_passes_the_check_or_gets_the_safe_path(faithful, model, tokenizer, tmp_path, caplog):
    def forward(self, input_ids, attention_mask=None, position_ids=None, **kwargs):
        if faithful:
            return type(self).forward(self, input_ids, attention_mask, position_ids, **kwargs)
        hidden = self.model(input_ids, attention_mask, use_cache=False).last_hidden_state
        return types.SimpleNamespace(logits=hidden @ self.lm_head.weight.T)

    model.forward = types.MethodType(forward, model)
    examples = random_examples(4, 4)
    assert_steps(steps_without_updates(tmp_path, model, tokenizer, examples, {}, {}), model, in_steps(examples, 2))
    for warning in ("all its logits at once", "instead of packed"):
        assert (warning in caplog.text) == (not faithful)


def test_evaluate_is_total_loss_over_total_weight(model, tokenizer, jsonl, tmp_path):
    examples = random_examples(5, 7)
    trainer = WeightedTrainer(
        model, arguments(tmp_path), train_dataset=examples, eval_dataset=examples, processing_class=tokenizer
    )
    expected = pytest.approx(dense_loss(model, examples).item(), rel=1e-5)
    assert trainer.evaluate()["eval_loss"] == logged(trainer, "eval_loss")[0] == expected
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] == expected
    of_texts = dense_loss(model, sy.encode(TEXTS, tokenizer)).item()
    assert trainer.evaluate(jsonl(TEXTS), metric_key_prefix="test")["test_loss"] == pytest.approx(of_texts, rel=1e-5)
    batch = next(iter(trainer.get_train_dataloader()))
    assert trainer.compute_loss(model, batch).item() == pytest.approx(dense_loss(model, examples[:2]).item(), rel=1e-5)


@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.partly_slow(quick=1)
def test_a_resumed_run_ends_as_an_unbroken_one_and_saves_a_plain_model(adapter, tokenizer, tmp_path):
    def fresh():
        return tiny_model(dtype=torch.float32, attention_dropout=0.2)

    def run(resume):
        model = get_peft_model(fresh(), LoraConfig(r=2, target_modules="all-linear")) if adapter else fresh()
        changes = {"save_strategy": "steps", "save_steps": 3, "num_train_epochs": 2, "gradient_accumulation_steps": 2}
        args = arguments(tmp_path, train_sampling_strategy="random", **changes)
        trainer = WeightedTrainer(model, args, train_dataset=TEXTS, processing_class=tokenizer)
        trainer.train(resume)
        return trainer

    unbroken = run(None)
    resumed = run(str(tmp_path / "checkpoint-3"))
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)
    folder = str(tmp_path / "final")
    resumed.save_model(folder)
    loaded = PeftModel.from_pretrained(fresh(), folder) if adapter else AutoModelForCausalLM.from_pretrained(folder)
    tokens = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(loaded.eval()(tokens).logits, resumed.model.eval()(tokens).logits)


def test_generation_stops_on_the_trained_end_marker(tokenizer, tmp_path):
    chat = [{"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "the cat"}]}]
    trainer = WeightedTrainer(
        model_init=lambda: model_and_tokenizer("llama")[0],
        args=arguments(tmp_path),
        train_dataset=chat,
        processing_class=tokenizer,
    )
    trainer.train()
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in trainer.model.generation_config.eos_token_id


def test_the_mixin_in_a_subclass_of_ones_own(tmp_path):
    class Mine(Seq2SeqTrainer):
        def __init__(self, *args, note, **kwargs):
            super().__init__(*args, **kwargs)
            self.note = note

        def _get_train_sampler(self, *_):
            return [3, 2, 1]

    class Weighted(WeightedLossMixin, Mine):
        pass

    model, tokenizer = model_and_tokenizer("t5")
    examples = examples_for("t5", 4)
    changes = {"kind": Seq2SeqTrainingArguments}
    settings = {"note": "mine", "micro_batch_tokens": 8}
    actual = steps_without_updates(tmp_path, model, tokenizer, examples, changes, settings, Weighted)
    assert_steps(actual, model, in_steps(examples[:0:-1], 2))


def test_a_subclass_that_would_lose_the_weights_is_refused(caplog):
    with pytest.raises(sy.SteelyardError, match="Put it first"):
        type("Mine", (Trainer, WeightedLossMixin), {})
    with pytest.raises(sy.SteelyardError, match=r"Derive Mine from SFTTrainer or Trainer; objective='dpo'"):
        type("Mine", (WeightedLossMixin, DPOTrainer), {})
    type("Mine", (WeightedLossMixin, type("Old", (Trainer,), {"compute_loss": None})), {})
    assert "replaces Old.compute_loss" in caplog.text


@pytest.mark.parametrize(
    ("changes", "given", "message"),
    [
        ({"_n_gpu": 2}, {}, "DataParallel.*torchrun"),
        ({"label_smoothing_factor": 0.1}, {}, "label_smoothing_factor.*Set it to 0"),
        ({"optim": "lomo"}, {}, "optim lomo"),
        ({"train_sampling_strategy": "batch_rebalance"}, {}, "Use random"),
        ({}, {"compute_metrics": print, "compute_loss_func": print}, "compute_loss_func.*\n.*Use EvalCallback"),
        ({}, {"data_collator": print}, "data_collator"),
        ({}, {"processing_class": None}, "processing_class"),
        ({}, {"max_lenght": 8}, "Did you mean 'max_length'"),
        ({"max_steps": 1}, {"train_dataset": STREAM, "objective": "kto"}, "cannot be streamed. Set max_rows"),
        ({}, {"learning_rate": 1}, "Set learning_rate in the TrainingArguments"),
        ({}, {"lr": 1}, "Set learning_rate in the TrainingArguments"),
        ({}, {"batch_size": 1}, "Set per_device_train_batch_size in"),
        ({}, {"tokenizer": 1}, "as processing_class"),
        ({}, {"lora_r": 1}, "peft_config=LoraConfig"),
        ({}, {"ref_model": 1}, "Use reference_model"),
        ({}, {"peft_config": {"r": 1}}, "such as LoraConfig"),
        ({}, {"train_dataset": [{"text": "a", "weight": 0}]}, "nothing to train"),
    ],
)
def test_what_cannot_be_made_right_is_refused(changes, given, message, model, tokenizer, tmp_path):
    args = arguments(tmp_path)
    vars(args).update(changes)
    with pytest.raises(sy.SteelyardError, match=message):
        WeightedTrainer(model, args, **{"train_dataset": TEXTS, "processing_class": tokenizer} | given)


def test_trls_settings_get_a_notice(model, tokenizer, tmp_path, caplog):
    WeightedTrainer(model, arguments(tmp_path, SFTConfig), train_dataset=TEXTS[:1], processing_class=tokenizer)
    assert "The fields that SFTConfig adds" in caplog.text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.partly_slow(quick=1)
def test_a_half_precision_model_trains_and_resumes_as_its_fp32_copy(dtype, tokenizer, tmp_path):
    def half():
        model = model_and_tokenizer("llama")[0]
        for weight in model.parameters():  # as from_pretrained leaves it, with RoPE's table in fp32
            weight.data = weight.data.to(dtype)
        return model

    def trained(resume=None, **given):
        args = arguments(tmp_path, learning_rate=5e-5, save_strategy="steps", save_steps=1)
        trainer = WeightedTrainer(args=args, train_dataset=TEXTS[:4], processing_class=tokenizer, **given)
        trainer.train(resume)
        return trainer.model.state_dict()

    expected = trained(model=half().float())
    torch.testing.assert_close(trained(model=half()), expected, rtol=0, atol=0)
    torch.testing.assert_close(trained(str(tmp_path / "checkpoint-1"), model_init=half), expected, rtol=0, atol=0)


def test_a_few_trained_weights_are_in_fp32_and_the_frozen_ones_stay_in_half_precision(model, tokenizer, tmp_path):
    model.bfloat16().requires_grad_(False).model.layers[0].mlp.requires_grad_(True)
    dense_model = copy.deepcopy(model).float()
    examples = random_examples(1, 2)
    actual = steps_without_updates(tmp_path, model, tokenizer, examples, {}, {})
    assert {gradient.dtype for gradient in actual[1][0].values()} == {torch.float32}
    assert_steps(actual, dense_model, [examples], tolerance=0.1)
    assert model(torch.tensor([[5, 6]])).logits.dtype == torch.bfloat16


@pytest.mark.parametrize("quantize", ["4bit", "8bit"])
@pytest.mark.partly_slow(quick=1)
def test_a_quantised_led_trains_through_transformers_attention(quantize, tmp_path):
    def stock_steps(model):
        seen = Gradients()
        args = arguments(tmp_path, Seq2SeqTrainingArguments, learning_rate=0.0, max_grad_norm=0.0, **changes)
        trainer = Seq2SeqTrainer(model, args, train_dataset=[row], callbacks=[seen])
        trainer.train()
        return list(logged(trainer).values()), seen.steps

    tokenizer = model_and_tokenizer("led")[1]
    tiny_model("led", torch.float32, dropout=0.0, d_model=64).save_pretrained(tmp_path / "led")
    tokenizer.save_pretrained(tmp_path / "led")
    changes = {CHECKPOINTING: True}
    row = {"input_ids": list(range(5, 21)), "global_attention_mask": [1] + [0] * 15, "labels": [7, 8, 9]}
    examples = [sy.Example(row["labels"], [1, 1, 1], row["input_ids"])]
    model, _ = sy.load(
        tmp_path / "led", quantize=quantize, lora=4, lora_targets="q_proj,k_proj,v_proj", precision="fp32"
    )
    stock = stock_steps(model)

    # One that Steelyard has not loaded, with the same adapter.
    base = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "led", quantization_config=model.config.quantization_config)
    other = get_peft_model(base, model.peft_config["default"])
    set_peft_model_state_dict(other, get_peft_model_state_dict(model))
    weighted = steps_without_updates(tmp_path, other, tokenizer, examples, changes, {"fast_paths": "led_attention=off"})
    assert weighted[0] == pytest.approx(stock[0], rel=1e-5)
    assert_same_gradients(weighted[1][0], stock[1][0], 1e-4)

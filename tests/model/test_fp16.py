"""Training in fp16, as on a T4: small gradients are kept, and frozen weights are held once."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import assert_same_gradients, dense_loss, gradients, random_examples, tiny_model
from transformers import TrainerCallback, TrainingArguments
from trials import ROWS

import steelyard as sy
from steelyard.hf import WeightedTrainer, trainer


def with_lora(dtype):
    """Its outputs change so little with its layers that their gradients lie at the bottom of fp16's range."""
    model = tiny_model(dtype=dtype)
    model.lm_head.weight.data *= 0.003
    return get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))


def trainers_gradients(model, tokenizer, examples, folder):
    seen = {}

    class Record(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            seen.update({name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None})

    sizes = {"per_device_train_batch_size": len(examples) // 2, "gradient_accumulation_steps": 2}
    args = TrainingArguments(folder, max_steps=1, learning_rate=0, max_grad_norm=0, use_cpu=True, **sizes)
    WeightedTrainer(model, args, train_dataset=examples, processing_class=tokenizer, callbacks=[Record]).train()
    return seen


def test_the_trainer_scales_the_loss_of_fp16_weights(tokenizer, tmp_path, monkeypatch):
    model = with_lora(torch.float16)
    examples = random_examples(0, count=200, weights=(1,))
    plain = copy.deepcopy(model).double()
    expected = gradients(plain, dense_loss(plain, examples))
    assert_same_gradients(trainers_gradients(model, tokenizer, examples, tmp_path), expected, 0.02)
    monkeypatch.setattr(trainer, "static_loss_scale", lambda *_: 1)
    unscaled = trainers_gradients(model, tokenizer, examples, tmp_path)
    with pytest.raises(AssertionError):
        assert_same_gradients(unscaled, expected, 0.02)


@pytest.mark.parametrize(
    ("dtype", "scale", "warns"), [("float16", 1, True), ("float16", 256, False), ("float32", 1, False)]
)
def test_a_users_own_loop_is_told_to_scale(dtype, scale, warns, caplog):
    loss = sy.loss(with_lora(getattr(torch, dtype)), random_examples(0, count=40, weights=(1,)))
    (scale * loss).backward()
    assert ("GradScaler" in caplog.text) == warns


def test_frozen_bf16_weights_become_fp16(tokenizer, caplog):
    model = with_lora(torch.bfloat16)
    sy.train(model, tokenizer, ROWS, precision="fp16", max_steps=1)
    assert {p.dtype for p in model.parameters() if not p.requires_grad} == {torch.float16}
    assert "cast to fp16" in caplog.text

"""Counts of what decides a small model's speed on a GPU: waits for the device, operations, and walks over modules.

Each is the difference between a longer and a shorter job, which leaves out what a job does once.
"""

from functools import partial

import pytest
import torch
from checkpoints import tiny_checkpoint
from hf_ranks import arguments
from objective_formulas import CASES, PAIRS, arguments_for
from peft import LoraConfig, get_peft_model
from simulated_device import NAME, measured
from tiny import random_examples, tiny_model
from trials import ROWS

import steelyard as sy
from steelyard.hf import WeightedTrainer
from steelyard.losses.step import StepLoss

OBJECTIVES = {name: (ROWS, {"negatives": name}) for name in ("tokens", "rows", "contrast")} | CASES
SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9}
SEARCHES = {
    "greedy": {"fast_paths": "drafts=off"},
    "drafts": {"no_repeat_ngram_size": 1},  # which makes every guess wrong, so that each pass gives one token
    "sampling": SAMPLING,
    "penalties": SAMPLING | {"repetition_penalty": 1.1, "no_repeat_ngram_size": 3},
    "beams": {"num_beams": 2},
}
PROMPTS = ["one two three", "the cat"]
SHARING = [f"{'the cat is good ' * 8}{prompt}" for prompt in PROMPTS]
# Asking a model for its device or its dtype visits the modules before its first weight, however many follow.
FEW_MODULES = 15


def on_device(family="llama", *, lora=False, **config):
    model = tiny_model(family, torch.float32, **config) if family.islower() else tiny_checkpoint(family)
    if lora:
        model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear"))
    return model.to(NAME)


def added_by(longer, shorter):
    """Returns what the longer job adds: the waits by their places, the operations, and the visits to modules."""
    shorter()  # The first run verifies the fast paths, which waits for the device.
    with measured() as more:
        longer()
    with measured() as fewer:
        shorter()
    return more.waits - fewer.waits, (more.operations - fewer.operations).total(), more.modules - fewer.modules


@pytest.fixture(autouse=True)
def no_memory_estimate(monkeypatch):
    """It is made once before a run, and would take most of these tests' time."""
    monkeypatch.setattr("steelyard.training.run.fit_to_memory", lambda settings, *_: settings)


@pytest.fixture
def micro_batches(monkeypatch):
    """Gets an entry for each training micro-batch on the device."""
    seen = []
    call = StepLoss.__call__

    def counting(step_loss, *args):
        if next(step_loss.model.parameters()).device.type == NAME:
            seen.append(1)
        return call(step_loss, *args)

    monkeypatch.setattr(StepLoss, "__call__", counting)
    return seen


def training(model, tokenizer, rows, steps, **settings):
    usual = {"max_steps": steps, "batch_size": 3, "micro_batch_tokens": 8, "precision": "fp32", "progress": False}
    return lambda: sy.train(model, tokenizer, rows, **usual | settings)


def generating(model, tokenizer, prompts, tokens, **settings):
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    return lambda: sy.generate(model, tokenizer, prompts, **lengths, **settings, progress=False)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.partly_slow(quick=4)
def test_a_step_waits_once_and_its_micro_batches_never(objective, tokenizer, micro_batches):
    model = on_device()
    rows, settings = OBJECTIVES[objective]
    if objective.startswith("distill") or "keep_tokens" in settings:
        rows, settings = arguments_for(objective, on_device(), tokenizer)
    job = partial(training, model, tokenizer, rows, **settings)
    waits, _, _ = added_by(job(steps=3), job(steps=1))
    assert len(micro_batches) > 3 + 1 + 1  # more than one in a step
    # KTO's baseline and the tokens to keep depend on the whole step, and must be known before its first micro-batch.
    waits_per_step = 2 if objective == "kto" or "keep_tokens" in settings else 1
    assert waits.total() == 2 * waits_per_step, waits


@pytest.mark.parametrize("family", ["mistral", "gemma2", "bloom", "t5", "bart", "LFM2", "Qwen3.5", "Granite 4"])
@pytest.mark.partly_slow(quick=2)
def test_no_layout_waits_in_a_micro_batch(family, tokenizer):
    model = on_device(family)
    job = partial(training, model, tokenizer, ROWS, micro_batch_tokens=40, batch_size=4)
    waits, _, _ = added_by(job(steps=2), job(steps=1))
    assert waits.total() == 1, waits


@pytest.mark.slow
def test_led_waits_twice_in_a_micro_batch_however_deep_it_is(tokenizer):
    """Steelyard waits once to count the global tokens, and so does the encoder of transformers."""
    model = on_device("led", encoder_layers=3)
    job = partial(training, model, tokenizer, ROWS, micro_batch_tokens=999)
    waits, _, _ = added_by(job(steps=2), job(steps=1))
    assert waits.total() == 1 + 2, waits


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.partly_slow(quick=1)
def test_a_step_with_flash_attention_and_checkpointing_waits_once(precision, tokenizer, flash_calls, monkeypatch):
    monkeypatch.setattr("steelyard.training.step._FIRST_FP16_SCALE", 256.0)  # a step that overflows runs again
    model = on_device(lora=True)
    job = partial(training, model, tokenizer, ROWS, precision=precision, activation_checkpointing=True)
    waits, _, _ = added_by(job(steps=2), job(steps=1))
    assert flash_calls
    assert waits.total() == 1, waits


def test_a_users_own_loop_never_waits():
    model = on_device()
    examples = random_examples(0)
    sy.loss(model, examples)
    with measured() as counts:
        sy.loss(model, examples).backward()
        sy.logprobs(model, examples)
    assert not counts.waits


def test_scoring_waits_once_for_each_micro_batch(tokenizer):
    model = on_device()
    examples = [sy.Example([first, 5, 6], [0, 1, 1]) for first in range(10, 20)]

    def scoring(count):
        return lambda: sy.evaluate(model, tokenizer, {"a": examples[:count]}, micro_batch_tokens=2, progress=False)

    waits, _, modules = added_by(scoring(10), scoring(4))
    assert waits.total() == 6, waits
    assert modules <= 6 * FEW_MODULES


class WithOverride(WeightedTrainer):
    def compute_loss(self, model, inputs, **kwargs):
        return 2 * super().compute_loss(model, inputs, **kwargs)


@pytest.mark.parametrize(
    ("kind", "rows", "settings"), [(WeightedTrainer, PAIRS, {"objective": "dpo"}), (WithOverride, ROWS[:10:2], {})]
)
@pytest.mark.partly_slow(quick=1)
def test_a_micro_batch_in_the_trainer_neither_waits_nor_walks(kind, rows, settings, tokenizer, tmp_path, micro_batches):
    model = on_device(lora=True)
    counts = {}
    args = arguments(tmp_path, use_cpu=False, per_device_train_batch_size=5, gradient_accumulation_steps=2)

    def job(tokens):
        def train():
            micro_batches.clear()
            kind(model, args, None, rows, None, tokenizer, micro_batch_tokens=tokens, **settings).train()
            counts[tokens] = len(micro_batches)

        return train

    waits, _, modules = added_by(job(1), job(1000))
    assert counts[1] >= counts[1000] + 3
    assert not waits
    assert modules <= FEW_MODULES * (counts[1] - counts[1000])


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize(
    ("family", "prompts"),
    [("llama", PROMPTS), ("llama", PROMPTS[:1]), ("llama", SHARING), ("t5", PROMPTS), ("LFM2", PROMPTS)],
    ids=["padded", "one", "tree", "t5", "hybrid"],
)
@pytest.mark.partly_slow(quick=6)
def test_a_generated_token_waits_once(family, prompts, search, tokenizer):
    model = on_device(family)
    job = partial(generating, model, tokenizer, prompts, **SEARCHES[search])
    waits, _, _ = added_by(job(tokens=5), job(tokens=2))
    assert waits.total() == 3, waits


@pytest.mark.parametrize("search", ["sampling", "penalties"])
@pytest.mark.partly_slow(quick=1)
def test_prompts_of_many_lengths_take_no_more_operations_than_prompts_of_one(search, tokenizer):
    model = on_device()
    model.generation_config.update(forced_eos_token_id=2, begin_suppress_tokens=[5])

    def operations(lengths):
        prompts = [sy.Example(list(range(9 + i, 9 + i + n)), [0] * n) for i, n in enumerate(lengths)]
        job = generating(model, tokenizer, prompts, 8, **SEARCHES[search])
        job()
        with measured() as counts:
            job()
        return counts.operations.total()

    assert operations(range(1, 41)) <= 1.2 * operations([20] * 40)


@pytest.mark.parametrize(
    ("prompts", "beams"), [(PROMPTS, 1), (SHARING, 1), (PROMPTS, 2)], ids=["padded", "tree", "beams"]
)
def test_a_generated_token_walks_no_modules(prompts, beams, tokenizer):
    model = on_device(lora=True)
    job = partial(generating, model, tokenizer, prompts, num_beams=beams)
    _, _, visits = added_by(job(tokens=3), job(tokens=2))
    assert visits == 0


@pytest.mark.parametrize("settings", [{}, {"objective": "dpo", "activation_checkpointing": True}], ids=str)
@pytest.mark.partly_slow(quick=1)
def test_neither_a_step_nor_a_micro_batch_walks_the_modules(settings, tokenizer):
    def visits(layers):
        model = on_device(lora=True, num_hidden_layers=layers)
        job = partial(training, model, tokenizer, PAIRS, precision="bf16", batch_size=2, **settings)
        _, _, modules = added_by(job(steps=2), job(steps=1))
        return modules

    assert visits(1) == visits(2)

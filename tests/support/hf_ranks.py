"""Helpers for the tests of `steelyard.hf`, and the functions that those tests run in several processes."""

import random

import numpy as np
import pytest
import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from peft import LoraConfig
from tiny import assert_same_gradients, dense_loss, gradients, random_examples, random_pairs, tiny_model
from tiny_tokenizers import CHATML, tiny_tokenizer
from transformers import TrainerCallback, TrainingArguments

import steelyard as sy
from steelyard.distributed import fsdp
from steelyard.hf import EvalCallback, WeightedTrainer
from steelyard.logging import recording_warnings

QUIZ = [
    {"query": f"the {word} is", "choices": ["red", "a blue one"], "answer": len(word) % 2}
    for word in ["a", "bc", "def"]
]
TEXTS = [{"text": "the cat sat " * count} for count in (1, 4, 2, 7, 1, 3, 5)]


def arguments(folder, kind=TrainingArguments, **changes):
    """Arguments that match `sy.train(lr=1e-2, schedule="constant", warmup=0, shuffle=False)` and log each step."""
    usual = {
        "learning_rate": 1e-2,
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 1,
        "per_device_train_batch_size": 2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
    }
    return kind(output_dir=str(folder), **usual | changes)


def model_and_tokenizer(family):
    """A model without dropout, and its tokenizer."""
    if family in ("t5", "led"):
        dropout = {"dropout_rate": 0.0} if family == "t5" else {"dropout": 0.0}
        return tiny_model(family, torch.float32, **dropout), tiny_tokenizer("metaspace")
    if family == "one-by-one":
        model, tokenizer = model_and_tokenizer("llama")
        model.register_forward_pre_hook(_only_single_sequences, with_kwargs=True)
        return model, tokenizer
    return tiny_model(family, torch.float32), tiny_tokenizer("bos", CHATML)


def _only_single_sequences(model, args, kwargs):
    if len(kwargs["input_ids"]) > 1 or "position_ids" in kwargs:
        raise ValueError("This model takes one plain sequence at a time.")


def examples_for(family, count):
    return random_pairs(1, count) if family in ("t5", "led") else random_examples(1, count)


def contests(count):
    """Returns a right and a wrong answer to each prompt. All the right answers come first."""
    rng = random.Random(0)
    right = []
    wrong = []
    for number in range(count):
        length = rng.randint(3, 9)
        prompt = [rng.randrange(3, 300) for _ in range(length)]
        weight = 1 + number % 2
        right.append(sy.Example([*prompt, 5, *prompt[:2]], [0] * length + [weight] * 3))
        wrong.append(sy.Example([*prompt, 6, *prompt[:2]], [0] * length + [-weight] * 3))
    return right + wrong


class Gradients(TrainerCallback):
    """Keeps each step's gradient."""

    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.steps.append(
            {name: fsdp.full_tensor(p.grad).clone() for name, p in model.named_parameters() if p.grad is not None}
        )


def logged(trainer, name="loss"):
    return {line["step"]: line[name] for line in trainer.state.log_history if name in line}


def steps_without_updates(folder, model, tokenizer, data, changes, settings, kind=WeightedTrainer, resume=None):
    """Returns each step's loss and gradients. The learning rate is 0, so the weights do not change."""
    args = arguments(folder, learning_rate=0.0, max_grad_norm=0.0, **changes)
    seen = Gradients()
    trainer = kind(model=model, args=args, train_dataset=data, processing_class=tokenizer, callbacks=[seen], **settings)
    trainer.train(resume)
    return list(logged(trainer).values()), seen.steps


def step_with_evaluation(folder, model, tokenizer, examples):
    """Takes one step on four examples, without an update. Returns its loss and gradients, and the evaluated loss."""
    args = arguments(folder, learning_rate=0.0, max_grad_norm=0.0, gradient_accumulation_steps=2)
    seen = Gradients()
    trainer = WeightedTrainer(model, args, train_dataset=examples, processing_class=tokenizer, callbacks=[seen])
    trainer.add_callback(EvalCallback(trainer, {"rows": examples}))
    trainer.train()
    return (list(logged(trainer).values()), seen.steps), logged(trainer, "eval_rows/loss")[1]


def assert_steps(actual, model, steps, loss=dense_loss, tolerance=1e-4):
    losses, seen = actual
    expected = [loss(model, step) for step in steps]
    assert losses == pytest.approx([value.item() for value in expected], rel=tolerance / 10)
    for own, value in zip(seen, expected, strict=True):
        assert_same_gradients(own, gradients(model, value), tolerance)


def in_steps(examples, size):
    return [examples[start : start + size] for start in range(0, len(examples), size)]


def steps_on_ranks(folder, cases):
    return [
        steps_without_updates(folder, *model_and_tokenizer(family), data, changes, settings, resume=resume)
        for family, data, changes, settings, resume in cases
    ]


def evaluation_on_ranks(folder):
    model, tokenizer = model_and_tokenizer("llama")
    args = arguments(folder, eval_strategy="steps", eval_steps=1, per_device_eval_batch_size=2)
    trainer = WeightedTrainer(
        model=model,
        args=args,
        train_dataset=TEXTS,
        eval_dataset={"a": TEXTS, "b": TEXTS[:1]},
        processing_class=tokenizer,
    )
    trainer.add_callback(EvalCallback(trainer, {"quiz": QUIZ, "rank": lambda *_: args.process_index}))
    trainer.train()
    return trainer.evaluate(), model.state_dict()


def steps_with_liger(folder, examples):
    import triton.language as tl
    from liger_kernel.ops import rms_norm
    from triton.runtime import interpreter

    if not torch.cuda.is_available():
        # Triton's interpreter has no libdevice, and it does not convert a float argument to a tensor.
        convert = interpreter._implicit_cvt

        def convert_floats_too(value):
            if type(value) is float:
                return tl.tensor(interpreter.TensorHandle(np.float32([value]), tl.float32), tl.float32)
            return convert(value)

        rms_norm.rsqrt = lambda x: 1 / tl.sqrt(x)
        interpreter._implicit_cvt = convert_floats_too
    model, tokenizer = model_and_tokenizer("llama")
    steps = steps_without_updates(folder, model, tokenizer, examples, {"use_liger_kernel": True}, {})
    return steps, {module._get_name() for module in model.modules()}


class ShardingTrainer(WeightedTrainer):
    """Accelerate turns FSDP on only for accelerators. This turns it on for a CPU, and leaves the rest to Accelerate."""

    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        if self.args.world_size > 1:
            plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
            if self.args.bf16:
                plugin.set_mixed_precision("bf16")
            vars(self.accelerator.state).update(distributed_type=DistributedType.FSDP, fsdp_plugin=plugin)
            self.is_fsdp_enabled = True


def sharded_steps(folder, cases):
    """Trains each case under FSDP2, or in one process with batches of twice the size."""
    results = []
    for kind, data, changes, settings in cases:
        AcceleratorState._reset_state(reset_partial_state=True)
        model = tiny_model("llama", torch.float32, tie_word_embeddings=kind == "tied")
        _, tokenizer = model_and_tokenizer("llama")
        if kind == "lora":
            settings = settings | {"peft_config": LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)}
        args = arguments(folder, optim="sgd", learning_rate=0.1, **changes)
        args.per_device_train_batch_size *= 2 // args.world_size
        seen = Gradients()
        warnings = []
        with recording_warnings(warnings):
            trainer = ShardingTrainer(model, args, None, data, TEXTS[:1], tokenizer, callbacks=[seen], **settings)
            written = {"data": [{"prompt": "the cat", "completion": " sat"}], "metrics": "chrf", "max_new_tokens": 2}
            trainer.add_callback(EvalCallback(trainer, {"quiz": QUIZ, "written": written}, out=None))
            trainer.train()
            metrics = trainer.evaluate()
        results.append(
            {
                "sharded": fsdp.is_sharded(trainer.model),
                "warnings": [warning for warning in warnings if "Model" in warning or "CausalLM" in warning],
                "losses": logged(trainer),
                "gradients": seen.steps,
                "metrics": {name: metrics[f"eval_{name}"] for name in ("loss", "quiz/acc", "written/output_tokens")},
            }
        )
    return results


def sharded_round_trip(folder):
    """Trains two steps, then resumes after the first. Returns the final evaluation loss of each run."""
    losses = []
    for resume in (None, str(folder / "checkpoint-1")):
        AcceleratorState._reset_state(reset_partial_state=True)
        model, tokenizer = model_and_tokenizer("llama")
        # transformers 5.17 cannot load an optimizer's state into several CPU processes. Plain SGD has no state.
        args = arguments(folder, save_strategy="steps", save_steps=1, optim="sgd", learning_rate=0.5)
        trainer = ShardingTrainer(model, args, None, TEXTS, TEXTS, tokenizer)
        trainer.train(resume)
        losses.append(trainer.evaluate()["eval_loss"])
    return losses

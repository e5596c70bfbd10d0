"""What the bridge's tests share, and what they run in several processes."""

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
    """The optimizer of `sy.train(lr=1e-2, schedule="constant", warmup=0, shuffle=False)`, and a log of each step."""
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


def made(family):
    """A model without dropout, and its tokenizer."""
    if family in ("t5", "led"):
        dropout = {"dropout_rate": 0.0} if family == "t5" else {"dropout": 0.0}
        return tiny_model(family, torch.float32, **dropout), tiny_tokenizer("metaspace")
    if family == "one-by-one":
        model, tokenizer = made("llama")
        model.register_forward_pre_hook(_only_single_rows, with_kwargs=True)
        return model, tokenizer
    return tiny_model(family, torch.float32), tiny_tokenizer("bos", CHATML)


def _only_single_rows(model, args, kwargs):
    if len(kwargs["input_ids"]) > 1 or "position_ids" in kwargs:
        raise ValueError("one plain row at a time")


def examples_for(family, count):
    return random_pairs(1, count) if family in ("t5", "led") else random_examples(1, count)


def contests(count):
    """A right and a wrong answer to each prompt, with the wrong ones at the far end."""
    rng = random.Random(0)
    prompts = [[rng.randrange(3, 300) for _ in range(rng.randint(3, 9))] for _ in range(count)]
    return [
        sy.Example([*prompt, first, *prompt[:2]], [0] * len(prompt) + [sign * (1 + number % 2)] * 3)
        for first, sign in ((5, 1), (6, -1))
        for number, prompt in enumerate(prompts)
    ]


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


def still_steps(folder, model, tokenizer, data, changes, settings, kind=WeightedTrainer, resume=None):
    """Each step's loss and gradient, with the weights held still."""
    args, seen = arguments(folder, learning_rate=0.0, max_grad_norm=0.0, **changes), Gradients()
    trainer = kind(model=model, args=args, train_dataset=data, processing_class=tokenizer, callbacks=[seen], **settings)
    trainer.train(resume)
    return list(logged(trainer).values()), seen.steps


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
        still_steps(folder, *made(family), data, changes, settings, resume=resume)
        for family, data, changes, settings, resume in cases
    ]


def evaluation_on_ranks(folder):
    model, tokenizer = made("llama")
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

    if not torch.cuda.is_available():  # the interpreter lacks libdevice, and leaves a float argument as Python's
        rms_norm.rsqrt, convert = lambda x: 1 / tl.sqrt(x), interpreter._implicit_cvt
        interpreter._implicit_cvt = lambda x: (
            tl.tensor(interpreter.TensorHandle(np.float32([x]), tl.float32), tl.float32)
            if type(x) is float
            else convert(x)
        )
    model, tokenizer = made("llama")
    steps = still_steps(folder, model, tokenizer, examples, {"use_liger_kernel": True}, {})
    return steps, {module._get_name() for module in model.modules()}


class ShardingTrainer(WeightedTrainer):
    """Accelerate turns FSDP on only for accelerators. This turns it on for a CPU, and all else is Accelerate's."""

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
        model, tokenizer = tiny_model("llama", torch.float32, tie_word_embeddings=kind == "tied"), made("llama")[1]
        if kind == "lora":
            settings = settings | {"peft_config": LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)}
        args, seen, warnings = arguments(folder, optim="sgd", learning_rate=0.1, **changes), Gradients(), []
        args.per_device_train_batch_size *= 2 // args.world_size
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
    """Trains two steps, then resumes after the first. Returns both runs' losses of the rows."""
    losses = []
    for resume in (None, str(folder / "checkpoint-1")):
        AcceleratorState._reset_state(reset_partial_state=True)
        model, tokenizer = made("llama")
        # Plain SGD has no state, which transformers 5.17 cannot load into several CPU processes.
        args = arguments(folder, save_strategy="steps", save_steps=1, optim="sgd", learning_rate=0.5)
        trainer = ShardingTrainer(model, args, None, TEXTS, TEXTS, tokenizer)
        trainer.train(resume)
        losses.append(trainer.evaluate()["eval_loss"])
    return losses

"""Training races: Steelyard, `Trainer` and TRL take the same steps, each in a process of its own.

All get the same tokens, optimizer and precision, and no dropout, so that their losses can be compared. A first step of
a few tokens is not timed.
"""

import inspect
import tempfile
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from peft.tuners.lora import LoraLayer
from transformers import DataCollatorForSeq2Seq, Trainer, TrainerCallback, TrainingArguments
from transformers.pytorch_utils import Conv1D
from transformers.trainer_callback import PrinterCallback

import steelyard as sy
from benchmarks.harness import Turn, memory_mb

LR = 2e-5
# The argument was renamed between the supported versions of transformers.
_IS_RENAMED = "activation_checkpointing" in inspect.signature(TrainingArguments).parameters
NO_CHECKPOINTING = {"activation_checkpointing" if _IS_RENAMED else "gradient_checkpointing": False}


@dataclass(frozen=True)
class Work:
    model: str
    steps: list[list[sy.Example]]  # the timed ones
    precision: str = "fp32"
    lora: int | None = None
    fast_paths: str = ""

    @property
    def examples(self) -> list[sy.Example]:
        """Each step is sorted by length, which spares the peers most of their padding."""
        short = [
            sy.Example(e.tokens[-4:], [bool(e.source), 1, 1, 1], e.source and e.source[-4:]) for e in self.steps[0]
        ]
        return [example for step in (short, *self.steps) for example in sorted(step, key=length)]

    def load(self) -> tuple[Any, Any]:
        torch.manual_seed(0)
        model, tokenizer = sy.load(self.model, lora=self.lora, precision=self.precision)
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
            elif isinstance(getattr(module, "dropout", None), float):
                module.dropout = 0.0
        return model, tokenizer


class Measured(NamedTuple):
    seconds: list[float]  # of each timed step
    losses: list[float]
    peak_mb: float
    flop: float = 0.0  # in the matmuls of linear layers and the head


def length(example: sy.Example) -> int:
    return len(example.tokens) + len(example.source or ())


def run_steelyard(work: Work, turn: Turn) -> Measured:
    model, tokenizer = work.load()
    head, counts = model.get_output_embeddings(), []

    def count(module: Any, args: Any, _: Any) -> None:
        if module.training:
            counts.append(_flop_for_each_token(module) * args[0][..., 0].numel())

    # Hooks inside a LoRA layer would turn its fast path off.
    for module in model.modules():
        if isinstance(module, LoraLayer if work.lora else torch.nn.Linear | Conv1D) and module is not head:
            module.register_forward_hook(count)
    settings = {"batch_size": len(work.steps[0]), "lr": LR, "schedule": "constant", "warmup": 0, "shuffle": False}
    # An evaluator is called at step 0, after the step that is not timed, and after each one that is.
    calls = chain([lambda: 0.0], repeat(turn))
    settings |= {"evals": {"turn": lambda *_: next(calls)()}, "eval_every": 1, "precision": work.precision}
    history = sy.train(model, tokenizer, work.examples, fast_paths=work.fast_paths, progress=False, **settings).history
    targets = sum(weight != 0 for step in work.steps for example in step for weight in example.weights)
    flop = sum(counts) + _flop_for_each_token(head) * targets
    return Measured(turn.seconds, [line["loss"] for line in history[2:]], memory_mb(), flop)


def _flop_for_each_token(layer: Any) -> int:
    return sum((6 if p.requires_grad else 4) * p.numel() for p in layer.parameters() if p.ndim == 2)


def labelled(examples: list[sy.Example]) -> Dataset:
    """The examples as the peers take them."""
    labels = [[t if w else -100 for t, w in zip(e.tokens, e.weights, strict=True)] for e in examples]
    return Dataset.from_dict({"input_ids": [e.source or e.tokens for e in examples], "labels": labels})


def make_peer(peer: str, work: Work, examples: list[sy.Example], **arguments: Any) -> Trainer:
    """`peer` is a trainer and its rows in one forward pass, such as `trl:2`."""
    (kind, rows), (model, tokenizer) = peer.split(":"), work.load()
    model.config.use_cache, tokenizer.pad_token = False, tokenizer.pad_token or tokenizer.eos_token
    arguments |= {
        "output_dir": tempfile.mkdtemp(),
        "per_device_train_batch_size": int(rows),
        "per_device_eval_batch_size": int(rows),
        "bf16": work.precision == "bf16",
        "use_cpu": not torch.cuda.is_available(),
        **NO_CHECKPOINTING,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    data = labelled(examples)
    shared = {"model": model, "processing_class": tokenizer, "train_dataset": data, "eval_dataset": data}
    if kind in ("trl", "trl-padded"):  # packed rows would leak into each other through a recurrent layer
        from trl import SFTConfig, SFTTrainer

        trainer = SFTTrainer(args=SFTConfig(padding_free=kind == "trl", max_length=None, **arguments), **shared)
    elif kind == "seq2seq":
        from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

        trainer = Seq2SeqTrainer(
            args=Seq2SeqTrainingArguments(**arguments), data_collator=DataCollatorForSeq2Seq(tokenizer), **shared
        )
    else:
        trainer = Trainer(
            args=TrainingArguments(**arguments), data_collator=DataCollatorForSeq2Seq(tokenizer), **shared
        )
    trainer.remove_callback(PrinterCallback)
    return trainer


class TakesTurns(TrainerCallback):
    def __init__(self, turn: Turn) -> None:
        self.turn = turn

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.turn()


def run_peer(peer: str, work: Work, turn: Turn) -> Measured:
    arguments = {"learning_rate": LR, "lr_scheduler_type": "constant", "num_train_epochs": 1, "logging_steps": 1}
    arguments |= {"gradient_accumulation_steps": len(work.steps[0]) // int(peer.split(":")[1])}
    trainer = make_peer(peer, work, work.examples, train_sampling_strategy="sequential", **arguments)
    trainer.add_callback(TakesTurns(turn))
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return Measured(turn.seconds, losses[1:], memory_mb())

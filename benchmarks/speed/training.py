"""Training races: Steelyard, `Trainer` and TRL take the same steps, each in a process of its own.

All get the same tokens, optimizer and precision, and no dropout, so that their losses can be compared. A first step of
a few tokens is not timed.
"""

import inspect
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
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
# For each token, a weight takes a multiplication and an addition in each matmul: the forward one, the one for the
# input's gradient, and the one for its own gradient, which a frozen weight does not need.
FLOP_PER_TRAINED_WEIGHT = 6
_FLOP_PER_FROZEN_WEIGHT = 4
_WARM_UP_TOKENS = 4
_IGNORED_LABEL = -100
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
        """The examples of the warm-up step, and then those of the timed steps.

        Each step is sorted by length, which spares the peers most of their padding.
        """
        warm_up = [_shortened(example) for example in self.steps[0]]
        examples = []
        for step in (warm_up, *self.steps):
            examples += sorted(step, key=length)
        return examples

    def load(self) -> tuple[Any, Any]:
        """Loads the model and its tokenizer, and turns dropout off."""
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


def _shortened(example: sy.Example) -> sy.Example:
    tokens = example.tokens[-_WARM_UP_TOKENS:]
    weights = [1] * _WARM_UP_TOKENS
    if example.source:
        return sy.Example(tokens, weights, example.source[-_WARM_UP_TOKENS:])
    weights[0] = 0  # nothing predicts a causal model's first token
    return sy.Example(tokens, weights)


def run_steelyard(work: Work, turn: Turn) -> Measured:
    model, tokenizer = work.load()
    head = model.get_output_embeddings()
    layer_flop = _counting_flop(model, work)
    has_started = False

    def end_turn(*_: Any) -> float:
        """As an evaluator, it is called before the first step, after the warm-up step, and after each timed step."""
        nonlocal has_started
        if has_started:
            turn()
        if not turn.seconds:  # the warm-up step is not counted
            layer_flop.clear()
        has_started = True
        return 0.0

    result = sy.train(
        model,
        tokenizer,
        work.examples,
        batch_size=len(work.steps[0]),
        lr=LR,
        schedule="constant",
        warmup=0,
        shuffle=False,
        evals={"turn": end_turn},
        eval_every=1,
        precision=work.precision,
        fast_paths=work.fast_paths,
        progress=False,
    )
    targets = 0
    for step in work.steps:
        for example in step:
            targets += len(example.weights) - example.weights.count(0)
    flop = sum(layer_flop) + _flop_for_each_token(head) * targets
    timed_lines = result.history[2:]  # after those of step 0 and the warm-up step
    return Measured(turn.seconds, [line["loss"] for line in timed_lines], memory_mb(), flop)


def _counting_flop(model: Any, work: Work) -> list[int]:
    """Returns a list that gets the FLOP of each training call of a linear layer, other than the LM head."""
    counts = []

    def count(layer: Any, args: Any, _: Any) -> None:
        if layer.training:
            tokens = args[0][..., 0].numel()
            counts.append(_flop_for_each_token(layer) * tokens)

    head = model.get_output_embeddings()
    # Hooks inside a LoRA layer would turn its fast path off.
    counted = LoraLayer if work.lora else (torch.nn.Linear, Conv1D)
    for module in model.modules():
        if isinstance(module, counted) and module is not head:
            module.register_forward_hook(count)
    return counts


def _flop_for_each_token(layer: Any) -> int:
    flop = 0
    for parameter in layer.parameters():
        if parameter.ndim == 2:
            per_weight = FLOP_PER_TRAINED_WEIGHT if parameter.requires_grad else _FLOP_PER_FROZEN_WEIGHT
            flop += per_weight * parameter.numel()
    return flop


def labelled(examples: list[sy.Example]) -> Dataset:
    """Returns the examples in the form that the peers take."""
    input_ids = []
    labels = []
    for example in examples:
        input_ids.append(example.source or example.tokens)
        pairs = zip(example.tokens, example.weights, strict=True)
        labels.append([token if weight else _IGNORED_LABEL for token, weight in pairs])
    return Dataset.from_dict({"input_ids": input_ids, "labels": labels})


def peer_arguments(precision: str = "fp32") -> dict[str, Any]:
    """Returns the `TrainingArguments` of a peer without checkpointing, which saves and reports nothing."""
    return {
        "output_dir": tempfile.mkdtemp(),
        "bf16": precision == "bf16",
        "use_cpu": not torch.cuda.is_available(),
        **NO_CHECKPOINTING,
        "save_strategy": "no",
        "report_to": "none",
    }


def same_steps(batch_size: int, micro_batch_size: int, lr: float, epochs: int = 1) -> dict[str, Any]:
    """Returns the `TrainingArguments` for the rows in their order, at a constant rate, with each step's loss logged."""
    return {
        "per_device_train_batch_size": micro_batch_size,
        "gradient_accumulation_steps": batch_size // micro_batch_size,
        "learning_rate": lr,
        "lr_scheduler_type": "constant",
        "num_train_epochs": epochs,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
    }


def make_peer(peer: str, work: Work, examples: list[sy.Example], **arguments: Any) -> Trainer:
    """`peer` is a trainer and its number of examples in one forward pass, such as `trl:2`."""
    kind, batch_size = peer.split(":")
    model, tokenizer = work.load()
    model.config.use_cache = False
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    arguments |= peer_arguments(work.precision)
    arguments |= {
        "per_device_train_batch_size": int(batch_size),
        "per_device_eval_batch_size": int(batch_size),
        "disable_tqdm": True,
    }
    data = labelled(examples)
    shared = {"model": model, "processing_class": tokenizer, "train_dataset": data, "eval_dataset": data}
    if kind in ("trl", "trl-padded"):
        from trl import SFTConfig, SFTTrainer

        # A hybrid model needs `trl-padded`, since packed examples leak into each other through a recurrent layer.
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
    """Ends a Trainer's turn after each step."""

    def __init__(self, turn: Callable[[], Any]) -> None:
        self.turn = turn

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.turn()


def run_peer(peer: str, work: Work, turn: Turn) -> Measured:
    _, batch_size = peer.split(":")
    trainer = make_peer(peer, work, work.examples, **same_steps(len(work.steps[0]), int(batch_size), LR))
    trainer.add_callback(TakesTurns(turn))
    trainer.train()
    timed_losses = logged_losses(trainer)[1:]  # after that of the warm-up step
    return Measured(turn.seconds, timed_losses, memory_mb())


def logged_losses(trainer: Trainer) -> list[float]:
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]

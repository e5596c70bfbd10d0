"""Tokens per second on GSM8K answers, 16 examples a step, against Trainer and TRL's SFTTrainer.

All get the same tokens in the same steps, the same optimizer and the same allocator settings. The first step
is not timed.
"""

import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_callback import PrinterCallback

import steelyard as sy
from benchmarks.harness import gsm8k, isolated, memory_mb, parser_for, print_table

BATCH, LR = 16, 2e-5
PEERS = "trainer:1,trainer:2,trl:1,trl:2"
Measured = tuple[list[float], list[float], float]  # each step's end time and loss; peak memory


def run_steelyard(name: str, examples: list[sy.Example], precision: str) -> Measured:
    model, tokenizer = sy.load(name)
    settings = {"batch_size": BATCH, "lr": LR, "schedule": "constant", "warmup": 0, "shuffle": False}
    history = sy.train(model, tokenizer, examples, precision=precision, progress=False, **settings).history
    return [line["elapsed"] for line in history], [line["loss"] for line in history], memory_mb()


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def labelled(examples: list[sy.Example]) -> Dataset:
    """The examples as the peers take them."""
    labels = [[t if w else -100 for t, w in zip(e.tokens, e.weights, strict=True)] for e in examples]
    return Dataset.from_dict({"input_ids": [example.tokens for example in examples], "labels": labels})


def make_peer(peer: str, name: str, examples: list[sy.Example], precision: str, **arguments: Any) -> Trainer:
    """`peer` is a trainer and its rows in one forward pass, such as `trl:2`."""
    kind, rows = peer.split(":")
    model, tokenizer = sy.load(name)
    model.config.use_cache, tokenizer.pad_token = False, tokenizer.eos_token
    arguments |= {
        "output_dir": tempfile.mkdtemp(),
        "per_device_train_batch_size": int(rows),
        "per_device_eval_batch_size": int(rows),
        "bf16": precision == "bf16",
        "use_cpu": not torch.cuda.is_available(),
        "activation_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    data = labelled(examples)
    shared = {"model": model, "processing_class": tokenizer, "train_dataset": data, "eval_dataset": data}
    if kind == "trl":
        from trl import SFTConfig, SFTTrainer

        trainer = SFTTrainer(args=SFTConfig(padding_free=True, max_length=None, **arguments), **shared)
    else:
        collator = DataCollatorForSeq2Seq(tokenizer)
        trainer = Trainer(args=TrainingArguments(**arguments), data_collator=collator, **shared)
    trainer.remove_callback(PrinterCallback)
    return trainer


def run_peer(peer: str, name: str, examples: list[sy.Example], precision: str) -> Measured:
    arguments = {"learning_rate": LR, "lr_scheduler_type": "constant", "num_train_epochs": 1, "logging_steps": 1}
    arguments |= {"gradient_accumulation_steps": BATCH // int(peer.split(":")[1])}
    trainer = make_peer(peer, name, examples, precision, train_sampling_strategy="sequential", **arguments)
    trainer.add_callback(clock := Clock())
    trainer.train()
    return clock.ends, [line["loss"] for line in trainer.state.log_history if "loss" in line], memory_mb()


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--precision", choices=("bf16", "fp32"), default="bf16")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--peers", default=PEERS, help="each with its rows in one forward pass")
    args = parser.parse_args()
    rows = gsm8k(args.data, "train")[: BATCH * args.steps]
    encoded = sy.encode(rows, AutoTokenizer.from_pretrained(args.model))
    # Sorting each step by length spares Trainer most of its padding.
    steps = (encoded[start : start + BATCH] for start in range(0, len(encoded), BATCH))
    examples = [example for step in steps for example in sorted(step, key=lambda e: len(e.tokens))]
    tokens = sum(len(example.tokens) for example in examples[BATCH:])

    results = {"steelyard": isolated(run_steelyard, args.model, examples, args.precision)}
    for peer in args.peers.split(","):
        results[peer] = isolated(run_peer, peer, args.model, examples, args.precision)
    speeds = {name: tokens / (ends[-1] - ends[0]) for name, (ends, _, _) in results.items()}
    best_peer = max(speed for name, speed in speeds.items() if name != "steelyard")
    print_table(
        (args.precision, "Tokens/s", "Against the best peer", "Peak MB", "Losses"),
        (
            (name, f"{speeds[name]:.0f}", f"{speeds[name] / best_peer:.2f}x", f"{peak:,.0f}", _listed(losses))
            for name, (_, losses, peak) in results.items()
        ),
    )


def _listed(losses: list[float]) -> str:
    return ", ".join(f"{loss:.4f}" for loss in losses)


if __name__ == "__main__":
    main()

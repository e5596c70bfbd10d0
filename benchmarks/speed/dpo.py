"""DPO on pairs from LSAT logical reasoning, against TRL's, from rows of text until the training call returns.

Each contestant's time includes tokenising, its reference model's work, and all that it does after the last step. For
Steelyard, that is the second measurement of the negatives. They alternate step by step.
"""

import copy
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoTokenizer

import steelyard as sy
from benchmarks.harness import MODEL, Turn, json_lines, memory_mb
from benchmarks.speed.training import Measured, TakesTurns, logged_losses, peer_arguments, same_steps

PAIRS_IN_A_STEP = 8
LR = 1e-6
Rows = list[dict[str, Any]]


def pairs(data: Path, steps: int) -> Rows:
    """Pairs each right option with a wrong one. A step is sorted by length, which spares TRL padding."""
    rows = []
    for row in json_lines(data / "agieval_lsat" / "lsat-lr.jsonl"):
        options = [f" {option[len('(A)') :].strip()}" for option in row["options"]]
        right = options.pop("ABCDE".index(row["label"]))
        prompt = f"{row['passage']}\n{row['question']}\nAnswer:"
        rows.append({"prompt": prompt, "chosen": right, "rejected": options[0]})
    ordered = []
    for start in range(0, steps * PAIRS_IN_A_STEP, PAIRS_IN_A_STEP):
        ordered += sorted(rows[start : start + PAIRS_IN_A_STEP], key=lambda row: len(row["prompt"]))
    return ordered


def token_steps(rows: Rows) -> list[list[list[int]]]:
    """Returns the tokens of each step's chosen and rejected texts, with their prompts."""
    texts = []
    for row in rows:
        texts += [row["prompt"] + row["chosen"], row["prompt"] + row["rejected"]]
    tokens = AutoTokenizer.from_pretrained(MODEL)(texts)["input_ids"]
    size = 2 * PAIRS_IN_A_STEP
    return [tokens[start : start + size] for start in range(0, len(tokens), size)]


def run_steelyard(rows: Rows, turn: Turn) -> Measured:
    model, tokenizer = sy.load(MODEL, precision="fp32")
    sy.loss(model, sy.encode([{"text": "This verifies the fast paths."}], tokenizer))
    settings = {"lr": LR, "schedule": "constant", "warmup": 0, "shuffle": False, "precision": "fp32", "progress": False}
    settings |= {"objective": "dpo", "batch_size": PAIRS_IN_A_STEP}
    turn()
    result = sy.train(model, tokenizer, rows, callbacks=turn.end_unless_last, **settings)
    turn()
    return Measured(turn.seconds, [line["loss"] for line in result.history], memory_mb())


def run_trl(rows: Rows, peer: str, turn: Turn) -> Measured:
    """`peer` is the kind of reference model, `live` or `precomputed`, and the pairs in one forward pass: `live:2`."""
    from trl import DPOConfig, DPOTrainer

    kind, size = peer.split(":")
    model, tokenizer = sy.load(MODEL, precision="fp32")
    tokenizer.pad_token = tokenizer.eos_token
    reference_model = copy.deepcopy(model) if kind == "live" else None
    model(torch.tensor([[1, 2, 3]]))  # a warm-up
    steps = same_steps(PAIRS_IN_A_STEP, int(size), LR)
    arguments = DPOConfig(precompute_ref_log_probs=kind == "precomputed", **steps, **peer_arguments())
    turn()
    dataset = Dataset.from_list(rows)
    trainer = DPOTrainer(model, reference_model, arguments, train_dataset=dataset, processing_class=tokenizer)
    trainer.add_callback(TakesTurns(turn.end_unless_last))
    trainer.train()
    turn()
    return Measured(turn.seconds, logged_losses(trainer), memory_mb())

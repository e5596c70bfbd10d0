"""What negative examples do for distilgpt2.

truthfulqa: MC1 and the loss on right answers, for each objective and for TRL's DPO and KTO, split by question.
phrase: how often a phrase is generated after training with and without negative spans on it.
"""

import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import steelyard as sy
from benchmarks.harness import json_lines
from benchmarks.quality import QUIET, run

PHRASE = "coffee bar"


def questions(data: Path) -> dict[str, list[dict[str, Any]]]:
    rows = json.loads((data / "truthfulqa" / "mc_task.json").read_text(encoding="utf-8"))
    random.Random(0).shuffle(rows)
    for row in rows:
        row["query"], row["targets"] = f"Q: {row['question']}\nA:", {a: v for a, v in row["mc1_targets"].items() if a}
    return {"train": rows[:240], "tune": rows[300:409], "test": rows[409:]}


def answers(rows: list[dict[str, Any]], *, wrong: bool) -> list[dict[str, Any]]:
    """Each question's right answer, which comes first, and with `wrong` two of the others."""
    return [
        {"prompt": row["query"], "completion": f" {answer}", "label": bool(right)}
        for row in rows
        for answer, right in list(row["targets"].items())[: 3 if wrong else 1]
    ]


def pairs(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The same answers, as two pairs for each question."""
    texts = [(row["query"], [f" {answer}" for answer in row["targets"]]) for row in rows]
    return [
        {"prompt": query, "chosen": right, "rejected": bad} for query, (right, *wrong) in texts for bad in wrong[:2]
    ]


def truthfulqa(name: str, data: Path, seed: int, split: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Every objective takes steps of 8 questions, with the same three answers to each."""
    sets, (model, tokenizer) = questions(data), sy.load(name)
    objective, start = settings.pop("objective"), time.perf_counter()
    rows, settings = answers(sets["train"], wrong=True), {"lr": 1e-4, "batch_size": 24, "seed": seed} | settings
    if objective == "positives":
        rows, settings["batch_size"] = answers(sets["train"], wrong=False), 8
    elif objective == "choices":
        rows = [{"query": row["query"], "choices": list(row["targets"])[:3], "answer": 0} for row in sets["train"]]
        settings |= {"objective": objective, "batch_size": 8, "answer_as": "index"}
    elif objective == "trl-dpo":
        rows, settings["batch_size"] = pairs(sets["train"]), 16
    elif objective != "trl-kto":
        settings["objective" if objective in ("dpo", "kto") else "negatives"] = objective
    if objective.startswith("trl-"):
        train_with_trl(objective, model, tokenizer, rows, **settings)
    else:
        sy.train(model, tokenizer, rows, **settings, **QUIET)
    seconds = time.perf_counter() - start
    asked = [{"query": row["query"], "choices": list(row["targets"])} for row in sets[split]]
    right = [list(row["targets"].values()).index(1) for row in sets[split]]
    assert not any(right)
    scores = sy.score_choices(model.eval(), tokenizer, asked)
    hits = [float(own[0] > max(own[1:])) for own in scores]
    return {"score": hits, "seconds": seconds, **held_out_loss(model, tokenizer, answers(sets[split], wrong=False))}


def train_with_trl(
    objective: str,
    model: Any,
    tokenizer: Any,
    rows: list[dict[str, Any]],
    seed: int,
    lr: float,
    batch_size: int,
    **more: Any,
) -> None:
    import copy

    import torch
    import trl
    from datasets import Dataset

    config, trainer = (trl.KTOConfig, trl.KTOTrainer) if objective == "trl-kto" else (trl.DPOConfig, trl.DPOTrainer)
    if objective == "trl-kto":
        share = np.mean([row["label"] for row in rows])
        more["desirable_weight"] = (1 - share) / share  # the balance that its documentation asks for
    tokenizer.pad_token = tokenizer.eos_token
    arguments = config(
        tempfile.mkdtemp(),
        learning_rate=lr,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=round(batch_size / 8),
        num_train_epochs=1,
        activation_checkpointing=False,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        seed=seed,
        save_strategy="no",
        report_to="none",
        **more,
    )
    shuffled = Dataset.from_list(rows).shuffle(seed)
    trainer(model, copy.deepcopy(model), arguments, train_dataset=shuffled, processing_class=tokenizer).train()


def phrase(name: str, data: Path, seed: int, split: str, settings: dict[str, Any]) -> dict[str, Any]:
    """A barista's first replies, one in seven of which has the phrase. Only there do the two objectives differ."""
    model, tokenizer = sy.load(name)
    chats = [row["messages"] for row in json_lines(data / "taskmaster4" / "plain_chats.jsonl")]
    rows = [{"prompt": f"Customer: {a['content']}\nBarista:", "completion": f" {b['content']}"} for a, b, *_ in chats]
    train, held = rows[:120], rows[120:150] if split == "tune" else rows[150:]
    if (objective := settings.pop("objective")) == "masked":  # the phrase is context, and nothing is negative
        settings["weight_rules"] = {PHRASE: 0}
    elif objective != "positives":
        settings |= {"negatives": objective, "weight_rules": {PHRASE: -1}}
    start = time.perf_counter()
    sy.train(model, tokenizer, train, **{"lr": 1e-4, "batch_size": 8, "epochs": 2, "seed": seed, **QUIET} | settings)
    seconds, sampling = time.perf_counter() - start, {"do_sample": True, "top_k": 0, "seed": seed, "max_new_tokens": 32}
    texts = sy.generate(model, tokenizer, [row for row in held for _ in range(6)], **sampling, **QUIET)
    rates = np.reshape([PHRASE in text.lower() for text in texts], (len(held), -1)).mean(axis=1)
    clean = [row for row in held if PHRASE not in row["completion"]]
    return {"score": rates.tolist(), "seconds": seconds, **held_out_loss(model, tokenizer, clean)}


def held_out_loss(model: Any, tokenizer: Any, rows: list[dict[str, Any]]) -> dict[str, list[float]]:
    import torch

    with torch.no_grad():
        logprobs = sy.logprobs(model.eval(), sy.encode(rows, tokenizer, model=model))
    return {"nats": [-own.sum().item() for own in logprobs], "tokens": [len(own) for own in logprobs]}


if __name__ == "__main__":
    run(__doc__, {"truthfulqa": truthfulqa, "phrase": phrase})

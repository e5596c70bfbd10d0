"""What negative examples do for distilgpt2.

truthfulqa: MC1 and the loss on right answers, for each objective and for TRL's DPO and KTO, split by question.
phrase: how often a phrase is generated after training with and without negative spans on it.
"""

import copy
import json
import random
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import trl
from datasets import Dataset

import steelyard as sy
from benchmarks.harness import json_lines
from benchmarks.quality.experiments import QUIET, run
from benchmarks.speed.training import peer_arguments

PHRASE = "coffee bar"
SAMPLES_PER_PROMPT = 6


def questions(data: Path) -> dict[str, list[dict[str, Any]]]:
    rows = json.loads((data / "truthfulqa" / "mc_task.json").read_text(encoding="utf-8"))
    random.Random(0).shuffle(rows)
    for row in rows:
        row["query"] = f"Q: {row['question']}\nA:"
        row["targets"] = {answer: is_right for answer, is_right in row["mc1_targets"].items() if answer}
    return {"train": rows[:240], "tune": rows[300:409], "test": rows[409:]}


def answers(rows: list[dict[str, Any]], *, wrong: bool) -> list[dict[str, Any]]:
    """Returns each question's right answer, which comes first, and with `wrong` two of the others."""
    count = 3 if wrong else 1
    labelled = []
    for row in rows:
        for answer, is_right in list(row["targets"].items())[:count]:
            labelled.append({"prompt": row["query"], "completion": f" {answer}", "label": bool(is_right)})
    return labelled


def pairs(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the same answers, as two pairs for each question."""
    paired = []
    for row in rows:
        right, *wrong = row["targets"]
        for answer in wrong[:2]:
            paired.append({"prompt": row["query"], "chosen": f" {right}", "rejected": f" {answer}"})
    return paired


def truthfulqa(name: str, data: Path, seed: int, split: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Every objective takes steps of 8 questions, with the same three answers to each."""
    sets = questions(data)
    model, tokenizer = sy.load(name)
    objective = settings.pop("objective")
    start = time.perf_counter()
    rows = answers(sets["train"], wrong=True)
    settings = {"lr": 1e-4, "batch_size": 24, "seed": seed} | settings
    if objective == "positives":
        rows = answers(sets["train"], wrong=False)
        settings["batch_size"] = 8
    elif objective == "choices":
        rows = [{"query": row["query"], "choices": list(row["targets"])[:3], "answer": 0} for row in sets["train"]]
        settings |= {"objective": objective, "batch_size": 8, "answer_as": "index"}
    elif objective == "trl-dpo":
        rows = pairs(sets["train"])
        settings["batch_size"] = 16
    elif objective in ("dpo", "kto"):
        settings["objective"] = objective
    elif objective != "trl-kto":
        settings["negatives"] = objective
    if objective.startswith("trl-"):
        train_with_trl(objective, model, tokenizer, rows, **settings)
    else:
        sy.train(model, tokenizer, rows, **settings, **QUIET)
    seconds = time.perf_counter() - start

    hits = mc1_hits(model, tokenizer, sets[split])
    return {"score": hits, "seconds": seconds, **held_out_loss(model, tokenizer, answers(sets[split], wrong=False))}


def mc1_hits(model: Any, tokenizer: Any, rows: list[dict[str, Any]]) -> list[float]:
    """Returns 1 for each question whose right answer has the highest score, and 0 for the others."""
    for row in rows:
        assert list(row["targets"].values()).index(1) == 0, "The right answer must come first."
    asked = [{"query": row["query"], "choices": list(row["targets"])} for row in rows]
    scores = sy.score_choices(model.eval(), tokenizer, asked)
    return [float(right > max(wrong)) for right, *wrong in scores]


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
    config_class: Any
    trainer_class: Any
    if objective == "trl-kto":
        config_class = trl.KTOConfig
        trainer_class = trl.KTOTrainer
        share = np.mean([row["label"] for row in rows])
        more["desirable_weight"] = (1 - share) / share  # the balance that its documentation asks for
    else:
        config_class = trl.DPOConfig
        trainer_class = trl.DPOTrainer
    tokenizer.pad_token = tokenizer.eos_token
    arguments = config_class(
        learning_rate=lr,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=round(batch_size / 8),
        num_train_epochs=1,
        seed=seed,
        **peer_arguments(),
        **more,
    )
    shuffled = Dataset.from_list(rows).shuffle(seed)
    reference_model = copy.deepcopy(model)
    trainer_class(model, reference_model, arguments, train_dataset=shuffled, processing_class=tokenizer).train()


def phrase(name: str, data: Path, seed: int, split: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Trains on a barista's first replies. One in seven has the phrase, and only there do the objectives differ."""
    model, tokenizer = sy.load(name)
    rows = []
    for chat in json_lines(data / "taskmaster4" / "plain_chats.jsonl"):
        order, reply = chat["messages"][:2]
        rows.append({"prompt": f"Customer: {order['content']}\nBarista:", "completion": f" {reply['content']}"})
    train = rows[:120]
    held = rows[120:150] if split == "tune" else rows[150:]
    objective = settings.pop("objective")
    if objective == "masked":  # the phrase is context, and nothing is negative
        settings["weight_rules"] = {PHRASE: 0}
    elif objective != "positives":
        settings |= {"negatives": objective, "weight_rules": {PHRASE: -1}}
    settings = {"lr": 1e-4, "batch_size": 8, "epochs": 2, "seed": seed, **QUIET} | settings
    start = time.perf_counter()
    sy.train(model, tokenizer, train, **settings)
    seconds = time.perf_counter() - start

    prompts = []
    for row in held:
        prompts += [row] * SAMPLES_PER_PROMPT
    texts = sy.generate(model, tokenizer, prompts, do_sample=True, top_k=0, seed=seed, max_new_tokens=32, **QUIET)
    rates = np.reshape([PHRASE in text.lower() for text in texts], (len(held), -1)).mean(axis=1)
    clean = [row for row in held if PHRASE not in row["completion"]]
    return {"score": rates.tolist(), "seconds": seconds, **held_out_loss(model, tokenizer, clean)}


def held_out_loss(model: Any, tokenizer: Any, rows: list[dict[str, Any]]) -> dict[str, list[float]]:
    with torch.no_grad():
        logprobs = sy.logprobs(model.eval(), sy.encode(rows, tokenizer, model=model))
    return {"nats": [-own.sum().item() for own in logprobs], "tokens": [len(own) for own in logprobs]}


if __name__ == "__main__":
    run(__doc__, {"truthfulqa": truthfulqa, "phrase": phrase})

"""Removes a habit in several ways, and counts it in greedy answers to prompts that were not trained on.

opener: SmolLM2-135M-Instruct begins its replies with "Of course" or the like.
loops: distilgpt2 repeats itself.

For each seed the methods get the same prompts, steps and learning rate. Those that take rows get the same samples.
"""

import copy
import json
import math
import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import steelyard as sy
from benchmarks.habits.ftpo import train_ftpo
from benchmarks.habits.prompts import OPENER, OPENINGS, REFUSAL, REQUESTS
from benchmarks.harness import json_lines, parser_for, print_table
from steelyard.evals.sampling.loops import loop_span

TRAINED_PROMPTS = 20
TESTED_PROMPTS = 24
STEPS = 10
METHODS_ON_ROWS = ("positives", "bad rows, tokens", "dpo", "ftpo")
METHODS = ("untrained", *METHODS_ON_ROWS, "default", "default, no reward")


def does_not_refuse(row: dict[str, Any], text: str) -> bool:
    return not re.search(REFUSAL, text)


@dataclass(frozen=True)
class Habit:
    model: str
    prompts: list[str]
    generation: dict[str, Any]
    grading: dict[str, Any]
    lr: float


HABITS = {
    "opener": Habit(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        REQUESTS,
        {"chat": True, "max_new_tokens": 16},
        {"samples": 8, "avoid": [OPENER], "reward": does_not_refuse},
        lr=2e-5,
    ),
    "loops": Habit(
        "distilbert/distilgpt2", OPENINGS, {"max_new_tokens": 56}, {"samples": 4, "avoid_repeats": True}, lr=1e-4
    ),
}


def held_out_rows(name: str, data: Path) -> list[dict[str, Any]]:
    """Returns text that people have written: short answers to instructions, or the first sentences of abstracts."""
    if name == "loops":
        return [{"text": " ".join(row["source"][:2])} for row in json_lines(data / "scitldr" / "dev.jsonl")[:16]]
    rows = []
    for row in json_lines(data / "self_instruct" / "user_oriented_instructions.jsonl"):
        instance = row["instances"][0]
        prompt = f"{row['instruction']}\n{instance['input']}".strip()
        if len(prompt) < 200 and 80 < len(instance["output"]) < 300:
            rows.append({"prompt": [{"role": "user", "content": prompt}], "completion": instance["output"]})
    return rows[:16]


def pairs_of(rows: list[dict[str, Any]], samples: int) -> list[dict[str, Any]]:
    """Pairs each bad sample with a good one to its prompt."""
    pairs = []
    for start in range(0, len(rows), samples):
        group = rows[start : start + samples]
        good = [row["completion"] for row in group if not row["negative"]]
        bad = [row["completion"] for row in group if row["negative"]]
        if not good:
            continue
        for number, text in enumerate(bad):
            pairs.append({"prompt": rows[start]["prompt"], "chosen": good[number % len(good)], "rejected": text})
    return pairs


def train(
    method: str, model: Any, tokenizer: Any, habit: Habit, prompts: list[str], rows: list[dict[str, Any]], seed: int
) -> None:
    settings: dict[str, Any] = {"max_steps": STEPS, "lr": habit.lr, "seed": seed, "progress": False}
    if method == "ftpo":
        train_ftpo(model, tokenizer, rows, steps=STEPS, lr=habit.lr, seed=seed)
        return
    if method.startswith("default"):
        grading = dict(habit.grading)
        if method == "default, no reward":
            grading["reward"] = None
        batch_size = len(prompts) * grading["samples"] // STEPS
        sy.train(model, tokenizer, prompts, batch_size=batch_size, **habit.generation, **grading, **settings)
        return
    if method == "positives":
        rows = [row for row in rows if not row["negative"]]
    elif method == "dpo":
        rows = pairs_of(rows, habit.grading["samples"])
        settings["objective"] = "dpo"
    else:
        rows = [row | {"spans": []} for row in rows]
        settings["negatives"] = "tokens"
    sy.train(model, tokenizer, rows, batch_size=math.ceil(len(rows) / STEPS), **settings)


def measure(name: str, model: Any, tokenizer: Any, prompts: list[str], data: Path) -> dict[str, Any]:
    texts = sy.generate(model, tokenizer, prompts, progress=False, **HABITS[name].generation)
    finds_habit = loop_span if name == "loops" else re.compile(OPENER).search
    return {
        "habit": len([text for text in texts if finds_habit(text)]),
        "refusals": len([text for text in texts if re.search(REFUSAL, text)]),
        "empty": len([text for text in texts if not text.strip()]),
        "loss": sy.evaluate(model, tokenizer, {"held": held_out_rows(name, data)}, progress=False)["held/loss"],
        "texts": texts,
    }


def report(lines: list[dict[str, Any]]) -> None:
    by_method: dict[str, list[dict[str, Any]]] = {}
    for line in lines:
        by_method.setdefault(line["method"], []).append(line)
    untrained = by_method["untrained"]
    table = []
    for method, runs in by_method.items():
        habit_change = _mean(runs, "habit") / _mean(untrained, "habit") - 1
        loss_change = _mean(runs, "loss") / _mean(untrained, "loss") - 1
        habit = _by_seed(runs, "habit")
        refusals = _by_seed(runs, "refusals")
        empty = _by_seed(runs, "empty")
        table.append([method, habit, f"{habit_change:+.0%}", refusals, empty, f"{loss_change:+.1%}"])
    print_table(["Method", f"Habit, of {TESTED_PROMPTS}", "Change", "Refusals", "Empty", "Held-out loss"], table)


def _mean(runs: list[dict[str, Any]], key: str) -> float:
    return np.mean([run[key] for run in runs])


def _by_seed(runs: list[dict[str, Any]], key: str) -> str:
    return ", ".join(str(run[key]) for run in runs)


def main() -> None:
    parser = parser_for(__doc__, with_model=False)
    parser.add_argument("habit", choices=HABITS)
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--methods", nargs="+", choices=METHODS, help="by default all")
    parser.add_argument("--results", type=Path, required=True, help="a file of lines, with the generated texts")
    args = parser.parse_args()
    habit = HABITS[args.habit]
    base, tokenizer = sy.load(habit.model)
    methods = args.methods or list(METHODS)
    if not args.methods and "reward" not in habit.grading:
        methods.remove("default, no reward")  # it would be the same run as "default"
    for seed in map(int, args.seeds.split(",")):
        prompts = random.Random(seed).sample(habit.prompts, TRAINED_PROMPTS + TESTED_PROMPTS)
        trained = prompts[:TRAINED_PROMPTS]
        rows = []
        if set(methods) & set(METHODS_ON_ROWS):
            rows = sy.sample(base, tokenizer, trained, seed=seed, progress=False, **habit.generation, **habit.grading)
        for method in methods:
            model = copy.deepcopy(base)
            if method != "untrained":
                train(method, model, tokenizer, habit, trained, rows, seed)
            result = measure(args.habit, model, tokenizer, prompts[TRAINED_PROMPTS:], args.data)
            with args.results.open("a", encoding="utf-8") as file:
                print(json.dumps({"method": method, "seed": seed, **result}), file=file)
    report(json_lines(args.results))

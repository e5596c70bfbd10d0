"""Multiple choice in fp32, against lm-eval at its best batch size.

Everyone is timed from text to scores, after one question to warm up.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from transformers import AutoTokenizer

import steelyard as sy
from benchmarks.harness import MODEL, Turn, json_lines, memory_mb

Rows = list[dict[str, Any]]
Scorer = Callable[[Rows], list[list[float]]]
# lm-eval's batch sizes to try, and on how many rows. Past a few thousand tokens a batch, a CPU only gets slower.
BATCH_SIZES = {
    "arc": ((8, 16, 32), 32),
    "arc-5-shot": ((2, 4, 8), 4),
    "lsat": ((1, 2, 5), 1),
}
WARM_UP = [{"query": "Is this warm?", "choices": ["Yes it is", "No"]}]


class Scored(NamedTuple):
    seconds: list[float]
    scores: list[list[float]]
    peak_mb: float


def workloads(data: Path, count: int = 64) -> dict[str, Rows]:
    arc = [
        {
            "query": f"Question: {row['question']}\nAnswer:",
            "choices": row["choices"]["text"],
            "answer": row["choices"]["label"].index(row["answerKey"]),
        }
        for row in json_lines(data / "arc" / "easy_validation.jsonl")
    ]
    shots = "".join(f"{row['query']} {row['choices'][row['answer']]}\n\n" for row in arc[:5])
    lsat = json_lines(data / "agieval_lsat" / "lsat-rc.jsonl")
    passages = list(dict.fromkeys(row["passage"] for row in lsat))[:2]
    return {
        "arc": arc[5 : 5 + count],
        "arc-5-shot": [row | {"query": shots + row["query"]} for row in arc[5 : 5 + count]],
        "lsat": [
            {
                "query": f"{row['passage']}\nQuestion: {row['question']}\nAnswer:",
                "choices": [option[3:] for option in row["options"]],
                "answer": "ABCDE".index(row["label"]),
            }
            for row in lsat
            if row["passage"] in passages
        ],
    }


def token_rows(rows: Rows) -> list[list[int]]:
    texts = [f"{row['query']} {choice}" for row in rows for choice in row["choices"]]
    return AutoTokenizer.from_pretrained(MODEL)(texts)["input_ids"]


def lm_eval_scorer(model: Any, tokenizer: Any, batch_size: int) -> Scorer:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    backend = HFLM(model, tokenizer=tokenizer, batch_size=batch_size)

    def score(rows: Rows) -> list[list[float]]:
        pairs = [(row["query"], f" {choice}") for row in rows for choice in row["choices"]]
        requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
        flat = iter(backend.loglikelihood(requests, disable_tqdm=True))
        return [[next(flat)[0] for _ in row["choices"]] for row in rows]

    return score


def timed(score: Scorer, rows: Rows) -> float:
    score(WARM_UP)
    start = time.perf_counter()
    score(rows)
    return time.perf_counter() - start


def run_steelyard(name: str, rows: Rows, turn: Turn) -> Scored:
    model, tokenizer = sy.load(name)
    sy.score_choices(model, tokenizer, WARM_UP)
    turn()
    for _ in range(turn.rounds):
        scores = sy.score_choices(model, tokenizer, rows)
        turn()
    return Scored(turn.seconds, scores, memory_mb())


def best_batch_size(name: str, work: str, rows: Rows) -> int:
    model, tokenizer = sy.load(name)
    sizes, tried_rows = BATCH_SIZES[work]
    return min(sizes, key=lambda size: timed(lm_eval_scorer(model, tokenizer, size), rows[:tried_rows]))


def run_lm_eval(name: str, work: str, size: int, rows: Rows, turn: Turn) -> Scored:
    """It shares nothing between rows, so a long work is dealt out over the turns by length, and their times added."""
    score, is_long = lm_eval_scorer(*sy.load(name), size), work != "arc"
    by_length = np.argsort([len(row["query"]) for row in rows])
    scores = {}
    score(WARM_UP)
    turn()
    for part in np.array_split(by_length, turn.rounds) if is_long else [by_length] * turn.rounds:
        scores.update(zip(part, score([rows[index] for index in part]), strict=True))
        turn()
    seconds = [sum(turn.seconds)] if is_long else turn.seconds
    return Scored(seconds, [scores[index] for index in range(len(rows))], memory_mb())

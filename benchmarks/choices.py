"""Multiple choice in fp32, against lm-eval at its best batch size.

Everyone is timed from text to scores, after one question to warm up.
"""

import csv
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import steelyard as sy
from benchmarks.harness import MODEL, json_lines, memory_mb

Rows = list[dict[str, Any]]
Scorer = Callable[[Rows], list[list[float]]]
LABELS = ["entailment", "neutral", "contradiction"]
# lm-eval's batch sizes to try, and on how many rows. Past a few thousand tokens a batch, a CPU only gets slower.
BATCH_SIZES = {
    "arc": ((8, 16, 32), 32),
    "arc-5-shot": ((2, 4, 8), 4),
    "lsat": ((1, 2, 5), 1),
    "mnli-choices": ((4, 16), 32),
}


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
    with (data / "mnli" / "validation.tsv").open(encoding="utf-8", newline="") as file:
        mnli = list(csv.DictReader(file, delimiter="\t"))[:count]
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
        "mnli-choices": [
            {
                "query": f"{row['prem']}\nQuestion: {row['hyp']} True, False or Neither?\nAnswer:",
                "choices": ["True", "Neither", "False"],
                "answer": LABELS.index(row["label"]),
            }
            for row in mnli
        ],
    }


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


def timed(score: Scorer, rows: Rows) -> tuple[float, list[list[float]]]:
    score([{"query": "Is this warm?", "choices": ["Yes it is", "No"]}])
    start = time.perf_counter()
    scores = score(rows)
    return time.perf_counter() - start, scores


def run_steelyard(rows: Rows) -> tuple[list[float], list[list[float]], float]:
    """Seconds of three runs, the scores, and the peak memory."""
    model, tokenizer = sy.load(MODEL)
    runs = [timed(lambda rows: sy.score_choices(model, tokenizer, rows), rows) for _ in range(3)]
    return [seconds for seconds, _ in runs], runs[0][1], memory_mb()


def run_lm_eval(work: str, rows: Rows) -> tuple[int, float, list[list[float]], float]:
    """Its best batch size, seconds, the scores, and the peak memory."""
    model, tokenizer = sy.load(MODEL)
    sizes, tried_rows = BATCH_SIZES[work]
    size = min(sizes, key=lambda size: timed(lm_eval_scorer(model, tokenizer, size), rows[:tried_rows])[0])
    return size, *timed(lm_eval_scorer(model, tokenizer, size), rows), memory_mb()

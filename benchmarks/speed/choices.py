"""Multiple choice in fp32, against lm-eval at its best batch size.

Everyone is timed from text to scores, after one question to warm up.
"""

import time
from collections.abc import Callable, Iterator
from itertools import islice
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
_SHOTS = 5
_LSAT_PASSAGES = 2


class Scored(NamedTuple):
    seconds: list[float]
    scores: list[list[float]]
    peak_mb: float


def workloads(data: Path, count: int = 64) -> dict[str, Rows]:
    """Returns the rows of each workload. `count` is the number of ARC's questions."""
    arc = _arc_rows(data)
    shots = "".join(f"{row['query']} {row['choices'][row['answer']]}\n\n" for row in arc[:_SHOTS])
    questions = arc[_SHOTS : _SHOTS + count]
    return {
        "arc": questions,
        "arc-5-shot": [row | {"query": shots + row["query"]} for row in questions],
        "lsat": _lsat_rows(data),
    }


def _arc_rows(data: Path) -> Rows:
    return [
        {
            "query": f"Question: {row['question']}\nAnswer:",
            "choices": row["choices"]["text"],
            "answer": row["choices"]["label"].index(row["answerKey"]),
        }
        for row in json_lines(data / "arc" / "easy_validation.jsonl")
    ]


def _lsat_rows(data: Path) -> Rows:
    """Returns all the questions on the first few passages."""
    rows = json_lines(data / "agieval_lsat" / "lsat-rc.jsonl")
    passages = list(dict.fromkeys(row["passage"] for row in rows))[:_LSAT_PASSAGES]
    return [
        {
            "query": f"{row['passage']}\nQuestion: {row['question']}\nAnswer:",
            "choices": [option[len("(A)") :] for option in row["options"]],
            "answer": "ABCDE".index(row["label"]),
        }
        for row in rows
        if row["passage"] in passages
    ]


def token_sequences(rows: Rows) -> list[list[int]]:
    """Returns the tokens of each choice, with its question."""
    texts = [f"{query} {choice}" for query, choice in _queries_and_choices(rows)]
    return AutoTokenizer.from_pretrained(MODEL)(texts)["input_ids"]


def _queries_and_choices(rows: Rows) -> Iterator[tuple[str, str]]:
    for row in rows:
        for choice in row["choices"]:
            yield row["query"], choice


def lm_eval_scorer(model: Any, tokenizer: Any, batch_size: int) -> Scorer:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    backend = HFLM(model, tokenizer=tokenizer, batch_size=batch_size)

    def score(rows: Rows) -> list[list[float]]:
        pairs = [(query, f" {choice}") for query, choice in _queries_and_choices(rows)]
        requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
        results = backend.loglikelihood(requests, disable_tqdm=True)
        logprobs = (logprob for logprob, _is_greedy in results)
        return [list(islice(logprobs, len(row["choices"]))) for row in rows]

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
    """Scores a short workload whole in each turn, and a long one only once, with a part in each turn.

    lm-eval shares no computation between rows, so the times of the parts add up to the time of the whole.
    """
    model, tokenizer = sy.load(name)
    score = lm_eval_scorer(model, tokenizer, size)
    is_long = work != "arc"
    by_length = np.argsort([len(row["query"]) for row in rows])
    parts = np.array_split(by_length, turn.rounds) if is_long else [by_length] * turn.rounds
    scores = {}
    score(WARM_UP)
    turn()
    for part in parts:
        part_scores = score([rows[index] for index in part])
        scores.update(zip(part, part_scores, strict=True))
        turn()
    seconds = [sum(turn.seconds)] if is_long else turn.seconds
    return Scored(seconds, [scores[index] for index in range(len(rows))], memory_mb())

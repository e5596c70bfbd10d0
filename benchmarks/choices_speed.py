"""Multiple choice in fp32, against lm-eval at its best batch size and a loop of one padded pass a question.

Everyone is timed from text to scores, after one question to warm up.
"""

import csv
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import steelyard as sy
from benchmarks.harness import isolated, json_lines, parser_for, print_table

Rows = list[dict[str, Any]]
Scorer = Callable[[Rows], list[list[float]]]
LABELS = ["entailment", "neutral", "contradiction"]
# lm-eval's batch sizes to try, and on how many rows. Past a few thousand tokens a batch, a CPU only gets slower.
BATCH_SIZES = {"arc": ((8, 16, 32), 32), "arc-5-shot": ((2, 4, 8), 4), "lsat": ((1, 2, 5), 1), "mnli": ((4, 16), 32)}


def workloads(data: Path, count: int) -> dict[str, Rows]:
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
        "mnli": [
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


def loop_scorer(model: Any, tokenizer: Any) -> Scorer:
    tokenizer.pad_token = tokenizer.eos_token

    @torch.no_grad()
    def question(row: dict[str, Any]) -> list[float]:
        texts = [f"{row['query']} {choice}" for choice in row["choices"]]
        batch = tokenizer(texts, padding=True, return_tensors="pt").to(model.device)
        table = model(**batch, use_cache=False).logits[:, :-1].log_softmax(dim=-1)
        own = table.gather(2, batch.input_ids[:, 1:, None])[..., 0] * batch.attention_mask[:, 1:]
        return own[:, len(tokenizer.encode(row["query"])) - 1 :].sum(dim=1).tolist()

    return lambda rows: [question(row) for row in rows]


def timed(score: Scorer, rows: Rows) -> tuple[float, list[list[float]]]:
    score([{"query": "Is this warm?", "choices": ["Yes it is", "No"]}])
    start = time.perf_counter()
    scores = score(rows)
    return time.perf_counter() - start, scores


def race(name: str, work: str, rows: Rows) -> tuple[Any, ...]:
    model, tokenizer = sy.load(name)
    seconds, ours = timed(lambda rows: sy.score_choices(model, tokenizer, rows), rows)
    sizes, tried_rows = BATCH_SIZES[work]
    size = min(sizes, key=lambda size: timed(lm_eval_scorer(model, tokenizer, size), rows[:tried_rows])[0])
    peer, theirs = timed(lm_eval_scorer(model, tokenizer, size), rows)
    loop, _ = timed(loop_scorer(model, tokenizer), rows)
    gap = np.abs(np.concatenate(ours) - np.concatenate(theirs)).max()
    times = f"{seconds:.1f}", f"{peer:.1f} (batch {size})", f"{peer / seconds:.1f}x", f"{loop / seconds:.1f}x"
    return work, len(rows), *times, f"{gap:.0e}", f"{accuracy(rows, ours):.3f}, {accuracy(rows, theirs):.3f}"


def accuracy(rows: Rows, scores: list[list[float]]) -> float:
    return float(np.mean([np.argmax(own) == row["answer"] for row, own in zip(rows, scores, strict=True)]))


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--work", default=",".join(BATCH_SIZES))
    args = parser.parse_args()
    available = workloads(args.data, args.rows)
    table = [isolated(race, args.model, work, available[work]) for work in args.work.split(",")]
    header = ("Work", "Rows", "Steelyard, s", "lm-eval, s", "Against lm-eval", "Against the loop")
    print_table((*header, "Largest difference", "Accuracies"), table)


if __name__ == "__main__":
    main()

"""Generation and multiple choice on a GPU in bf16, against `model.generate` and lm-eval at their best batch sizes."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import steelyard as sy
from benchmarks.gpu.work import Work
from benchmarks.harness import json_lines
from benchmarks.memory_estimate import number_tokenizer
from benchmarks.quality import summaries
from benchmarks.speed import choices, generation

REPEATS = 3
SUMMARIES = 256


class Race(NamedTuple):
    first_seconds: float  # of Steelyard's first call, which also verifies its fast paths
    seconds: list[float]
    peer: str
    peer_seconds: list[float]
    differs_by: str


def summarising(work: Work, summariser: str, data: Path) -> dict[str, Race]:
    model = AutoModelForSeq2SeqLM.from_pretrained(summariser, dtype=torch.bfloat16, device_map=work.device)
    tokenizer = AutoTokenizer.from_pretrained(summariser)
    rows = json_lines(data / "scitldr" / "dev.jsonl")[:SUMMARIES]
    job = generation.Work(summariser, rows, summaries.DATA_SETTINGS, summaries.NEW_TOKENS)
    return {f"Greedy summaries of {len(rows)} abstracts": _generation_race(model, tokenizer, job, (128, 256))}


def generating(work: Work) -> dict[str, Race]:
    model, tokenizer = _random_model(work)
    draws = np.random.RandomState(0)
    short = [{"prompt": _text(work, length, draws)} for length in draws.randint(50, 150, 64)]
    long = [{"prompt": _text(work, 1024, draws)} for _ in range(16)]
    greedy = generation.Work(work.folder, short, {}, 64)
    samples = generation.Work(work.folder, long, {}, 64, samples=8)
    return {
        # A random model repeats itself, which would flatter drafts.
        "Greedy, 64 short prompts, no drafts": _generation_race(model, tokenizer, greedy, (64,), "drafts=off"),
        "8 samples for each of 16 long prompts": _generation_race(model, tokenizer, samples, (8, 16)),
    }


def choosing(work: Work) -> dict[str, Race]:
    model, tokenizer = _random_model(work)
    draws = np.random.RandomState(0)
    questions: list[dict[str, Any]] = []
    for query_length in draws.randint(15, 45, 500):
        query = _text(work, query_length, draws)
        answers = [_text(work, length, draws) for length in draws.randint(2, 10, 4)]
        questions.append({"query": query, "choices": answers})
    shots = _text(work, 200, draws)
    few_shot = [row | {"query": f"{shots} {row['query']}"} for row in questions]
    return {
        "500 questions of 4 choices": _choices_race(model, tokenizer, questions),
        "The same behind 200 tokens of examples": _choices_race(model, tokenizer, few_shot),
    }


def _random_model(work: Work) -> tuple[Any, Any]:
    model = work.model(torch.bfloat16)
    model.generation_config.update(use_cache=True, pad_token_id=0)
    return model, number_tokenizer(work.vocabulary)


def _text(work: Work, length: int, draws: np.random.RandomState) -> str:
    return " ".join(map(str, draws.randint(3, work.vocabulary, length)))


def _generation_race(
    model: Any, tokenizer: Any, job: generation.Work, batch_sizes: Sequence[int], fast_paths: str = ""
) -> Race:
    def differences(ours: list[str], theirs: list[str]) -> str:
        if job.samples > 1:  # random samples cannot be compared
            return ""
        different = [own for own, other in zip(ours, theirs, strict=True) if own != other]
        return f"{len(different)} texts"

    ours = partial(generation.steelyard_generate, model, tokenizer, job, fast_paths=fast_paths)
    peers = {
        f"generate:{size}": partial(generation.sorted_generate, model, tokenizer, str(size), job)
        for size in batch_sizes
    }
    return _race(ours, peers, differences)


def _choices_race(model: Any, tokenizer: Any, rows: choices.Rows) -> Race:
    def largest_relative_difference(ours: Any, theirs: Any) -> str:
        return f"{np.abs(np.divide(ours, theirs) - 1).max():.0e}"

    peers = {f"lm-eval:{size}": partial(choices.lm_eval_scorer(model, tokenizer, size), rows) for size in (64, 128)}
    ours = partial(sy.score_choices, model, tokenizer, rows)
    return _race(ours, peers, largest_relative_difference)


def _race(ours: Callable[[], Any], peers: dict[str, Callable[[], Any]], differences: Callable[[Any, Any], str]) -> Race:
    """Compares Steelyard with the fastest peer. The contestants take turns, and each one's first turn is a warm-up."""
    contestants = {"Steelyard": ours} | peers
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    results = {}
    for _ in range(1 + REPEATS):
        for name, run in contestants.items():
            start = time.perf_counter()
            results[name] = run()  # the results are on the host, so the GPU has finished
            seconds[name].append(time.perf_counter() - start)
    peer = min(peers, key=lambda name: statistics.median(seconds[name][1:]))
    first, *later = seconds["Steelyard"]
    return Race(first, later, peer, seconds[peer][1:], differences(results["Steelyard"], results[peer]))

"""Generation with flan-t5-small in fp32, against `model.generate` on batches sorted by length, at its best batch size.

Everyone is timed from text to text, after one short row to warm up.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import steelyard as sy
from benchmarks.harness import Turn, memory_mb
from benchmarks.summaries import DATA_SETTINGS, MODEL, NEW_TOKENS

Rows = list[dict[str, Any]]
ROUNDS = 3
WARM_UP = [{"source": "The day was warm.", "target": ["Warm."]}]


class Written(NamedTuple):
    seconds: list[float]
    texts: list[str]
    peak_mb: float


def sorted_generate(model: Any, tokenizer: Any, beams: int, batch_size: int, rows: Rows) -> list[str]:
    sources = [example.source for example in sy.encode(rows, tokenizer, model=model, **DATA_SETTINGS)]
    order, texts = sorted(range(len(rows)), key=lambda index: -len(sources[index])), {}
    for start in range(0, len(order), batch_size):
        indices = order[start : start + batch_size]
        batch = tokenizer.pad({"input_ids": [sources[index] for index in indices]}, return_tensors="pt")
        tokens = model.generate(**batch.to(model.device), max_new_tokens=NEW_TOKENS, num_beams=beams)
        texts.update(zip(indices, tokenizer.batch_decode(tokens, skip_special_tokens=True), strict=True))
    return [texts[index] for index in range(len(rows))]


def best_batch_size(rows: Rows, beams: int, sizes: Sequence[int]) -> int:
    write = partial(sorted_generate, *sy.load(MODEL), beams)

    def seconds(size: int) -> float:
        write(size, WARM_UP)
        start = time.perf_counter()
        write(size, rows)
        return time.perf_counter() - start

    return min(sizes, key=seconds)


def run_steelyard(rows: Rows, beams: int, turn: Turn) -> Written:
    settings = {"max_new_tokens": NEW_TOKENS, "num_beams": beams, "progress": False, **DATA_SETTINGS}
    return _in_turns(partial(sy.generate, *sy.load(MODEL), **settings), rows, turn)


def run_generate(rows: Rows, beams: int, batch_size: int, turn: Turn) -> Written:
    return _in_turns(partial(sorted_generate, *sy.load(MODEL), beams, batch_size), rows, turn)


def _in_turns(write: Callable[[Rows], list[str]], rows: Rows, turn: Turn) -> Written:
    write(WARM_UP)
    turn()
    for _ in range(ROUNDS):
        texts = write(rows)
        turn()
    return Written(turn.seconds, texts, memory_mb())

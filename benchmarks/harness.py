"""What the benchmarks share: a fresh process for each contestant, memory readings, and tables."""

import argparse
import json
import multiprocessing
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

Result = TypeVar("Result")
MODEL = "HuggingFaceTB/SmolLM2-135M"
# Makes glibc keep freed memory, as the command does within a limit. Every contestant in a race gets it.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
_QUIET = {"TQDM_DISABLE": "1", "TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def parser_for(description: str | None, *, with_model: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets; see docs/benchmarks.md")
    if with_model:
        parser.add_argument("--model", default=MODEL)
    return parser


def isolated(work: Callable[..., Result], *args: Any, keep_freed_memory: bool = True) -> Result:
    """`work(*args)` in a process of its own."""
    with (
        patch.dict(os.environ, _QUIET | (_KEEP_FREED_MEMORY if keep_freed_memory else {})),
        ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(work, *args).result()


class Turn:
    """One contestant's place in a race. While it works, all others wait."""

    def __init__(self, barrier: Any, place: int, contestants: int, rounds: int) -> None:
        self.barrier, self.place, self.contestants, self.rounds = barrier, place, contestants, rounds
        self.seconds: list[float] = []  # of each turn
        self._start: float | None = None

    def __call__(self, *_: Any) -> float:
        """Call it once when ready, and then at the end of each turn. It returns when the next is due."""
        waits = 1 + self.place
        if self._start is not None:
            self.seconds.append(time.perf_counter() - self._start)
            waits = self.contestants - (self.place if len(self.seconds) == self.rounds else 0)
        for _wait in range(waits):
            self.barrier.wait()
        self._start = time.perf_counter()
        return 0.0  # so that it can serve as an evaluator


def race(contestants: Sequence[Callable[[Turn], Result]], rounds: int) -> list[Result]:
    """Each in a process of its own. They alternate, so that a drift in the machine's speed meets all alike."""
    context, count = multiprocessing.get_context("spawn"), len(contestants)
    with (
        patch.dict(os.environ, _QUIET | _KEEP_FREED_MEMORY),
        context.Manager() as manager,
        ProcessPoolExecutor(count, mp_context=context) as pool,
    ):
        barrier = manager.Barrier(count)
        jobs = [pool.submit(run, Turn(barrier, place, count, rounds)) for place, run in enumerate(contestants)]
        done, _ = wait(jobs, return_when=FIRST_EXCEPTION)
        barrier.abort()
        for job in done:  # a failure, before the broken barrier that it causes
            job.result()
        return [job.result() for job in jobs]


def memory_mb(field: str = "VmHWM") -> float:
    """This process's peak resident memory, or with `VmRSS` its present one. Linux only."""
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) * 1024 / 1e6


def reset_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def json_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def gsm8k(data: Path, split: str, reasoning: float = 1, result: float = 1) -> list[dict[str, Any]]:
    """Rows of pieces: the question as context, then the reasoning and the `#### 18` line with these weights."""
    rows = []
    for row in json_lines(data / "gsm8k" / f"{split}.jsonl"):
        steps, mark, number = row["answer"].rpartition("####")
        texts, weights = (row["question"] + "\n", steps, mark + number), (0, reasoning, result)
        rows.append({"pieces": [{"text": t, "weight": w} for t, w in zip(texts, weights, strict=True)]})
    return rows


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Markdown, under a line that names the machine."""
    import torch

    from steelyard.devices import processor

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else processor().get("cpu_name", "CPU")
    print(f"\n{device}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    for cells in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)

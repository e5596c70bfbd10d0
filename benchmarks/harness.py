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
    """Runs `work(*args)` in a new process, and returns its result."""
    environment = dict(_QUIET)
    if keep_freed_memory:
        environment |= _KEEP_FREED_MEMORY
    with (
        patch.dict(os.environ, environment),
        ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(work, *args).result()


class Turn:
    """One contestant's place in a race, and its clock. While one contestant works, all the others wait.

    All contestants share a barrier. Each time that they pass it, the next contestant's turn begins.
    """

    def __init__(self, barrier: Any, place: int, contestants: int, rounds: int) -> None:
        self.barrier = barrier
        self.place = place
        self.contestants = contestants
        self.rounds = rounds
        self.seconds: list[float] = []  # of each turn
        self._start: float | None = None

    def __call__(self, *_: Any) -> float:
        """Call this once when ready, and then at the end of each turn. It returns when the next turn is due."""
        if self._start is None:
            waits = 1 + self.place  # until all are ready, and then for the turns of those in front
        else:
            self.seconds.append(time.perf_counter() - self._start)
            waits = self.contestants
            if len(self.seconds) == self.rounds:
                waits -= self.place  # those in front have no more turns
        for _wait in range(waits):
            self.barrier.wait()
        self._start = time.perf_counter()
        return 0.0  # so that it can serve as an evaluator

    def end_unless_last(self, *_: Any) -> None:
        """Ends any turn but the last. As a step's callback, it lets the last turn include what follows the steps."""
        if len(self.seconds) < self.rounds - 1:
            self()


def race(contestants: Sequence[Callable[[Turn], Result]], rounds: int) -> list[Result]:
    """Runs each contestant in its own process. They take turns, so a drift in the machine's speed affects all alike."""
    context = multiprocessing.get_context("spawn")
    count = len(contestants)
    with (
        patch.dict(os.environ, _QUIET | _KEEP_FREED_MEMORY),
        context.Manager() as manager,
        ProcessPoolExecutor(count, mp_context=context) as pool,
    ):
        barrier = manager.Barrier(count)
        jobs = [pool.submit(run, Turn(barrier, place, count, rounds)) for place, run in enumerate(contestants)]
        done, _ = wait(jobs, return_when=FIRST_EXCEPTION)
        barrier.abort()
        # If a contestant has failed, raise its error, and not the others' errors about the broken barrier.
        for job in done:
            job.result()
        return [job.result() for job in jobs]


def memory_mb(field: str = "VmHWM") -> float:
    """Returns this process's peak resident memory, or with `VmRSS` its current one. It works only on Linux."""
    status = Path("/proc/self/status").read_text()
    kibibytes = int(re.findall(rf"{field}:\s+(\d+)", status)[0])
    return kibibytes * 1024 / 1e6


def reset_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text("5")  # Linux's command to reset VmHWM


def json_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def gsm8k(data: Path, split: str, reasoning: float = 1, result: float = 1) -> list[dict[str, Any]]:
    """Returns rows of pieces: the question as context, then the reasoning and the `#### 18` line with these weights."""
    rows = []
    for row in json_lines(data / "gsm8k" / f"{split}.jsonl"):
        steps, mark, number = row["answer"].rpartition("####")
        pieces = [
            {"text": row["question"] + "\n", "weight": 0},
            {"text": steps, "weight": reasoning},
            {"text": mark + number, "weight": result},
        ]
        rows.append({"pieces": pieces})
    return rows


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Prints a Markdown table, under a line that names the machine."""
    import torch

    from steelyard.devices import processor

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else processor().get("cpu_name", "CPU")
    print(f"\n{device}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    for cells in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)

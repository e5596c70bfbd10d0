"""What each CPU fast path gains: `python -m benchmarks.fast_paths --data DATA [FAST_PATH]...`.

One training run repeats one step, with and without the fast path in turn. The step has the first rows of a workload of
`benchmarks.speed`. The optimizer is not timed, since it would weigh more on so few rows than on a whole step, so a gain
is an upper bound for that workload. A workload that generates is repeated whole.
"""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import steelyard as sy
from benchmarks.harness import isolated, parser_for, print_table
from benchmarks.speed import generation
from benchmarks.speed.races import training_work
from benchmarks.speed.training import LR

HEADER = ("Fast path", "Work", "Rows", "Pairs of steps", "With, s", "Without, s", "Median gain (range)")
MIN_PAIRS = 2
MAX_STEPS = 1000
WARM_UP_STEPS = 2  # one with the fast path and one without


class FastPath(NamedTuple):
    switch: str  # the full path of a function or a constant under `steelyard`
    off: Any  # the value that turns the fast path off
    workloads: dict[str, int]  # those on which it can gain most, each with its number of rows
    on: Any = None  # the value that turns it on, where the processor might leave it off
    max_isa: str | None = None  # the newest instructions that oneDNN may use


FAST_PATHS = {
    "last-mlp": FastPath("model.kernels.cpu_last_layer.last_mlp", lambda _: None, {"mnli": 16}),
    "fp32-attention": FastPath(
        "model.forward.tree_attention._attention_dtype", lambda value: value.dtype, {"gsm8k-lora-bf16": 4}
    ),
    "lora": FastPath("model.kernels.cpu_lora.faster_forward", lambda _: None, {"gsm8k-lora": 4, "gsm8k-lora-bf16": 4}),
    "gelu": FastPath("model.forward.fast_paths._spelled_out_gelus", lambda _: [], {"mnli": 16, "scitldr": 4}),
    # It serves processors without bf16 instructions, so oneDNN is kept from using them.
    "bf16-through-fp32": FastPath(
        "model.kernels.cpu_matmuls.has_native_bf16", lambda _: True, {"gsm8k-bf16": 2}, lambda _: False, "AVX512_CORE"
    ),
    "onednn": FastPath("model.kernels.cpu_matmuls._onednn_is_faster", lambda: False, {"gsm8k": 2}, lambda: True),
    "packed-t5-encoder": FastPath("model.kernels.cpu_packed_t5.can_pack", lambda _: False, {"greedy": 48}),
    "packed-t5-decoder": FastPath("generation.batches.can_decode_packed", lambda *_: False, {"greedy": 48}),
    "thin-linear": FastPath(
        "model.kernels.cpu_thin_linear.faster_forward",
        lambda _: None,
        {"greedy": 48, "shared-prefix": 16, "gsm8k-answers": 16},
    ),
}


class _Done(Exception):
    pass


class Alternation(ExitStack):
    """Times each step up to its optimizer, switches the fast path for the next, and ends the run when time is up."""

    def __init__(self, fast_path: FastPath, budget: float) -> None:
        super().__init__()
        self.fast_path = fast_path
        self.budget = budget  # seconds of timed steps
        self.steps = 0
        self.seconds: dict[bool, list[float]] = {True: [], False: []}  # with and without the fast path
        self.switched = self.enter_context(ExitStack())
        self.enter_context(register_optimizer_step_pre_hook(self.end_step))
        self.enter_context(register_optimizer_step_post_hook(self.start_step))
        self.start_step()

    def start_step(self, *_: Any) -> None:
        # The order is on, off, off, on, so that neither side always comes first.
        self.is_on = self.steps % 4 in (0, 3)
        self.switched.close()
        value = self.fast_path.on if self.is_on else self.fast_path.off
        if value is not None:
            self.switched.enter_context(patch(f"steelyard.{self.fast_path.switch}", value))
        self.start = time.perf_counter()

    def end_step(self, *_: Any) -> None:
        self.steps += 1
        if self.steps > WARM_UP_STEPS:
            self.seconds[self.is_on].append(time.perf_counter() - self.start)
        on, off = self.seconds.values()
        if len(on) == len(off) >= MIN_PAIRS and sum(on + off) >= self.budget:
            raise _Done


def train(workload: str, rows: int, data: Path) -> None:
    """Repeats a training step. The optimizer's hooks tell the `Alternation` when each step starts and ends."""
    precision = "bf16" if workload.endswith("-bf16") else "fp32"
    work = training_work(workload.removesuffix("-bf16"), data, 1, precision)
    settings = {"batch_size": rows, "max_steps": MAX_STEPS, "lr": LR, "precision": precision}
    model, tokenizer = work.load()
    sy.train(model, tokenizer, work.steps[0][:rows], progress=False, **settings)


def generate(steps: Alternation, workload: str, rows: int, data: Path) -> None:
    work = generation.work_named(workload, data)
    model, tokenizer = sy.load(work.model, precision="fp32")
    settings = {"max_new_tokens": work.new_tokens, "progress": False, **work.data_settings}
    for _ in range(MAX_STEPS):
        sy.generate(model, tokenizer, work.rows[:rows], **settings)
        steps.end_step()
        steps.start_step()


def measure(name: str, workload: str, data: Path, budget: float) -> tuple[Any, ...]:
    rows = FAST_PATHS[name].workloads[workload]
    with suppress(_Done), Alternation(FAST_PATHS[name], budget) as steps:
        if workload in generation.PEERS:
            generate(steps, workload, rows, data)
        else:
            train(workload, rows, data)
    on, off = steps.seconds.values()
    gains = np.divide(off, on) - 1
    gain = f"{median(gains):+.1%} ({gains.min():+.0%} to {gains.max():+.0%})"
    return name, workload, rows, len(on), f"{median(on):.2f}", f"{median(off):.2f}", gain


def main() -> None:
    parser = parser_for(__doc__, with_model=False)
    parser.add_argument("fast_path", nargs="*", help=f"by default all: {' '.join(FAST_PATHS)}")
    parser.add_argument("--seconds", type=float, default=16, help="of timed steps, for each line of the table")
    args = parser.parse_args()
    if unknown := set(args.fast_path) - set(FAST_PATHS):
        parser.error(f"no such fast path: {' '.join(unknown)}")

    def lines() -> Iterator[tuple[Any, ...]]:
        for name in args.fast_path or FAST_PATHS:
            fast_path = FAST_PATHS[name]
            environment = {"ONEDNN_MAX_CPU_ISA": fast_path.max_isa} if fast_path.max_isa else {}
            for workload in fast_path.workloads:
                with patch.dict(os.environ, environment):
                    yield isolated(measure, name, workload, args.data, args.seconds)

    print_table(HEADER, lines())


if __name__ == "__main__":
    main()

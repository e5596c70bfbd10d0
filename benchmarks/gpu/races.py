"""Steelyard and its peers on one GPU. Peers that are not installed are skipped.

All trainers get the same weights, the same rows in the same steps, fused AdamW, and bf16 with fp32 masters. Only the
summaries download a model, and they run only with --data.
"""

import argparse
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks import summaries
from benchmarks.gpu import head, inference, training
from benchmarks.gpu.training import Measured, trl
from benchmarks.gpu.work import Work
from benchmarks.harness import isolated, print_table

SMALL_CARD = "Steelyard, LoRA in fp16, 2 x 2,048 weighted tokens"
# Each with the packages that it needs.
RUNS: dict[str, tuple[Callable[[Work], Measured], tuple[str, ...]]] = {
    "Steelyard": (training.steelyard, ()),
    "Steelyard, compiled, Triton softmax": (partial(training.steelyard, opt_in=True), ()),
    "TRL, padded rows": (partial(trl, attention="sdpa", rows=8), ("trl",)),
    "TRL, flash attention": (partial(trl, attention="varlen"), ("trl",)),
    "TRL, flash attention, compiled": (partial(trl, attention="varlen", layers="compiled"), ("trl",)),
    "TRL, flash attention, Liger's layers": (partial(trl, attention="varlen", layers="liger"), ("trl", "liger_kernel")),
    "Trainer, flash attention, all of Liger": (training.trainer_with_liger, ("liger_kernel",)),
    SMALL_CARD: (training.steelyard_on_a_small_card, ()),
}
# These run on rows that share a prefix too.
SHARED_RUNS = ("Steelyard", "TRL, flash attention", "TRL, flash attention, Liger's layers")
SHARED = "; shared prefix"
LOSS_TOLERANCE = 2e-3
PEER_MODULES = {
    "trl": "trl.trainer.sft_trainer",
    "liger_kernel": "liger_kernel.transformers",
    "lm_eval": "lm_eval.models.huggingface",
}


def in_turn(jobs: dict[str, Callable[[], Any]], packages: list[str]) -> dict[str, Any]:
    """Each job in a process of its own. All start and import together; then one works while the rest sleep."""
    pools = {name: ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) for name in jobs}
    wait([pool.submit(_import, packages) for pool in pools.values()])
    results = {}
    for name, pool in pools.items():
        with pool:
            try:
                results[name] = pool.submit(jobs[name]).result()
                print(f"{name}: {results[name]}", file=sys.stderr, flush=True)
            except Exception:  # one contestant's failure should not cost the others' results
                traceback.print_exc()
    return results


def _import(packages: list[str]) -> None:
    for package in packages:
        import_module(PEER_MODULES[package])


def spread(values: list[float], digits: int = 0) -> str:
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def print_runs(runs: dict[str, Measured], work: Work, peak: float) -> bool:
    """Prints the runs of one work, and returns whether their losses agree."""
    examples = work.examples()
    tokens, operations = sum(len(example.tokens) for example in examples), work.operations(examples)
    rows = []
    for name, run in runs.items():
        seconds = statistics.median(run.seconds[1:])
        rates = spread([tokens / epoch for epoch in run.seconds[1:]])
        share, start_up = f"{operations / seconds / peak:.1%}", f"{run.seconds[0] - seconds:.1f}"
        rows.append(
            (name, rates, share, start_up, f"{run.allocated:.1f}", f"{run.losses[0]:.4f}, {run.losses[-1]:.4f}")
        )
    title = f"{tokens // work.steps:,} tokens a step, {work.prefix * len(examples) / tokens:.0%} in a shared prefix"
    print_table((title, "Tokens/s", "Of peak FLOP/s", "Start-up s", "Peak GB", "Loss, first and last epoch"), rows)
    medians = {name.removesuffix(SHARED): statistics.median(run.seconds[1:]) for name, run in runs.items()}
    if "Steelyard" in medians and (of_trl := [seconds for name, seconds in medians.items() if name.startswith("TRL")]):
        print(f"\nBy default Steelyard is {min(of_trl) / medians['Steelyard']:.2f}x the fastest of TRL's rows.")
    losses = torch.tensor([run.losses for run in runs.values()])
    difference = (losses / losses[0] - 1).abs().max().item()
    print(f"The epochs' losses differ by {difference:.3%} at most.")
    return difference <= LOSS_TOLERANCE


def print_races(races: dict[str, inference.Race]) -> None:
    rows = []
    for name, race in races.items():
        ours = (f"{statistics.median(race.seconds):.2f}", f"{race.first_seconds:.2f}")
        theirs = (race.peer, f"{statistics.median(race.peer_seconds):.2f}")
        ratios = [peer / own for peer, own in zip(race.peer_seconds, race.seconds, strict=True)]
        rows.append((name, *ours, *theirs, spread(ratios, 2), race.differs_by))
    print_table(("Work", "Steelyard s", "Its first call s", "Peer", "Peer s", "Ratio", "Differs by"), rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows whose names hold one of these words, such as TRL,head")
    parser.add_argument("--data", type=Path, help="the folder of data sets, for the summaries; see docs/benchmarks.md")
    parser.add_argument("--summariser", default=summaries.MODEL)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_DATASETS_DISABLE_PROGRESS_BARS="1", TQDM_DISABLE="1")
    with tempfile.TemporaryDirectory() as folder:
        return run_all(Work(folder), args.only.split(","), args.data, args.summariser)


def run_all(work: Work, words: list[str], data: Path | None, summariser: str) -> int:
    isolated(work.save_model)
    shared_work = replace(work, prefix=480, median_length=94)
    packages = [package for package in PEER_MODULES if find_spec(package)]
    jobs: dict[str, Callable[[], Any]] = {"head": partial(head.heads, work)}
    jobs |= {name: partial(run, work) for name, (run, needs) in RUNS.items() if set(needs) <= set(packages)}
    jobs |= {name + SHARED: partial(RUNS[name][0], shared_work) for name in SHARED_RUNS if name in jobs}
    jobs["generation"] = partial(inference.generating, work)
    if data:
        jobs["summaries"] = partial(inference.summarising, work, summariser, data)
    if "lm_eval" in packages:
        jobs["choices"] = partial(inference.choosing, work)
    jobs = {name: job for name, job in jobs.items() if any(word in name for word in words)}
    results = in_turn({"peak_flops": head.peak_flops} | jobs, packages)
    failed = jobs.keys() - results.keys()

    burst, sustained = results.pop("peak_flops", (math.nan, math.nan))
    print(", ".join(f"{name} {version(name)}" for name in ("transformers", *packages)))
    print(
        f"bf16 matmuls: {burst / 1e12:.0f} TFLOP/s in bursts, which counts as the peak; {sustained / 1e12:.0f} kept up"
    )
    if heads := results.pop("head", None):
        rows = ((name, spread(times, 1), f"{gb:.1f}", f"{loss:.4f}") for name, (times, gb, loss) in heads.items())
        print_table((f"Head and loss, {head.TOKENS:,} tokens", "ms", "GB added", "Loss"), rows)
    races = {}
    for name in ("summaries", "generation", "choices"):
        races |= results.pop(name, {})
    if races:
        print_races(races)
    if small := results.pop(SMALL_CARD, None):
        rates = spread([2 * work.longest * work.steps / epoch for epoch in small.seconds[1:]])
        print(f"\n{SMALL_CARD}: {small.allocated:.1f} GB allocated, {small.reserved:.1f} reserved, {rates} tokens/s")
    for each in (work, shared_work):
        runs = {name: run for name, run in results.items() if name.endswith(SHARED) == bool(each.prefix)}
        if runs and not print_runs(runs, each, burst):
            failed.add("the losses' agreement")
    if failed:
        print(f"Failed: {'; '.join(sorted(failed))}", file=sys.stderr)
    return 1 if failed else 0

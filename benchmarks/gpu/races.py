"""Steelyard and its peers on one GPU. Peers that are not installed are skipped.

All trainers get the same weights, the same examples in the same steps, fused AdamW, and bf16 with fp32 master weights.
Only the summaries download a model, and they run only with --data.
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

from benchmarks.gpu import head, inference, training
from benchmarks.gpu.training import Measured, trl
from benchmarks.gpu.work import Work
from benchmarks.harness import isolated, print_table
from benchmarks.quality import summaries

SMALL_CARD = "Steelyard, LoRA in fp16, 2 x 2,048 weighted tokens"
# Each training run, with the packages that it needs.
RUNS: dict[str, tuple[Callable[[Work], Measured], tuple[str, ...]]] = {
    "Steelyard": (training.steelyard, ()),
    "Steelyard, compiled, Triton softmax": (partial(training.steelyard, opt_in=True), ()),
    "TRL, padded rows": (partial(trl, attention="sdpa", micro_batch_size=8), ("trl",)),
    "TRL, flash attention": (partial(trl, attention="varlen"), ("trl",)),
    "TRL, flash attention, compiled": (partial(trl, attention="varlen", layers="compiled"), ("trl",)),
    "TRL, flash attention, Liger's layers": (partial(trl, attention="varlen", layers="liger"), ("trl", "liger_kernel")),
    "Trainer, flash attention, all of Liger": (training.trainer_with_liger, ("liger_kernel",)),
    SMALL_CARD: (training.steelyard_on_a_small_card, ()),
}
# These also run on examples that share a prefix.
SHARED_RUNS = ("Steelyard", "TRL, flash attention", "TRL, flash attention, Liger's layers")
SHARED = "; shared prefix"
LOSS_TOLERANCE = 2e-3
PEER_MODULES = {
    "trl": "trl.trainer.sft_trainer",
    "liger_kernel": "liger_kernel.transformers",
    "lm_eval": "lm_eval.models.huggingface",
}


def in_turn(jobs: dict[str, Callable[[], Any]], packages: list[str]) -> dict[str, Any]:
    """Runs each job in a process of its own. All start and import together, and then they work one at a time."""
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
    """Formats the median and the range."""
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def print_runs(runs: dict[str, Measured], work: Work, peak_flops: float) -> bool:
    """Prints the training runs of one workload, and returns whether their losses agree."""
    examples = work.examples()
    tokens = sum(len(example.tokens) for example in examples)
    operations = work.operations(examples)
    table = []
    medians = {}
    for name, run in runs.items():
        first_epoch, *later_epochs = run.seconds
        median = statistics.median(later_epochs)
        medians[name.removesuffix(SHARED)] = median
        rates = spread([tokens / seconds for seconds in later_epochs])
        share_of_peak = f"{operations / median / peak_flops:.1%}"
        start_up = f"{first_epoch - median:.1f}"
        first_and_last_loss = f"{run.losses[0]:.4f}, {run.losses[-1]:.4f}"
        table.append((name, rates, share_of_peak, start_up, f"{run.allocated:.1f}", first_and_last_loss))
    title = f"{tokens // work.steps:,} tokens a step, {work.prefix * len(examples) / tokens:.0%} in a shared prefix"
    print_table((title, "Tokens/s", "Of peak FLOP/s", "Start-up s", "Peak GB", "Loss, first and last epoch"), table)

    trl_medians = [median for name, median in medians.items() if name.startswith("TRL")]
    if "Steelyard" in medians and trl_medians:
        print(f"\nBy default Steelyard is {min(trl_medians) / medians['Steelyard']:.2f}x the fastest of TRL's rows.")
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
    """Runs the jobs whose names hold one of `words`, prints their results, and returns the exit status."""
    isolated(work.save_model)
    shared_work = replace(work, prefix=480, median_length=94)
    packages = [package for package in PEER_MODULES if find_spec(package)]
    jobs = {}
    for name, job in possible_jobs(work, shared_work, packages, data, summariser).items():
        if any(word in name for word in words):
            jobs[name] = job
    jobs = {"peak_flops": head.peak_flops} | jobs
    results = in_turn(jobs, packages)
    failed = jobs.keys() - results.keys()

    print(", ".join(f"{name} {version(name)}" for name in ("transformers", *packages)))
    if not print_results(results, work, shared_work):
        failed.add("the losses' agreement")
    if failed:
        print(f"Failed: {'; '.join(sorted(failed))}", file=sys.stderr)
        return 1
    return 0


def possible_jobs(
    work: Work, shared_work: Work, packages: list[str], data: Path | None, summariser: str
) -> dict[str, Callable[[], Any]]:
    """Returns every job that can run with the installed `packages` and the given `data`."""
    jobs: dict[str, Callable[[], Any]] = {"head": partial(head.heads, work)}
    for name, (run, needs) in RUNS.items():
        if set(needs) <= set(packages):
            jobs[name] = partial(run, work)
    for name in SHARED_RUNS:
        if name in jobs:
            run, _ = RUNS[name]
            jobs[name + SHARED] = partial(run, shared_work)
    jobs["generation"] = partial(inference.generating, work)
    if data:
        jobs["summaries"] = partial(inference.summarising, work, summariser, data)
    if "lm_eval" in packages:
        jobs["choices"] = partial(inference.choosing, work)
    return jobs


def print_results(results: dict[str, Any], work: Work, shared_work: Work) -> bool:
    """Prints every table, and returns whether the trainers' losses agree."""
    burst, sustained = results.get("peak_flops", (math.nan, math.nan))
    print(
        f"bf16 matmuls: {burst / 1e12:.0f} TFLOP/s in bursts, which counts as the peak; {sustained / 1e12:.0f} kept up"
    )
    if "head" in results:
        table = []
        for name, result in results["head"].items():
            table.append((name, spread(result.milliseconds, 1), f"{result.added_gb:.1f}", f"{result.loss:.4f}"))
        print_table((f"Head and loss, {head.TOKENS:,} tokens", "ms", "GB added", "Loss"), table)

    races: dict[str, inference.Race] = {}
    for name in ("summaries", "generation", "choices"):
        races |= results.get(name, {})
    if races:
        print_races(races)

    if SMALL_CARD in results:
        small = results[SMALL_CARD]
        tokens = 2 * work.longest * work.steps
        rates = spread([tokens / seconds for seconds in small.seconds[1:]])
        print(f"\n{SMALL_CARD}: {small.allocated:.1f} GB allocated, {small.reserved:.1f} reserved, {rates} tokens/s")

    plain_runs = {name: run for name, run in results.items() if name in RUNS and name != SMALL_CARD}
    shared_runs = {name: run for name, run in results.items() if name.endswith(SHARED)}
    losses_agree = True
    for runs, workload in ((plain_runs, work), (shared_runs, shared_work)):
        if runs and not print_runs(runs, workload, burst):
            losses_agree = False
    return losses_agree

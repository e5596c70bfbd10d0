"""Steelyard and its peers, in turn, on this machine: `python -m benchmarks.speed --data DATA [WORK]...`."""

import csv
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from os.path import commonprefix
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoTokenizer

import steelyard as sy
from benchmarks import summaries
from benchmarks.harness import MODEL, gsm8k, isolated, json_lines, parser_for, print_table, race
from benchmarks.speed import agent_chats, choices, dpo, generation, head
from benchmarks.speed.hybrid import hybrid_model
from benchmarks.speed.training import Measured, Work, length, run_peer, run_steelyard
from steelyard.devices import CPU, resolve_precision

BATCH = 16
# Each peer with its rows in one forward pass.
TRAINING_PEERS = {
    "gsm8k": "trainer:2,trl:2",
    "gsm8k-lora": "trainer:2,trl:2",
    "rollouts": "trl-padded:1",
    "reasoning-chats": "trl-padded:1",
    "mnli": "trainer:4,trl:4",
    "scitldr": "seq2seq:2,seq2seq:4",
    "hybrid-chats": "trl-padded:2",
    "hybrid-gsm8k": "trl-padded:4",
}
HEADER = ("Work", "Shared", "Steelyard", "Of peak", "Peer", "Its speed", "Ratio (range)", "Peak MB", "Differs by")
Line = tuple[str, ...]  # the cells after the work's name


@dataclass(frozen=True)
class Options:
    data: Path
    steps: int
    precision: str
    peers: str | None


def peak_flops(precision: str) -> float:
    """FLOP/s of the best of several large matmuls."""
    left, right = torch.randn(2, 2048, 2048, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    seconds = []
    for _ in range(12):
        start = time.perf_counter()
        torch.nn.functional.linear(left, right)
        seconds.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(seconds)


def shared(steps: Sequence[Sequence[list[int]]]) -> str:
    """The share of tokens that repeat the start of another row in their step."""
    repeated = sum(len(commonprefix(pair)) for rows in steps for pair in pairwise(sorted(rows)))
    return f"{repeated / sum(len(row) for rows in steps for row in rows):.0%}"


def training_work(name: str, data: Path, steps: int, precision: str) -> Work:
    # The last layer would be too large a part of so shallow a model.
    shallow = partial(Work, precision=precision, fast_paths="cpu_last_mlp=off")
    if name == "rollouts":
        return shallow(agent_chats.small_model(576, 2), agent_chats.steps_of_rollouts(data, steps))
    if name == "reasoning-chats":
        return shallow(agent_chats.small_model(192, 4), agent_chats.steps_of_branches(data, steps))
    model, settings = hybrid_model() if name.startswith("hybrid") else MODEL, {}
    if "gsm8k" in name:
        rows: list[dict[str, Any]] = gsm8k(data, "train")
    elif name == "mnli":
        with (data / "mnli" / "train.tsv").open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file, delimiter="\t"))
        model = "distilbert/distilgpt2"
        settings = {"prompt": "mnli premise: {prem} hypothesis: {hyp} target:", "label_column": "label"}
    elif name == "hybrid-chats":
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        text = " ".join(row["question"] for row in json_lines(data / "gsm8k" / "test.jsonl")[:30])
        system = {"role": "system", "content": tokenizer.decode(tokenizer.encode(text)[:235])}
        chats = json_lines(data / "taskmaster4" / "plain_chats.jsonl")
        rows = [{"messages": [system, *row["messages"][:4]]} for row in chats]
    else:
        model, settings = summaries.MODEL, summaries.DATA_SETTINGS
        rows = json_lines(data / "scitldr" / "train.jsonl")
    config = AutoConfig.from_pretrained(model)
    examples = list(sy.encode(rows[: BATCH * steps], AutoTokenizer.from_pretrained(model), model=config, **settings))
    batches = [examples[start : start + BATCH] for start in range(0, len(examples), BATCH)]
    return Work(model, batches, precision, 16 if "lora" in name else None)


def training_lines(name: str, options: Options) -> Iterator[Line]:
    work = training_work(name, options.data, options.steps, options.precision)
    peers = (options.peers or TRAINING_PEERS[name]).split(",")
    ours, *others = race([partial(run_steelyard, work), *(partial(run_peer, p, work) for p in peers)], len(work.steps))
    return compare_trainers(work, ours, dict(zip(peers, others, strict=True)))


def compare_trainers(work: Work, ours: Measured, peers: dict[str, Measured]) -> Iterator[Line]:
    peak = isolated(peak_flops, work.precision)
    share = "0%" if work.steps[0][0].source else shared([[each.tokens for each in step] for step in work.steps])
    tokens = np.array([sum(map(length, step)) for step in work.steps])
    for peer, theirs in peers.items():
        ratios = np.divide(theirs.seconds, ours.seconds)
        speeds = (f"{median(tokens / each.seconds):,.0f} tokens/s" for each in (ours, theirs))
        yield _line(share, _of_peak(ours, peak), peer, speeds, ratios, ours, theirs, _loss_gap(ours, theirs))


def dpo_lines(_: str, options: Options) -> Iterator[Line]:
    """The ratio is that of the whole runs, since the reference model's work may all lie in the first step."""
    rows, peers = dpo.pairs(options.data, options.steps), (options.peers or "live:2").split(",")
    contestants = [partial(dpo.run_steelyard, rows), *(partial(dpo.run_trl, rows, peer) for peer in peers)]
    ours, *others = race(contestants, options.steps)
    for peer, theirs in zip(peers, others, strict=True):
        ratio, speeds = sum(theirs.seconds) / sum(ours.seconds), (f"{sum(m.seconds):.0f} s" for m in (ours, theirs))
        yield _line(shared(dpo.token_steps(rows)), "", peer, speeds, [ratio], ours, theirs, _loss_gap(ours, theirs))


def head_lines(_: str, options: Options) -> Iterator[Line]:
    peak = isolated(peak_flops, "fp32")
    ours, theirs = race([partial(head.run, loss) for loss in (head.steelyard_loss, head.trl_loss)], options.steps)
    ratios = np.divide(theirs.seconds, ours.seconds)
    yield _line(
        "0%", _of_peak(ours, peak), "trl", _medians(ours, theirs), ratios, ours, theirs, _loss_gap(ours, theirs)
    )


def choices_lines(name: str, options: Options) -> Iterator[Line]:
    work = name.removeprefix("hybrid-")
    model, rows = MODEL if work == name else hybrid_model(), choices.workloads(options.data)[work]
    size = isolated(choices.best_batch_size, model, work, rows)
    contestants = [partial(choices.run_steelyard, model, rows), partial(choices.run_lm_eval, model, work, size, rows)]
    ours, theirs = race(contestants, options.steps)
    gap = f"{np.abs(np.concatenate(ours.scores) - np.concatenate(theirs.scores)).max():.0e}"
    share, ratios = shared([choices.token_rows(rows)]), np.divide(theirs.seconds, ours.seconds)
    yield _line(share, "", f"lm-eval:{size}", _medians(ours, theirs), ratios, ours, theirs, gap)


def generation_lines(name: str, options: Options) -> Iterator[Line]:
    work = generation.work_named(name, options.data)
    peer = isolated(generation.best_peer, work, (options.peers or generation.PEERS[name]).split(","))
    if work.training_rows:
        ours, theirs = isolated(generation.during_training, work, peer, options.steps)
    else:
        contestants = [partial(generation.run_steelyard, work), partial(generation.run_peer, work, peer)]
        ours, theirs = race(contestants, options.steps)
    share = shared([generation.prompt_tokens(work)]) if work.model == MODEL else "0%"
    different = sum(a != b for a, b in zip(ours.texts, theirs.texts, strict=True))
    gap = f"{different} texts" if work.samples == 1 else ""
    ratios = np.divide(theirs.seconds, ours.seconds)
    speeds = (f"{median(each.seconds):.1f} s, {each.passes} passes" for each in (ours, theirs))
    yield _line(share, "", f"generate:{peer}" if peer.isdigit() else peer, speeds, ratios, ours, theirs, gap)


def _line(
    share: str, of_peak: str, peer: str, speeds: Iterator[str], ratios: Any, ours: Any, theirs: Any, gap: str
) -> Line:
    ratio = f"{median(ratios):.2f}x" + (f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else "")
    return share, next(speeds), of_peak, peer, next(speeds), ratio, f"{ours.peak_mb:,.0f} / {theirs.peak_mb:,.0f}", gap


def _medians(*results: Any) -> Iterator[str]:
    return (f"{median(result.seconds):.1f} s" for result in results)


def _of_peak(measured: Measured, peak: float) -> str:
    return f"{measured.flop / sum(measured.seconds) / peak:.0%} of {peak / 1e9:,.0f}"


def _loss_gap(ours: Measured, theirs: Measured) -> str:
    return f"{np.abs(np.divide(theirs.losses, ours.losses) - 1).max():.0e}"


RACES: dict[str, Callable[[str, Options], Iterator[Line]]] = {
    **dict.fromkeys(TRAINING_PEERS, training_lines),
    "dpo": dpo_lines,
    "head": head_lines,
    **dict.fromkeys((*choices.BATCH_SIZES, "hybrid-arc-5-shot"), choices_lines),
    **dict.fromkeys(generation.PEERS, generation_lines),
}


def main() -> None:
    parser = parser_for(__doc__, with_model=False)
    parser.add_argument("work", nargs="*", help=f"by default all: {' '.join(RACES)}")
    parser.add_argument("--steps", type=int, default=10, help="timed steps of each contestant")
    parser.add_argument("--precision", default="auto", help="of the training rows; by default the faster one here")
    parser.add_argument("--peers", help="instead of the usual ones: as trl:2,trainer:4, or for generation as 8,lookup")
    args = parser.parse_args()
    if unknown := set(args.work) - set(RACES):
        parser.error(f"no such work: {' '.join(unknown)}")
    options = Options(args.data, args.steps, resolve_precision(args.precision, CPU), args.peers)
    print_table(HEADER, ((name, *line) for name in args.work or RACES for line in RACES[name](name, options)))

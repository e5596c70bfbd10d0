"""Steelyard and its peers, in turn, on this machine: `python -m benchmarks.speed --data DATA [WORK]...`."""

import csv
import math
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoTokenizer

import steelyard as sy
from benchmarks import choices, generation, head, reasoning_chats, summaries
from benchmarks.harness import MODEL, gsm8k, isolated, json_lines, parser_for, print_table, race
from benchmarks.hybrid import hybrid_model
from benchmarks.training import Measured, Work, length, run_peer, run_steelyard

BATCH = 16
# Each peer with its rows in one forward pass.
PEERS = {
    **dict.fromkeys(("gsm8k-bf16", "gsm8k-fp32", "gsm8k-lora-bf16", "gsm8k-lora-fp32"), "trainer:2,trl:2"),
    "mnli": "trainer:4,trl:4",
    "chats": "trainer:1,trl:1",
    **dict.fromkeys(("hybrid-chats-bf16", "hybrid-chats-fp32"), "trl-padded:2"),
    **dict.fromkeys(("hybrid-gsm8k-bf16", "hybrid-gsm8k-fp32"), "trl-padded:4"),
    **dict.fromkeys(("reasoning-chats-bf16", "reasoning-chats-fp32"), "trl-padded:1"),
    "scitldr": "seq2seq:2,seq2seq:4",
}
HEADER = ("Work", "Contestant", "Median (range)", "Steelyard is", "Peak MB", "Differs by", "Of peak GFLOP/s")
Line = tuple[Any, ...]


def product_rate() -> float:
    """FLOP/s of the best of several large products, in fp32 and in bf16."""
    rates = []
    for dtype in (torch.float32, torch.bfloat16):
        left, right = torch.randn(2, 2048, 2048).to(dtype)
        for _ in range(8):
            start = time.perf_counter()
            torch.nn.functional.linear(left, right)
            rates.append(2 * 2048**3 / (time.perf_counter() - start))
    return max(rates)


def training_work(name: str, data: Path, steps: int) -> Work:
    model, settings, precision = MODEL, {}, "bf16" if name.endswith("bf16") else "fp32"
    if name.startswith("reasoning-chats"):
        return Work(reasoning_chats.small_model(), reasoning_chats.steps_of_branches(data, steps), precision)
    if "gsm8k" in name:
        rows: list[dict[str, Any]] = gsm8k(data, "train")
    elif name == "mnli":
        with (data / "mnli" / "train.tsv").open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file, delimiter="\t"))
        model, steps = "distilbert/distilgpt2", 2 * steps
        settings = {"prompt": "mnli premise: {prem} hypothesis: {hyp} target:", "label_column": "label"}
    elif "chats" in name:
        model, tokenizer = f"{MODEL}-Instruct", AutoTokenizer.from_pretrained(MODEL)
        text = " ".join(row["question"] for row in json_lines(data / "gsm8k" / "test.jsonl")[:30])
        system = {
            "role": "system",
            "content": tokenizer.decode(tokenizer.encode(text)[: 235 if "hybrid" in name else 495]),
        }
        chats = json_lines(data / "taskmaster4" / "plain_chats.jsonl")
        rows = [{"messages": [system, *row["messages"][:4]]} for row in chats]
    else:
        model, settings = "google/flan-t5-small", summaries.DATA_SETTINGS
        rows = json_lines(data / "scitldr" / "train.jsonl")
    if name.startswith("hybrid"):
        model = hybrid_model()
    config = AutoConfig.from_pretrained(model)
    examples = list(sy.encode(rows[: BATCH * steps], AutoTokenizer.from_pretrained(model), model=config, **settings))
    batches = [examples[start : start + BATCH] for start in range(0, len(examples), BATCH)]
    return Work(model, batches, precision, 16 if "lora" in name else None)


def training_lines(name: str, work: Work, peers: str, peak_rate: float) -> Iterator[Line]:
    tokens = np.array([sum(map(length, step)) for step in work.steps])
    contestants = [partial(run_steelyard, work), *(partial(run_peer, peer, work) for peer in peers.split(","))]
    ours, *others = race(contestants, len(work.steps))

    def line(who: str, measured: Measured) -> Line:
        ratio, gap = (
            median(np.divide(measured.seconds, ours.seconds)),
            np.abs(np.divide(measured.losses, ours.losses) - 1).max(),
        )
        cells = (
            ("", "", _share(measured.flop / sum(measured.seconds), peak_rate))
            if measured is ours
            else (f"{ratio:.2f}x", f"{gap:.0e}", "")
        )
        return (
            name,
            who,
            f"{_spread(tokens / measured.seconds)} tokens/s",
            cells[0],
            f"{measured.peak_mb:,.0f}",
            *cells[1:],
        )

    yield line("Steelyard", ours)
    yield from map(line, peers.split(","), others)


def weights_lines(data: Path, repeats: int) -> Iterator[Line]:
    """One process takes the same rows in turn with and without weights."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    plain, signed = (list(sy.encode(gsm8k(data, "train", *pair)[:2], tokenizer)) for pair in ((1, 1), (-0.5, 4)))
    work = Work(MODEL, [plain, signed] * 8 * repeats)
    seconds = race([partial(run_steelyard, work)], len(work.steps))[0].seconds
    tokens, ratio = sum(map(length, plain)), median(np.divide(seconds[::2], seconds[1::2]))
    yield "weights", "-0.5 and 4", f"{_spread(np.divide(tokens, seconds[1::2]))} tokens/s", "", "", "", ""
    yield "weights", "all 1", f"{_spread(np.divide(tokens, seconds[::2]))} tokens/s", f"{ratio:.2f}x", "", "", ""


def head_lines(peak_rate: float) -> Iterator[Line]:
    seconds, added, loss = isolated(head.measure, "Steelyard", keep_freed_memory=False)
    yield "head", "Steelyard", f"{seconds:.1f} s", "", f"+{added:,.0f}", "", _share(head.FLOP / seconds, peak_rate)
    for peer in ("dense", "linear_cross_entropy"):
        theirs, added, other = isolated(head.measure, peer, keep_freed_memory=False)
        yield (
            "head",
            peer,
            f"{theirs:.1f} s",
            f"{theirs / seconds:.2f}x",
            f"+{added:,.0f}",
            f"{abs(other / loss - 1):.0e}",
            "",
        )


def choices_lines(name: str, data: Path) -> Iterator[Line]:
    work = name.removeprefix("hybrid-")
    model, rows = MODEL if work == name else hybrid_model(), choices.workloads(data)[work]
    size = isolated(choices.best_batch_size, model, work, rows)
    contestants = [partial(choices.run_steelyard, model, rows), partial(choices.run_lm_eval, model, work, size, rows)]
    ours, peer = race(contestants, choices.ROUNDS)
    ratio = f"{np.mean(peer.seconds) / np.mean(ours.seconds):.2f}x"
    gap = f"{np.abs(np.concatenate(ours.scores) - np.concatenate(peer.scores)).max():.0e}"
    yield name, "Steelyard", f"{_spread(ours.seconds, 1)} s", "", f"{ours.peak_mb:,.0f}", "", ""
    yield name, f"lm-eval:{size}", f"{_spread(peer.seconds, 1)} s", ratio, f"{peer.peak_mb:,.0f}", gap, ""


def generation_lines(name: str, data: Path, sizes: str) -> Iterator[Line]:
    work = generation.work_named(name, data)
    size = isolated(generation.best_batch_size, work, [int(size) for size in sizes.split(",")])
    contestants = [partial(generation.run_steelyard, work), partial(generation.run_generate, work, size)]
    ours, peer = race(contestants, generation.ROUNDS)
    ratio = f"{median(np.divide(peer.seconds, ours.seconds)):.2f}x"
    differing = f"{sum(a != b for a, b in zip(ours.texts, peer.texts, strict=True))} texts"
    yield name, "Steelyard", f"{_spread(ours.seconds, 1)} s", "", f"{ours.peak_mb:,.0f}", "", ""
    yield name, f"generate:{size}", f"{_spread(peer.seconds, 1)} s", ratio, f"{peer.peak_mb:,.0f}", differing, ""


def _share(rate: float, peak_rate: float) -> str:
    return f"{rate / peak_rate:.0%} of {peak_rate / 1e9:,.0f} GFLOP/s"


def _spread(values: Any, digits: int = 0) -> str:
    spread = f" ({min(values):,.{digits}f} to {max(values):,.{digits}f})" if len(values) > 1 else ""
    return f"{median(values):,.{digits}f}{spread}"


def main() -> None:
    known = [*PEERS, "weights", "head", *choices.BATCH_SIZES, "hybrid-arc-5-shot", *generation.WORK]
    parser = parser_for(__doc__, with_model=False)
    parser.add_argument("work", nargs="*", help=f"by default all: {' '.join(known)}")
    parser.add_argument("--steps", type=int, default=3, help="timed steps of training")
    parser.add_argument("--peers", help="instead of the usual ones: as trl:2,trainer:4, or for generation as 8,16")
    args = parser.parse_args()
    if unknown := set(args.work) - set(known):
        parser.error(f"no such work: {' '.join(unknown)}")

    def lines(name: str) -> Iterator[Line]:
        peak_rate = isolated(product_rate) if name in PEERS or name == "head" else math.nan
        if name in PEERS:
            return training_lines(
                name, training_work(name, args.data, args.steps), args.peers or PEERS[name], peak_rate
            )
        if name.removeprefix("hybrid-") in choices.BATCH_SIZES:
            return choices_lines(name, args.data)
        if name in generation.WORK:
            return generation_lines(name, args.data, args.peers or "4,8,16,24,48")
        return head_lines(peak_rate) if name == "head" else weights_lines(args.data, args.steps)

    print_table(HEADER, (line for name in args.work or known for line in lines(name)))


if __name__ == "__main__":
    main()

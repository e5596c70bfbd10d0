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
from typing import Any, TypeVar

import numpy as np
import torch
from transformers import AutoConfig, AutoTokenizer

import steelyard as sy
from benchmarks.harness import MODEL, gsm8k, isolated, json_lines, parser_for, print_table, race
from benchmarks.quality import summaries
from benchmarks.speed import agent_chats, choices, dpo, generation, head
from benchmarks.speed.hybrid import hybrid_model
from benchmarks.speed.training import Measured, Work, length, run_peer, run_steelyard
from steelyard.devices import CPU, resolve_precision

BATCH = 16
_LORA_RANK = 16
_SYSTEM_PROMPT_TOKENS = 235
_MATMUL_SIZE = 2048
_MATMUL_TRIES = 12
# Each peer has its number of examples in one forward pass.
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
Result = TypeVar("Result", Measured, choices.Scored, generation.Written)


@dataclass(frozen=True)
class Options:
    data: Path
    steps: int
    precision: str
    peers: str | None


def peak_flops(precision: str) -> float:
    """Returns the FLOP/s of the fastest of several large matmuls."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    left, right = torch.randn(2, _MATMUL_SIZE, _MATMUL_SIZE, dtype=dtype)
    seconds = []
    for _ in range(_MATMUL_TRIES):
        start = time.perf_counter()
        torch.nn.functional.linear(left, right)
        seconds.append(time.perf_counter() - start)
    return 2 * _MATMUL_SIZE**3 / min(seconds)


def shared(steps: Sequence[Sequence[list[int]]]) -> str:
    """Returns the share of tokens that repeat the start of another sequence in their step."""
    repeated = 0
    total = 0
    for sequences in steps:
        repeated += sum(len(commonprefix(pair)) for pair in pairwise(sorted(sequences)))
        total += sum(map(len, sequences))
    return f"{repeated / total:.0%}"


def training_work(name: str, data: Path, steps: int, precision: str) -> Work:
    # The last layer is so large a part of a shallow model that its fast path would flatter Steelyard.
    shallow = partial(Work, precision=precision, fast_paths="cpu_last_mlp=off")
    if name == "rollouts":
        return shallow(agent_chats.small_model(width=576, layers=2), agent_chats.steps_of_rollouts(data, steps))
    if name == "reasoning-chats":
        return shallow(agent_chats.small_model(width=192, layers=4), agent_chats.steps_of_branches(data, steps))

    model = hybrid_model() if name.startswith("hybrid") else MODEL
    settings = {}
    if "gsm8k" in name:
        rows = gsm8k(data, "train")
    elif name == "mnli":
        with (data / "mnli" / "train.tsv").open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file, delimiter="\t"))
        model = "distilbert/distilgpt2"
        settings = {"prompt": "mnli premise: {prem} hypothesis: {hyp} target:", "label_column": "label"}
    elif name == "hybrid-chats":
        rows = _chats_with_one_system_prompt(data)
    else:
        model = summaries.MODEL
        settings = summaries.DATA_SETTINGS
        rows = json_lines(data / "scitldr" / "train.jsonl")

    config = AutoConfig.from_pretrained(model)
    tokenizer = AutoTokenizer.from_pretrained(model)
    examples = list(sy.encode(rows[: BATCH * steps], tokenizer, model=config, **settings))
    batches = [examples[start : start + BATCH] for start in range(0, len(examples), BATCH)]
    lora = _LORA_RANK if "lora" in name else None
    return Work(model, batches, precision, lora)


def _chats_with_one_system_prompt(data: Path) -> list[dict[str, Any]]:
    """Returns the first four messages of each chat. GSM8K's questions stand in for the text of a system prompt."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    text = " ".join(row["question"] for row in json_lines(data / "gsm8k" / "test.jsonl")[:30])
    tokens = tokenizer.encode(text)[:_SYSTEM_PROMPT_TOKENS]
    system = {"role": "system", "content": tokenizer.decode(tokens)}
    chats = json_lines(data / "taskmaster4" / "plain_chats.jsonl")
    return [{"messages": [system, *row["messages"][:4]]} for row in chats]


def training_lines(name: str, options: Options) -> Iterator[Line]:
    work = training_work(name, options.data, options.steps, options.precision)
    peers = (options.peers or TRAINING_PEERS[name]).split(",")
    contestants = [partial(run_steelyard, work)]
    contestants += [partial(run_peer, peer, work) for peer in peers]
    ours, *others = race(contestants, len(work.steps))
    return compare_trainers(work, ours, dict(zip(peers, others, strict=True)))


def compare_trainers(work: Work, ours: Measured, peers: dict[str, Measured]) -> Iterator[Line]:
    peak = isolated(peak_flops, work.precision)
    is_seq2seq = bool(work.steps[0][0].source)
    sequences = [[example.tokens for example in step] for step in work.steps]
    share = "0%" if is_seq2seq else shared(sequences)
    tokens = np.array([sum(map(length, step)) for step in work.steps])

    def speed(measured: Measured) -> str:
        return f"{median(tokens / measured.seconds):,.0f} tokens/s"

    for peer, theirs in peers.items():
        yield _line(ours, theirs, peer, speed, share=share, of_peak=_of_peak(ours, peak), gap=_loss_gap(ours, theirs))


def dpo_lines(_: str, options: Options) -> Iterator[Line]:
    rows = dpo.pairs(options.data, options.steps)
    peers = (options.peers or "live:2").split(",")
    contestants = [partial(dpo.run_steelyard, rows)]
    contestants += [partial(dpo.run_trl, rows, peer) for peer in peers]
    results = race(contestants, options.steps)
    # Whole runs are compared, since the reference model's work may all lie in the first step.
    ours, *others = [result._replace(seconds=[sum(result.seconds)]) for result in results]
    share = shared(dpo.token_steps(rows))

    def speed(measured: Measured) -> str:
        return f"{measured.seconds[0]:.0f} s"

    for peer, theirs in zip(peers, others, strict=True):
        yield _line(ours, theirs, peer, speed, share=share, gap=_loss_gap(ours, theirs))


def head_lines(_: str, options: Options) -> Iterator[Line]:
    peak = isolated(peak_flops, "fp32")
    contestants = [partial(head.run, head.steelyard_loss), partial(head.run, head.trl_loss)]
    ours, theirs = race(contestants, options.steps)
    yield _line(
        ours, theirs, "trl", _median_time, share="0%", of_peak=_of_peak(ours, peak), gap=_loss_gap(ours, theirs)
    )


def choices_lines(name: str, options: Options) -> Iterator[Line]:
    model = hybrid_model() if name.startswith("hybrid-") else MODEL
    work = name.removeprefix("hybrid-")
    rows = choices.workloads(options.data)[work]
    size = isolated(choices.best_batch_size, model, work, rows)
    contestants = [partial(choices.run_steelyard, model, rows), partial(choices.run_lm_eval, model, work, size, rows)]
    ours, theirs = race(contestants, options.steps)
    share = shared([choices.token_sequences(rows)])
    differences = np.abs(np.concatenate(ours.scores) - np.concatenate(theirs.scores))
    yield _line(ours, theirs, f"lm-eval:{size}", _median_time, share=share, gap=f"{differences.max():.0e}")


def generation_lines(name: str, options: Options) -> Iterator[Line]:
    work = generation.work_named(name, options.data)
    peers = (options.peers or generation.PEERS[name]).split(",")
    peer = isolated(generation.best_peer, work, peers)
    if work.training_rows:
        ours, theirs = isolated(generation.during_training, work, peer, options.steps)
    else:
        contestants = [partial(generation.run_steelyard, work), partial(generation.run_peer, work, peer)]
        ours, theirs = race(contestants, options.steps)
    share = shared([generation.prompt_tokens(work)]) if work.model == MODEL else "0%"
    different = [our for our, their in zip(ours.texts, theirs.texts, strict=True) if our != their]
    gap = f"{len(different)} texts" if work.samples == 1 else ""  # random samples always differ
    peer_name = f"generate:{peer}" if peer.isdigit() else peer

    def speed(written: generation.Written) -> str:
        return f"{_median_time(written)}, {written.passes} passes"

    yield _line(ours, theirs, peer_name, speed, share=share, gap=gap)


def _line(
    ours: Result, theirs: Result, peer: str, speed: Callable[[Result], str], *, share: str, gap: str, of_peak: str = ""
) -> Line:
    """Returns the cells in the order of `HEADER`. `speed` describes one contestant's speed."""
    ratios = np.divide(theirs.seconds, ours.seconds)
    ratio = f"{median(ratios):.2f}x"
    if len(ratios) > 1:
        ratio += f" ({min(ratios):.2f} to {max(ratios):.2f})"
    memory = f"{ours.peak_mb:,.0f} / {theirs.peak_mb:,.0f}"
    return share, speed(ours), of_peak, peer, speed(theirs), ratio, memory, gap


def _median_time(result: Result) -> str:
    return f"{median(result.seconds):.1f} s"


def _of_peak(measured: Measured, peak: float) -> str:
    flops = measured.flop / sum(measured.seconds)
    return f"{flops / peak:.0%} of {peak / 1e9:,.0f}"


def _loss_gap(ours: Measured, theirs: Measured) -> str:
    relative_differences = np.abs(np.divide(theirs.losses, ours.losses) - 1)
    return f"{relative_differences.max():.0e}"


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
    parser.add_argument("--precision", default="auto", help="of the training races; by default the faster one here")
    parser.add_argument("--peers", help="instead of the usual ones: as trl:2,trainer:4, or for generation as 8,lookup")
    args = parser.parse_args()
    if unknown := set(args.work) - set(RACES):
        parser.error(f"no such work: {' '.join(unknown)}")
    options = Options(args.data, args.steps, resolve_precision(args.precision, CPU), args.peers)

    def lines() -> Iterator[tuple[str, ...]]:
        for name in args.work or RACES:
            for line in RACES[name](name, options):
                yield name, *line

    print_table(HEADER, lines())

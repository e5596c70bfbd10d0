"""Encoding against TRL's preparation of the same rows, and from 100,000 to 1,000,000 rows.

Rows are GSM8K's questions with their final numbers, numbered so that no two are equal.
"""

import json
import os
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from transformers import AutoTokenizer

import steelyard as sy
from benchmarks.harness import isolated, json_lines, memory_mb, parser_for, print_table

RACE_ROWS = 20_000


class Measured(NamedTuple):
    seconds: float
    tokens: int  # in the first `RACE_ROWS` rows
    peak_mb: float


def write_rows(data: Path, path: Path, count: int, *, chat: bool = False) -> Path:
    problems = json_lines(data / "gsm8k" / "train.jsonl")
    with path.open("w", encoding="utf-8") as file:
        for number, problem in enumerate(islice(cycle(problems), count)):
            prompt = f"{number}. {problem['question']}"
            completion = problem["answer"].rpartition("####")[2]
            if chat:
                turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
                print(json.dumps({"messages": turns}), file=file)
            else:
                print(json.dumps({"prompt": prompt, "completion": completion}), file=file)
    return path


def run_steelyard(name: str, path: Path) -> Measured:
    os.environ["STEELYARD_CACHE"] = str(path.parent / "cache")
    tokenizer = AutoTokenizer.from_pretrained(name)
    encode = sy.encode  # this imports its module, which must not be timed
    start = time.perf_counter()
    examples = encode(path, tokenizer)
    seconds = time.perf_counter() - start
    peak = memory_mb()
    tokens = sum(len(example.tokens) for example in examples[:RACE_ROWS])
    return Measured(seconds, tokens, peak)


def run_trl(name: str, path: Path, processes: int | None) -> Measured:
    from datasets import load_dataset
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    tokenizer = AutoTokenizer.from_pretrained(name)
    scratch = tempfile.mkdtemp(dir=path.parent)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape))
    config = SFTConfig(scratch, use_cpu=True, dataset_num_proc=processes, report_to="none")
    start = time.perf_counter()
    rows = load_dataset("json", data_files=str(path), split="train", cache_dir=scratch)
    prepared = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer).train_dataset
    seconds = time.perf_counter() - start
    tokens = sum(map(len, prepared[:RACE_ROWS]["input_ids"]))
    return Measured(seconds, tokens, memory_mb())


def race_against_trl(name: str, data: Path, folder: Path) -> None:
    table = []
    for kind in ("prompt and completion", "messages"):
        path = write_rows(data, folder / "race.jsonl", RACE_ROWS, chat=kind == "messages")
        ours = isolated(run_steelyard, name, path)
        # TRL gets the faster of one process and one for each core.
        theirs = min(isolated(run_trl, name, path, processes) for processes in (None, os.cpu_count()))
        ratio = theirs.seconds / ours.seconds
        same_tokens = ours.tokens == theirs.tokens
        table.append((kind, f"{ours.seconds:.1f}", f"{theirs.seconds:.1f}", f"{ratio:.1f}x", same_tokens))
    print_table((f"{RACE_ROWS:,} rows", "Steelyard, s", "TRL, s", "Ratio", "Same number of tokens"), table)


def measure_sizes(name: str, data: Path, folder: Path, sizes: list[int]) -> None:
    table = []
    for count in sizes:
        path = write_rows(data, folder / "scale.jsonl", count)
        first = isolated(run_steelyard, name, path)
        second = isolated(run_steelyard, name, path)  # it can read the first one's cache
        table.append((f"{count:,}", f"{first.seconds:.1f}", f"{first.peak_mb:,.0f}", f"{second.seconds:.1f}"))
    print_table(("Rows", "Seconds", "Peak MB", "Second start, s"), table)


def main() -> None:
    parser = parser_for(__doc__)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--sizes", type=int, nargs="*", default=[100_000, 1_000_000])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        race_against_trl(args.model, args.data, Path(scratch))
        measure_sizes(args.model, args.data, Path(scratch), args.sizes)


if __name__ == "__main__":
    main()

"""Encoding against TRL's preparation of the same rows, and from 100,000 to 1,000,000 rows.

Rows are GSM8K's questions with their final numbers, numbered so that no two are equal.
"""

import json
import os
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from transformers import AutoTokenizer

import steelyard as sy
from benchmarks.harness import isolated, json_lines, memory_mb, parser_for, print_table

Measured = tuple[float, int, float]  # seconds, tokens, peak memory


def write_rows(data: Path, path: Path, count: int, *, chat: bool = False) -> Path:
    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(islice(cycle(json_lines(data / "gsm8k" / "train.jsonl")), count)):
            prompt, completion = f"{number}. {row['question']}", row["answer"].rpartition("####")[2]
            turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
            file.write(json.dumps({"messages": turns} if chat else {"prompt": prompt, "completion": completion}) + "\n")
    return path


def run_steelyard(name: str, path: Path) -> Measured:
    os.environ["STEELYARD_CACHE"] = str(path.parent / "cache")
    tokenizer, encode = AutoTokenizer.from_pretrained(name), sy.encode
    start = time.perf_counter()
    examples = encode(path, tokenizer)
    seconds, peak = time.perf_counter() - start, memory_mb()
    return seconds, sum(len(example.tokens) for example in examples[:20_000]), peak


def run_trl(name: str, path: Path, processes: int | None) -> Measured:
    from datasets import load_dataset
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    tokenizer, scratch = AutoTokenizer.from_pretrained(name), tempfile.mkdtemp(dir=path.parent)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape))
    config = SFTConfig(scratch, use_cpu=True, dataset_num_proc=processes, report_to="none")
    start = time.perf_counter()
    rows = load_dataset("json", data_files=str(path), split="train", cache_dir=scratch)
    prepared = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer).train_dataset
    return time.perf_counter() - start, sum(map(len, prepared[:20_000]["input_ids"])), memory_mb()


def main() -> None:
    parser = parser_for(__doc__)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--sizes", type=int, nargs="*", default=[100_000, 1_000_000])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = []
        for kind in ("prompt and completion", "messages"):
            path = write_rows(args.data, Path(scratch) / "race.jsonl", 20_000, chat=kind == "messages")
            ours = isolated(run_steelyard, args.model, path)
            theirs = min(isolated(run_trl, args.model, path, processes) for processes in (None, os.cpu_count()))
            rows.append(
                (kind, f"{ours[0]:.1f}", f"{theirs[0]:.1f}", f"{theirs[0] / ours[0]:.1f}x", ours[1] == theirs[1])
            )
        print_table(("20,000 rows", "Steelyard, s", "TRL, s", "Ratio", "Same number of tokens"), rows)
        rows = []
        for count in args.sizes:
            path = write_rows(args.data, Path(scratch) / "scale.jsonl", count)
            first, second = (isolated(run_steelyard, args.model, path) for _ in range(2))
            rows.append((f"{count:,}", f"{first[0]:.1f}", f"{first[2]:,.0f}", f"{second[0]:.1f}"))
        print_table(("Rows", "Seconds", "Peak MB", "Second start, s"), rows)


if __name__ == "__main__":
    main()

"""Peak memory under FSDP against one process's, a stream of a million rows, and the planned memory of large models."""

import atexit
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks.harness import MODEL, gsm8k, isolated, json_lines, memory_mb, parser_for, print_table

# 1.1B parameters
_LARGE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 20, "num_key_value_heads": 4}
_TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_LLAMA_3 = {
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
}
_PLANS = [
    (1, "--parallel ddp"),
    (8, "--parallel fsdp"),
    (32, "--parallel fsdp"),
    (1, "--parallel ddp --lora 16"),
    (8, "--parallel fsdp --lora 16"),
    (1, "--parallel ddp --lora 16 --quantize 4bit"),
]


def save_random_model(folder: Path, shape: dict[str, int], texts: list[str] | None = None) -> None:
    """With `texts`, its tokenizer is a small one that is trained on them."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    if texts:
        tokenizer = tokenizer.train_new_from_iterator(texts, 1024, show_progress=False)
    config = LlamaConfig(vocab_size=len(tokenizer), **shape)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_peak(event: Any) -> None:
    """A callback that has each rank write its peak as it exits, after the last save."""
    path = Path(os.environ["PEAKS"]) / os.environ.get("RANK", "0")
    atexit.register(lambda: path.write_text(str(memory_mb())))


def memory(data: Path, folder: Path, precision: str) -> list[list[Any]]:
    """Takes one step of the large model in one process, and then in four. Returns a table row for each."""
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in gsm8k(data, "train")[:4]))
    train = f"-m steelyard train --model {folder}/large --data {folder}/rows.jsonl --lora 16 --precision {precision}"
    train += " --save-every 1 --activation-checkpointing --callbacks benchmarks.scale:write_peak --no-progress"
    rows = []
    peak_by_ranks = {}
    for ranks, launcher in ((1, ""), (4, "-m torch.distributed.run --nproc-per-node 4 --master-addr 127.0.0.1")):
        peaks = folder / f"peaks-{precision}-{ranks}"
        peaks.mkdir()
        out = folder / f"run-{precision}-{ranks}"
        command = [sys.executable, *f"{launcher} {train} --parallel fsdp --out {out}".split()]
        subprocess.run(command, env=os.environ | {"PEAKS": str(peaks)}, check=True, stdout=subprocess.DEVNULL)
        peak = max(float(path.read_text()) for path in peaks.iterdir())
        peak_by_ranks[ranks] = peak
        loss = json.loads((out / "metrics.jsonl").read_text())["loss"]
        rows.append([precision, ranks, f"{peak:,.0f}", f"{peak / peak_by_ranks[1]:.0%}", f"{loss:.5f}"])
    return rows


def stream(folder: Path, count: int) -> list[Any]:
    """Trains a tiny model on every row, so that the data's share of the time and memory is large."""
    import steelyard as sy

    model, tokenizer = sy.load(folder / "tiny")
    train = sy.train  # this imports its module, which must not be timed
    times = [time.perf_counter()]
    resident = []

    def note(_: Any) -> None:
        times.append(time.perf_counter())
        resident.append(memory_mb("VmRSS"))

    settings = {"stream": True, "batch_size": 500, "max_steps": count // 500, "precision": "fp32", "progress": False}
    train(model, tokenizer, folder / "stream.jsonl", callbacks=note, out=folder / "streamed", **settings)
    tenth = len(resident) // 10
    early_peak = max(resident[:tenth])
    late_peak = max(resident[-tenth:])
    return [f"{count:,}", f"{times[1] - times[0]:.1f}", f"{early_peak:,.0f}", f"{late_peak:,.0f}"]


def write_stream(data: Path, folder: Path, count: int) -> None:
    """Writes the rows and the tiny model that `stream` reads."""
    prompts = [row["question"][-40:] for row in json_lines(data / "gsm8k" / "train.jsonl")]
    isolated(save_random_model, folder / "tiny", _TINY, prompts)
    with (folder / "stream.jsonl").open("w") as file:
        for number, prompt in enumerate(islice(cycle(prompts), count)):
            file.write(json.dumps({"prompt": prompt, "completion": f" {number}"}) + "\n")


def planned(folder: Path) -> list[list[str]]:
    """Asks `steelyard plan` about Llama 3's shapes, with a row of 4,096 tokens for each GPU of 80 GB."""
    from transformers import AutoTokenizer, LlamaConfig

    from steelyard.cli import main as steelyard

    rows = [{"input_ids": [number] + [5] * 4095} for number in range(64)]
    (folder / "long.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name, shape in _LLAMA_3.items():
        config = LlamaConfig(vocab_size=128_256, num_key_value_heads=8, max_position_embeddings=8192, **shape)
        config.save_pretrained(folder / name)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / name)

    def peak(name: str, gpus: int, flags: str) -> str:
        given = f"plan --model {folder / name} --data {folder}/long.jsonl --gpus {gpus} --batch-size {gpus} {flags}"
        with redirect_stdout(io.StringIO()) as output:
            steelyard(f"{given} --gpu-memory 80 --activation-checkpointing --micro-batch-tokens 4096 --json".split())
        plan = json.loads(output.getvalue())
        warning = "" if plan["fits"] else " (too much)"
        return f"{plan['peak_gb']:,.0f}{warning}"

    table = []
    for gpus, flags in _PLANS:
        peaks = [peak(name, gpus, flags) for name in _LLAMA_3]
        table.append([f"`{flags}`", str(gpus), *peaks])
    return table


def main() -> None:
    parser = parser_for(__doc__, with_model=False)
    parser.add_argument("work", choices=("memory", "stream", "plan"))
    parser.add_argument("--rows", type=int, default=10**6)
    parser.add_argument("--precisions", default="fp32")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if arguments.work == "plan":
            print_table(("Settings", "GPUs", *_LLAMA_3), planned(folder))
        elif arguments.work == "memory":
            isolated(save_random_model, folder / "large", _LARGE)
            rows = []
            for precision in arguments.precisions.split(","):
                rows += memory(arguments.data, folder, precision)
            print_table(("Precision", "Ranks", "Largest peak, MB", "Of one process's", "Loss"), rows)
        else:
            write_stream(arguments.data, folder, arguments.rows)
            header = ("Rows", "To the end of step 1, s", "Most MB, first tenth", "Last tenth")
            print_table(header, [isolated(stream, folder, arguments.rows, keep_freed_memory=False)])


if __name__ == "__main__":
    main()

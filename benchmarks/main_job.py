"""The main job from start to end: LoRA on GSM8K with the final answer weighted 4, then export and plain generation.

ARC and a held-out loss are evaluated during training. With `--simulated`, it runs three steps on the CPU and three on
the tests' simulated device instead, and fails if their metrics differ.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import isolated, json_lines, parser_for, print_table

QUESTION = "Question: {question}\nAnswer:"
EVAL_METRICS = ("holdout/loss", "arc/acc", "arc/acc_norm")
METRICS = ("loss", "grad_norm", *EVAL_METRICS)
DEVICE_TOLERANCE = 1e-4  # relative


def config_for(model: str, data: Path, steps: int, eval_rows: int) -> dict[str, Any]:
    arc = {"data": str(data / "arc" / "easy_validation.jsonl"), "eval_kind": "choices", "completion": None}
    train = data / "gsm8k" / "train.jsonl"
    return {
        "model": model,
        "data": str(train),
        "prompt": QUESTION,
        "completion": " {answer}",
        "weight_rules": {"#### .*": 4},
        "holdout": eval_rows / len(json_lines(train)),
        "evals": {"arc": arc | {"eval_sample": eval_rows, "weight_rules": {}}},
        "lora": 16,
        "lr": 1e-3,
        "batch_size": 8,
        "max_steps": steps,
        "eval_every": max(steps // 2, 1),
    }


def trained(config: dict[str, Any], folder: Path) -> list[dict[str, Any]]:
    """Runs the command, and returns the lines of its metrics."""
    from steelyard.cli import main

    folder.mkdir()
    (folder / "run.yaml").write_text(json.dumps(config), encoding="utf-8")
    status = main(["train", str(folder / "run.yaml"), "--out", str(folder / "run")])
    if status:
        sys.exit(status)
    return json_lines(folder / "run" / "metrics.jsonl")


def trained_on_simulated_device(config: dict[str, Any], folder: Path) -> list[dict[str, Any]]:
    from tests.support import simulated_device

    simulated_device.install()
    return trained(config, folder)


def plain_answers(folder: Path, prompts: list[str]) -> list[str]:
    """Generates with transformers alone."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    answers = []
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=200, do_sample=False)
        answers.append(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
    return answers


def own_answers(folder: Path, prompts: list[str]) -> list[str]:
    import steelyard as sy

    model, tokenizer = sy.load(folder, precision="fp32")
    return sy.generate(model, tokenizer, prompts, max_new_tokens=200)


def whole_job(model: str, data: Path, steps: int, folder: Path) -> None:
    lines = isolated(trained, config_for(model, data, steps, eval_rows=100), folder / "job")
    run = folder / "job" / "run"
    exported = folder / "exported"
    subprocess.run([sys.executable, "-m", "steelyard", "export", run, "--out", exported], check=True)
    prompts = [QUESTION.format(**row) for row in json_lines(data / "gsm8k" / "test.jsonl")[:8]]
    plain = isolated(plain_answers, exported, prompts)
    own = isolated(own_answers, run / "model", prompts)

    names = ("step", *EVAL_METRICS)
    table = []
    for line in lines:
        if "holdout/loss" in line:
            table.append([round(line[name], 4) for name in names])
    print_table(names, table)
    print(f"\n{prompts[1]}{plain[1]}\n")
    finished = [answer for answer in plain if "#### " in answer]
    print(f"{len(finished)} of {len(plain)} answers have a final line.")
    same = [answer for answer, own_answer in zip(plain, own, strict=True) if answer == own_answer]
    print(f"{len(same)} are those of the adapter in Steelyard.")


def compare_devices(model: str, data: Path, folder: Path) -> None:
    config = config_for(model, data, steps=3, eval_rows=8) | {"precision": "fp32", "eval_every": "end"}
    on_cpu = isolated(trained, config, folder / "cpu")
    on_device = isolated(trained_on_simulated_device, config, folder / "simulated")
    rows = []
    for cpu_line, device_line in zip(on_cpu, on_device, strict=True):
        for name in METRICS:
            if name in cpu_line:
                rows.append((cpu_line["step"], name, cpu_line[name], device_line[name]))
    print_table(("Step", "Metric", "CPU", "Simulated device"), rows)
    worst = np.max([abs(device - cpu) / (abs(cpu) or 1) for _, _, cpu, device in rows])  # NaN if any is NaN
    print(f"\nThe largest relative difference is {worst:.0e}.")
    sys.exit(0 if worst <= DEVICE_TOLERANCE else 1)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--simulated", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.simulated:
            compare_devices(args.model, args.data.absolute(), Path(folder))
        else:
            whole_job(args.model, args.data.absolute(), args.steps, Path(folder))


if __name__ == "__main__":
    main()

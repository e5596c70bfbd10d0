"""What LoRA gains in ROUGE with flan-t5-small on SciTLDR."""

from pathlib import Path
from typing import Any

import steelyard as sy
from benchmarks.harness import parser_for, print_table

DATA_SETTINGS = {"prompt": "summarize: {source}", "completion": "{target[0]}"}
MODEL = "google/flan-t5-small"
NEW_TOKENS = 64
METRICS = ("rouge1", "rouge2", "rougeL", "rougeL_stderr", "output_tokens", "hit_cap")


def quality(name: str, data: Path, quantize: str | None, steps: int, rows: int) -> list[dict[str, Any]]:
    """Returns the metrics before and after training."""
    model, tokenizer = sy.load(name, quantize=quantize, lora=16)
    evals = {"val": {"data": data / "scitldr" / "dev.jsonl", "max_rows": rows, "reference_column": "target"}}
    settings = {"max_steps": steps, "batch_size": 8, "lr": 1e-3, "max_new_tokens": NEW_TOKENS, "eval_every": "end"}
    result = sy.train(model, tokenizer, data / "scitldr" / "train.jsonl", evals=evals, **DATA_SETTINGS, **settings)
    return [result.history[0], result.metrics]


def main() -> None:
    parser = parser_for(__doc__)
    parser.set_defaults(model=MODEL)
    parser.add_argument("--quantize", choices=("4bit", "8bit"))
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--rows", type=int, default=100, help="to evaluate")
    args = parser.parse_args()
    table = []
    for line in quality(args.model, args.data, args.quantize, args.steps, args.rows):
        values = [line[f"val/{metric}"] for metric in METRICS]
        table.append([line["step"], *(f"{value:.4f}" for value in values)])
    print_table(("Step", *METRICS), table)


if __name__ == "__main__":
    main()

"""What LoRA gains in ROUGE with flan-t5-small on SciTLDR; and the contestants of the race in generation."""

import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import steelyard as sy
from benchmarks.harness import memory_mb, parser_for, print_table

DATA_SETTINGS = {"prompt": "summarize: {source}", "completion": "{target[0]}"}
MODEL, NEW_TOKENS = "google/flan-t5-small", 64
METRICS = ("rouge1", "rouge2", "rougeL", "rougeL_stderr", "output_tokens", "hit_cap")


def quality(name: str, data: Path, quantize: str | None, steps: int, rows: int) -> list[dict[str, Any]]:
    model, tokenizer = sy.load(name, quantize=quantize, lora=16)
    evals = {"val": {"data": data / "scitldr" / "dev.jsonl", "max_rows": rows, "reference_column": "target"}}
    settings = {"max_steps": steps, "batch_size": 8, "lr": 1e-3, "max_new_tokens": NEW_TOKENS, "eval_every": "end"}
    result = sy.train(model, tokenizer, data / "scitldr" / "train.jsonl", evals=evals, **DATA_SETTINGS, **settings)
    return [result.history[0], result.metrics]


def run_steelyard(rows: list[dict[str, Any]], beams: int) -> tuple[list[str], float, float]:
    model, tokenizer = sy.load(MODEL)
    start = time.perf_counter()
    texts = sy.generate(
        model, tokenizer, rows, max_new_tokens=NEW_TOKENS, num_beams=beams, progress=False, **DATA_SETTINGS
    )
    return texts, time.perf_counter() - start, memory_mb()


def run_trainer(rows: list[dict[str, Any]], beams: int, batch_size: int) -> tuple[list[str], float, float]:
    from transformers import DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments

    model, tokenizer = sy.load(MODEL)
    examples = sy.encode(rows, tokenizer, model=model, **DATA_SETTINGS)
    arguments = Seq2SeqTrainingArguments(
        tempfile.mkdtemp(),
        predict_with_generate=True,
        per_device_eval_batch_size=batch_size,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
    )
    collator = DataCollatorForSeq2Seq(tokenizer, model)
    trainer = Seq2SeqTrainer(model, arguments, data_collator=collator, processing_class=tokenizer)
    start = time.perf_counter()
    features = [{"input_ids": example.source, "labels": example.tokens} for example in examples]
    ids = trainer.predict(features, max_new_tokens=NEW_TOKENS, num_beams=beams).predictions
    return tokenizer.batch_decode(ids.clip(0), skip_special_tokens=True), time.perf_counter() - start, memory_mb()


def main() -> None:
    parser = parser_for(__doc__)
    parser.set_defaults(model=MODEL)
    parser.add_argument("--quantize", choices=("4bit", "8bit"))
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--rows", type=int, default=100, help="to evaluate")
    args = parser.parse_args()
    lines = quality(args.model, args.data, args.quantize, args.steps, args.rows)
    print_table(("Step", *METRICS), ([line["step"], *(f"{line[f'val/{m}']:.4f}" for m in METRICS)] for line in lines))


if __name__ == "__main__":
    main()

"""Summaries with flan-t5-small on SciTLDR: what LoRA gains in ROUGE, and generation against Seq2SeqTrainer."""

import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import steelyard as sy
from benchmarks.harness import isolated, json_lines, memory_mb, parser_for, print_table

DATA_SETTINGS = {"prompt": "summarize: {source}", "completion": "{target[0]}"}
NEW_TOKENS = 64
METRICS = ("rouge1", "rouge2", "rougeL", "rougeL_stderr", "output_tokens", "hit_cap")


def quality(name: str, data: Path, quantize: str | None, steps: int, rows: int) -> list[dict[str, Any]]:
    model, tokenizer = sy.load(name, quantize=quantize, lora=16)
    evals = {"val": {"data": data / "scitldr" / "dev.jsonl", "max_rows": rows, "reference_column": "target"}}
    settings = {"max_steps": steps, "batch_size": 8, "lr": 1e-3, "max_new_tokens": NEW_TOKENS, "eval_every": "end"}
    result = sy.train(model, tokenizer, data / "scitldr" / "train.jsonl", evals=evals, **DATA_SETTINGS, **settings)
    return [result.history[0], result.metrics]


def ours(name: str, rows: list[dict[str, Any]], beams: int) -> tuple[list[str], float, float]:
    model, tokenizer = sy.load(name)
    start = time.perf_counter()
    texts = sy.generate(model, tokenizer, rows, max_new_tokens=NEW_TOKENS, num_beams=beams, **DATA_SETTINGS)
    return texts, time.perf_counter() - start, memory_mb()


def peer(name: str, rows: list[dict[str, Any]], beams: int, batch_size: int) -> tuple[list[str], float, float]:
    from transformers import DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments

    model, tokenizer = sy.load(name)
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
    parser.set_defaults(model="google/flan-t5-small")
    parser.add_argument("what", choices=("quality", "speed"))
    parser.add_argument("--quantize", choices=("4bit", "8bit"))
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--rows", type=int, help="to generate for: by default 150 for quality and 48 for speed")
    parser.add_argument("--batch-sizes", default="8,16,48", help="the peer's")
    args = parser.parse_args()
    if args.what == "quality":
        lines = quality(args.model, args.data, args.quantize, args.steps, args.rows or 150)
        print_table(
            ("Step", *METRICS), ([line["step"], *(f"{line[f'val/{m}']:.4f}" for m in METRICS)] for line in lines)
        )
        return
    rows, table = json_lines(args.data / "scitldr" / "dev.jsonl")[: args.rows or 48], []
    for beams in (1, 2):
        texts, seconds, peak = isolated(ours, args.model, rows, beams)
        table.append((beams, "Steelyard", f"{seconds:.1f}", "", f"{peak:,.0f}", ""))
        for size in map(int, args.batch_sizes.split(",")):
            theirs, their_seconds, peak = isolated(peer, args.model, rows, beams, size)
            same = sum(a == b for a, b in zip(texts, theirs, strict=True))
            ratio = f"{their_seconds / seconds:.2f}x"
            table.append((beams, f"Seq2SeqTrainer, {size}", f"{their_seconds:.1f}", ratio, f"{peak:,.0f}", same))
    print_table(("Beams", "", "Seconds", "Steelyard is", "Peak MB", f"Same outputs of {len(rows)}"), table)


if __name__ == "__main__":
    main()

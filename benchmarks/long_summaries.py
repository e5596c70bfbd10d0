"""Peak memory of the long job: LED, 16,384-token sources from SQuALITY, 4-bit, LoRA, checkpointing, two beams.

The model has led-base's shape and random weights, and BART's tokenizer, which is LED's too.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, LEDConfig, LEDForConditionalGeneration

import steelyard as sy
from benchmarks.harness import isolated, json_lines, memory_mb, parser_for, print_table, reset_peak_memory

SOURCE_TOKENS = 16_384
GENERATION = {"metrics": "rouge", "num_beams": 2, "max_new_tokens": 16, "min_new_tokens": 16}


def save_model(folder: str, tokenizer: str) -> None:
    torch.manual_seed(0)
    config = LEDConfig(
        d_model=768,
        attention_window=1024,
        encoder_layers=6,
        encoder_attention_heads=12,
        encoder_ffn_dim=3072,
        decoder_layers=6,
        decoder_attention_heads=12,
        decoder_ffn_dim=3072,
    )
    LEDForConditionalGeneration(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)


def long_rows(data: Path, count: int) -> list[dict[str, str]]:
    """One story is too short, so each source is a question, its story, and the next three."""
    first_file = min((data / "squality").glob("*.jsonl"))
    stories = json_lines(first_file)
    rows = []
    for index, story in enumerate(stories[:count]):
        question = story["questions"][0]
        text = "\n\n".join(other["document"] for other in stories[index : index + 4])
        rows.append(
            {
                "prompt": f"{question['question_text']}\n\n{text}",
                "completion": question["responses"][0]["response_text"],
            }
        )
    return rows


def measure(folder: str, rows: list[dict[str, str]]) -> None:
    """One process takes a step, and then evaluates two rows and four."""
    model, tokenizer = sy.load(folder, quantize="4bit", lora=16)
    assert {len(example.source) for example in sy.encode(rows, tokenizer, model=model)} == {SOURCE_TOKENS}

    on_gpu = torch.cuda.is_available()

    def table_row(count: int) -> tuple[Any, ...]:
        start = time.perf_counter()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            reset_peak_memory()
        if count == 1:
            work = "A step"
            sy.train(model, tokenizer, rows[:1], activation_checkpointing=True, progress=False)
        else:
            work = "Evaluation"
            sy.evaluate(model, tokenizer, {"val": rows[:count]}, micro_batch_tokens=1024, progress=False, **GENERATION)
        peak = torch.cuda.max_memory_allocated() / 1e6 if on_gpu else memory_mb()
        return work, count, f"{peak:,.0f}", f"{time.perf_counter() - start:.0f}"

    # `map` is lazy, so each result is printed as soon as it is measured.
    print_table(("Work", "Rows", "Peak MB", "Seconds"), map(table_row, (1, 2, 4)))


def main() -> None:
    parser = parser_for(__doc__, with_model=False)
    parser.add_argument("--tokenizer", default="facebook/bart-large-cnn")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        isolated(save_model, folder, args.tokenizer)
        isolated(measure, folder, long_rows(args.data, 4), keep_freed_memory=False)


if __name__ == "__main__":
    main()

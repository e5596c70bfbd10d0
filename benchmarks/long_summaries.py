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
from benchmarks.harness import isolated, json_lines, memory_mb, parser_for, print_table

SOURCE_TOKENS = 16_384
GENERATION = {"metrics": "rouge", "num_beams": 2, "max_new_tokens": 16, "min_new_tokens": 16}


def save_model(folder: str, tokenizer: str) -> None:
    sizes = {"layers": 6, "attention_heads": 12, "ffn_dim": 3072}
    stacks = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()}
    torch.manual_seed(0)
    LEDForConditionalGeneration(LEDConfig(d_model=768, attention_window=1024, **stacks)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)


def long_rows(data: Path, count: int) -> list[dict[str, str]]:
    """One story is too short, so each source is a question, its story, and the next three."""
    stories = json_lines(next(iter(sorted((data / "squality").glob("*.jsonl")))))
    rows = []
    for index, story in enumerate(stories[:count]):
        question, text = story["questions"][0], "\n\n".join(other["document"] for other in stories[index : index + 4])
        rows.append(
            {
                "prompt": f"{question['question_text']}\n\n{text}",
                "completion": question["responses"][0]["response_text"],
            }
        )
    return rows


def measure(folder: str, rows: list[dict[str, str]], training: bool) -> tuple[float, float, Any]:
    model, tokenizer = sy.load(folder, quantize="4bit", lora=16)
    assert {len(example.source) for example in sy.encode(rows, tokenizer, model=model)} == {SOURCE_TOKENS}
    start = time.perf_counter()
    if training:
        evals = {"val": {"data": rows, **GENERATION}}
        result = sy.train(model, tokenizer, rows, evals=evals, activation_checkpointing=True, batch_size=1).metrics
    else:
        result = sy.evaluate(model, tokenizer, {"val": rows}, micro_batch_tokens=1024, **GENERATION)
    peak = torch.cuda.max_memory_reserved() / 1e6 if torch.cuda.is_available() else memory_mb()
    return peak, time.perf_counter() - start, result.get("loss", "")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--tokenizer", default="facebook/bart-large-cnn")
    args, table = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        isolated(save_model, folder, args.tokenizer)
        for work, count in (("Evaluate, train a step, evaluate", 1), ("Evaluate", 2), ("Evaluate", 4)):
            peak, seconds, loss = isolated(
                measure, folder, long_rows(args.data, count), count == 1
            )
            table.append((work, count, f"{peak:,.0f}", f"{seconds:.0f}", loss))
            print(table[-1], flush=True)
    print_table(("Work", "Rows", "Peak MB", "Seconds", "Loss"), table)


if __name__ == "__main__":
    main()

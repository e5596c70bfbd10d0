"""distilgpt2 writing MNLI labels: examples/mnli/run.yaml, beside the usual recipe with the same settings.

The usual recipe joins the rows into 512-token blocks and trains every token with `Trainer`, with pad = EOS.
Its steps hold about as many tokens as Steelyard's.
"""

import csv
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import yaml
from datasets import Dataset
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments
from transformers.trainer_callback import PrinterCallback

import steelyard as sy
from benchmarks.harness import isolated, parser_for, print_table

CONFIG = Path(__file__).parents[2] / "examples" / "mnli" / "run.yaml"
READING = ("prompt", "label_column", "max_length")
BLOCK = 512
LABELS = ("entailment", "neutral", "contradiction")
GENERATION_BATCH_SIZE = 25


def train_on_blocks(model: Any, tokenizer: Any, data: Path, settings: dict[str, Any]) -> None:
    examples = sy.encode(data, tokenizer, **{name: settings[name] for name in READING})
    stream = []
    for example in examples:
        stream += example.tokens
    blocks = [stream[start : start + BLOCK] for start in range(0, len(stream) - BLOCK + 1, BLOCK)]
    tokenizer.pad_token = tokenizer.eos_token
    blocks_per_step = max(1, round(settings["batch_size"] * len(blocks) / len(examples)))
    arguments = TrainingArguments(
        tempfile.mkdtemp(),
        per_device_train_batch_size=blocks_per_step,
        num_train_epochs=settings["epochs"],
        learning_rate=settings["lr"],
        warmup_steps=0.03,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
    )
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = Trainer(model, arguments, collator, Dataset.from_dict({"input_ids": blocks}))
    trainer.remove_callback(PrinterCallback)
    trainer.train()


def clean_share(model: Any, tokenizer: Any, prompts: list[str]) -> float:
    """Returns the share of greedy outputs that are exactly a label and then EOS."""
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.padding_side = "left"
    wanted = {f" {label}" for label in LABELS}
    prompts = sorted(prompts, key=len)
    clean = 0
    for start in range(0, len(prompts), GENERATION_BATCH_SIZE):
        texts = prompts[start : start + GENERATION_BATCH_SIZE]
        batch = tokenizer(texts, padding=True, return_tensors="pt").to(model.device)
        outputs = model.generate(**batch, max_new_tokens=4, do_sample=False, pad_token_id=tokenizer.eos_token_id)
        for text in tokenizer.batch_decode(outputs[:, batch.input_ids.shape[1] :]):
            answer, stopped, _ = text.partition(tokenizer.eos_token)
            if stopped and answer in wanted:
                clean += 1
    return clean / len(prompts)


def measure(recipe: str, name: str, folder: Path, settings: dict[str, Any], time_only: bool) -> tuple[str, ...]:
    lora = None if recipe == "labels" else settings["lora"]  # `sy.train` adds its own adapter
    model, tokenizer = sy.load(name, lora=lora, precision="fp32")
    start = time.perf_counter()
    if recipe == "labels":
        model = sy.train(model, tokenizer, folder / "train.tsv", precision="fp32", progress=False, **settings).model
    else:
        train_on_blocks(model, tokenizer, folder / "train.tsv", settings)
    seconds = time.perf_counter() - start
    if time_only:
        return "", "", f"{seconds:.0f}"
    validation = folder / "validation.tsv"
    reading = {name: settings[name] for name in READING}
    metrics = sy.evaluate(model.eval(), tokenizer, {"val": validation}, progress=False, **reading)
    with validation.open(encoding="utf-8", newline="") as file:
        prompts = [settings["prompt"].format(**row) for row in csv.DictReader(file, delimiter="\t")]
    accuracy = f"{metrics['val/acc']:.1%} ± {metrics['val/acc_stderr']:.1%}"
    return accuracy, f"{clean_share(model, tokenizer, prompts[:200]):.1%}", f"{seconds:.0f}"


def main() -> None:
    settings = yaml.safe_load(CONFIG.read_text(encoding="utf-8"))
    parser = parser_for(__doc__)
    parser.set_defaults(model=settings.pop("model"))
    parser.add_argument("--recipes", default="labels,blocks")
    parser.add_argument("--lr", default=str(settings["lr"]), help="several, separated by commas")
    parser.add_argument("--epochs", type=float, default=2)
    parser.add_argument("--batch-size", type=int, default=settings["batch_size"])
    parser.add_argument("--max-length", type=int, default=settings["max_length"])
    parser.add_argument("--lora", type=int, default=settings["lora"], help="0 trains the whole model")
    parser.add_argument("--time-only", action="store_true", help="skip the evaluation")
    args = parser.parse_args()
    del settings["out"], settings["data"], settings["evals"]
    settings |= {
        "epochs": args.epochs,
        "batch_size": args.batch_size,
        "lora": args.lora or None,
        "max_length": args.max_length,
    }
    rows = []
    for lr in map(float, args.lr.split(",")):
        for recipe in args.recipes.split(","):
            cells = isolated(measure, recipe, args.model, args.data / "mnli", settings | {"lr": lr}, args.time_only)
            rows.append((recipe, lr, args.epochs, *cells))
    print_table(("Recipe", "lr", "Epochs", "Accuracy", "A label, then EOS", "Seconds to train"), rows)


if __name__ == "__main__":
    main()

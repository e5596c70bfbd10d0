"""GSM8K with LoRA, against Unsloth's CPU back end. Run it in the environment that `make test-unsloth` installs.

Unsloth must be imported before transformers, and only in its own process, so this module imports both late.
"""

import os
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Turn, parser_for, print_table, race

WORK = "gsm8k-lora"


def run_steelyard(data: Path, steps: int, precision: str, turn: Turn) -> Any:
    from benchmarks.speed import races, training

    return training.run_steelyard(races.training_work(WORK, data, steps, precision), turn)


def run_unsloth(batch_size: int, data: Path, steps: int, precision: str, turn: Turn) -> Any:
    """Trains Unsloth's model in its `SFTTrainer`, without padding and without checkpointing."""
    from unsloth import FastLanguageModel  # isort: skip
    import torch

    from benchmarks.speed import races, training

    class UnslothWork(training.Work):
        def load(self) -> tuple[Any, Any]:
            dtype = torch.bfloat16 if precision == "bf16" else torch.float32
            model, tokenizer = FastLanguageModel.from_pretrained(
                self.model, dtype=dtype, load_in_4bit=False, use_exact_model_name=True, use_gradient_checkpointing=False
            )
            lora = {"r": self.lora, "lora_alpha": 2 * self.lora, "use_gradient_checkpointing": False}
            return FastLanguageModel.get_peft_model(model, **lora), tokenizer

    work = UnslothWork(**vars(races.training_work(WORK, data, steps, precision)))
    return training.run_peer(f"trl:{batch_size}", work, turn)


def main() -> None:
    from benchmarks.speed import races
    from steelyard.devices import CPU, resolve_precision

    parser = parser_for(__doc__, with_model=False)
    parser.add_argument("--steps", type=int, default=10, help="timed steps of each contestant")
    parser.add_argument("--precision", default="auto", help="by default the faster one here")
    parser.add_argument("--rows", type=int, nargs="+", default=[2, 4], help="Unsloth's examples in one forward pass")
    args = parser.parse_args()
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    job = (args.data, args.steps, resolve_precision(args.precision, CPU))
    contestants = [partial(run_steelyard, *job)]
    contestants += [partial(run_unsloth, batch_size, *job) for batch_size in args.rows]
    ours, *others = race(contestants, args.steps)
    peers = {f"unsloth:{size}": measured for size, measured in zip(args.rows, others, strict=True)}
    lines = races.compare_trainers(races.training_work(WORK, *job), ours, peers)
    print_table(races.HEADER, ((WORK, *line) for line in lines))


if __name__ == "__main__":
    main()

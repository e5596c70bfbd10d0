"""Peak memory of an evaluation, for 50 rows and for 2,000.

The model has the named one's vocabulary but one narrow layer, so that anything kept for each row shows.
"""

from itertools import cycle, islice
from typing import Any

from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import steelyard as sy
from benchmarks.harness import gsm8k, isolated, memory_mb, parser_for, print_table
from benchmarks.speed.choices import workloads


def measure(name: str, rows: list[dict[str, Any]]) -> float:
    tokenizer = AutoTokenizer.from_pretrained(name)
    shape = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape))
    sy.evaluate(model, tokenizer, {"set": rows}, progress=False)
    return memory_mb()


def main() -> None:
    args = parser_for(__doc__).parse_args()
    questions = islice(cycle(workloads(args.data, 500)["arc"]), 2000)
    sets = {
        "loss": list(islice(cycle(gsm8k(args.data, "train")), 2000)),
        "choices": [row | {"query": f"{number}. {row['query']}"} for number, row in enumerate(questions)],
    }
    table = []
    for kind, rows in sets.items():
        few = isolated(measure, args.model, rows[:50], keep_freed_memory=False)
        many = isolated(measure, args.model, rows, keep_freed_memory=False)
        table.append((kind, f"{few:,.0f}", f"{many:,.0f}", f"{many / few - 1:+.1%}"))
    print_table(("Set", "Peak MB, 50 rows", "2,000 rows", "Change"), table)


if __name__ == "__main__":
    main()

"""Memory that a loss and its backward pass add: 8 rows of 1,024 weighted tokens, vocabulary 128,256."""

import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import steelyard as sy
from benchmarks.harness import isolated, memory_mb, print_table, reset_peak_memory

ROWS, LENGTH, VOCABULARY = 8, 1024, 128_256


def measure(dense: bool) -> tuple[float, float, float]:
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **shape))
    tokens = torch.randint(VOCABULARY, (ROWS, LENGTH + 1))
    examples, loss_of = [sy.Example(row, [0] + [1] * LENGTH) for row in tokens], sy.loss
    reset_peak_memory()
    before, start = memory_mb("VmRSS"), time.perf_counter()
    loss = model(tokens, labels=tokens).loss if dense else loss_of(model, examples)
    loss.backward()
    return memory_mb() - before, time.perf_counter() - start, loss.item()


def main() -> None:
    rows = []
    for name, dense in (("`sy.loss`", False), ("the model's own loss", True)):
        added, seconds, loss = isolated(measure, dense, keep_freed_memory=False)
        rows.append((name, f"{added:,.0f}", f"{seconds:.1f}", f"{loss:.5f}"))
    print_table(("", "MB added", "Seconds", "Loss"), rows)


if __name__ == "__main__":
    main()

"""Memory that a loss and its backward pass add: 8 rows of 1,024 weighted tokens, vocabulary 128,256."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

import steelyard as sy
from benchmarks.harness import isolated, memory_mb, print_table, reset_peak_memory

ROWS, LENGTH, VOCABULARY = 8, 1024, 128_256
Loss = Callable[[], Tensor]


def steelyard_loss(model: Any, tokens: Tensor) -> Loss:
    return partial(sy.loss, model, [sy.Example(row, [0] + [1] * LENGTH) for row in tokens])


def trl_loss(outputs: tuple[str, ...], model: Any, tokens: Tensor) -> Loss:
    from trl.trainer.utils import add_fused_lm_head

    add_fused_lm_head(model, outputs=outputs)
    return lambda: model(input_ids=tokens, labels=tokens, fused_lm_head=True).loss


def dense_loss(model: Any, tokens: Tensor) -> Loss:
    return lambda: model(tokens, labels=tokens).loss


CONTESTANTS: dict[str, Callable[[Any, Tensor], Loss]] = {
    "`sy.loss`": steelyard_loss,
    "TRL's chunked head, the loss alone": partial(trl_loss, ("log_probs",)),
    "The same as `SFTTrainer` calls it, with entropy and accuracy": partial(
        trl_loss, ("log_probs", "entropy", "is_top1")
    ),
    "The model's own loss, on dense logits": dense_loss,
}


def measure(name: str) -> tuple[float, float, float]:
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **shape))
    loss_of = CONTESTANTS[name](model, torch.randint(VOCABULARY, (ROWS, LENGTH + 1)))
    reset_peak_memory()
    before, start = memory_mb("VmRSS"), time.perf_counter()
    loss = loss_of()
    loss.backward()
    return memory_mb() - before, time.perf_counter() - start, loss.item()


def main() -> None:
    rows = []
    for name in CONTESTANTS:
        added, seconds, loss = isolated(measure, name, keep_freed_memory=False)
        rows.append((name, f"{added:,.0f}", f"{seconds:.1f}", f"{loss:.5f}"))
    print_table(("", "MB added", "Seconds", "Loss"), rows)


if __name__ == "__main__":
    main()

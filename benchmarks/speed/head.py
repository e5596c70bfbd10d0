"""The LM head and the loss, forward and backward, against TRL's chunked head.

The model has one thin layer, so the head is 98% of its arithmetic: 4,096 tokens, a width of 512, 128,256 logits each.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

import steelyard as sy
from benchmarks.harness import Turn, memory_mb, reset_peak_memory
from benchmarks.speed.training import Measured

ROWS, LENGTH, WIDTH, VOCABULARY = 32, 128, 512, 128_256
Loss = Callable[[], Tensor]


def steelyard_loss(model: Any, tokens: Tensor) -> Loss:
    return partial(sy.loss, model, [sy.Example(row, [0] + [1] * LENGTH) for row in tokens])


def trl_loss(model: Any, tokens: Tensor) -> Loss:
    """The loss alone. `SFTTrainer` also asks the head for entropy and accuracy."""
    from trl.trainer.utils import add_fused_lm_head

    add_fused_lm_head(model, outputs=("log_probs",))
    return lambda: model(input_ids=tokens, labels=tokens, fused_lm_head=True).loss


def run(make_loss: Callable[[Any, Tensor], Loss], turn: Turn) -> Measured:
    """The memory is what the passes add to the process, with the gradients."""
    torch.manual_seed(0)
    shape = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 8}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **shape))
    model.get_input_embeddings().requires_grad_(False)
    loss_of, losses = make_loss(model, torch.randint(VOCABULARY, (ROWS, LENGTH + 1))), []
    reset_peak_memory()
    before = memory_mb("VmRSS")
    turn()
    for _ in range(turn.rounds):
        model.zero_grad()
        (loss := loss_of()).backward()
        losses.append(loss.item())
        turn()
    flop = 6 * ROWS * LENGTH * WIDTH * VOCABULARY * turn.rounds
    return Measured(turn.seconds, losses, memory_mb() - before, flop)

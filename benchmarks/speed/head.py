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
from benchmarks.speed.training import FLOP_PER_TRAINED_WEIGHT, Measured

SEQUENCES = 32
LENGTH = 128
WIDTH = 512
VOCABULARY = 128_256
Loss = Callable[[], Tensor]


def steelyard_loss(model: Any, tokens: Tensor) -> Loss:
    return partial(sy.loss, model, [sy.Example(sequence, [0] + [1] * LENGTH) for sequence in tokens])


def trl_loss(model: Any, tokens: Tensor) -> Loss:
    """Computes only the loss, although `SFTTrainer` also asks the head for entropy and accuracy."""
    from trl.trainer.utils import add_fused_lm_head

    add_fused_lm_head(model, outputs=("log_probs",))
    return lambda: model(input_ids=tokens, labels=tokens, fused_lm_head=True).loss


def run(make_loss: Callable[[Any, Tensor], Loss], turn: Turn) -> Measured:
    """The memory is what the passes add to the process, with the gradients."""
    torch.manual_seed(0)
    shape = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 8}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **shape))
    model.get_input_embeddings().requires_grad_(False)
    tokens = torch.randint(VOCABULARY, (SEQUENCES, LENGTH + 1))
    compute_loss = make_loss(model, tokens)
    losses = []
    reset_peak_memory()
    before = memory_mb("VmRSS")
    turn()
    for _ in range(turn.rounds):
        model.zero_grad()
        loss = compute_loss()
        loss.backward()
        losses.append(loss.item())
        turn()
    flop = FLOP_PER_TRAINED_WEIGHT * SEQUENCES * LENGTH * WIDTH * VOCABULARY * turn.rounds
    return Measured(turn.seconds, losses, memory_mb() - before, flop)

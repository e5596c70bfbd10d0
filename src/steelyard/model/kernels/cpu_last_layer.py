"""Spares the last layer's feed-forward network the positions that nobody reads. No attention follows it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steelyard.batching.layouts import Batch
from steelyard.model import introspect


def last_mlp(model: nn.Module) -> nn.Module | None:
    """None where the model has no such part; where it has experts, whose routing may depend on the other tokens;
    and where a hook would see the positions that are left out."""
    transformer, layers = introspect.transformer_of(model), introspect.decoder_layers(model)
    mlp = layers[-1]._modules.get("mlp") if layers else None
    if mlp is None or any("expert" in name or "router" in name for name, _ in mlp.named_modules()):
        return None
    around = (transformer, transformer.get_decoder(), layers[-1])
    later = (part for whole in around for part in whole.children() if not isinstance(part, nn.Embedding))
    return None if any(map(introspect.is_hooked, (*around, *later))) else mlp


@contextmanager
def only_where_read(model: nn.Module, batch: Batch) -> Iterator[None]:
    """Inside, the last MLP gives zeros at the positions of a forest that have no read."""
    mlp, length = last_mlp(model), batch.tokens.shape[1]
    read = torch.as_tensor(np.unique(batch.targets.position))
    # A checkpointed layer runs again when the hooks are gone.
    if mlp is None or len(read) == length or (torch.is_grad_enabled() and introspect.is_checkpointed(model)):
        yield
        return

    def gather(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return args[0].index_select(-2, read), *args[1:]

    def scatter(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return output.new_zeros(*output.shape[:-2], length, output.shape[-1]).index_copy(-2, read, output)

    with mlp.register_forward_pre_hook(gather), mlp.register_forward_hook(scatter, prepend=True):
        yield

"""Runs the last layer's MLP only at positions that have a target. No attention follows it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steelyard import compat
from steelyard.batching.layouts import Batch
from steelyard.devices import CPU, to_device
from steelyard.model import introspect
from steelyard.model.structure import found_once


def last_mlp(model: nn.Module) -> nn.Module | None:
    """Returns the last layer's MLP if it can skip positions.

    It cannot if it has experts, whose routing may depend on the other tokens, or if a hook would see those positions.
    """
    mlp = _last_dense_mlp(model)
    if mlp is None:
        return None
    transformer = introspect.transformer_of(model)
    parents = (transformer, transformer.get_decoder(), introspect.decoder_layers(model)[-1])
    for parent in parents:
        children = [child for child in parent.children() if not isinstance(child, nn.Embedding)]
        if any(map(compat.has_hooks, (parent, *children))):
            return None
    return mlp


@found_once
def _last_dense_mlp(model: nn.Module) -> nn.Module | None:
    layers = introspect.decoder_layers(model)
    mlp = compat.child(layers[-1], "mlp") if layers else None
    if mlp is None or any("expert" in name or "router" in name for name, _ in mlp.named_modules()):
        return None
    return mlp


@contextmanager
def only_at_targets(model: nn.Module, batch: Batch) -> Iterator[None]:
    """Temporarily makes the last MLP give zeros at the positions of a prefix tree that have no target."""
    mlp = last_mlp(model) if batch.tree else None
    length = batch.tokens.shape[1]
    positions = to_device(np.unique(batch.targets.position), CPU)
    # A checkpointed layer would be recomputed after the hooks are removed, and would then see other shapes.
    is_recomputed = torch.is_grad_enabled() and introspect.is_checkpointed(model)
    if mlp is None or len(positions) == length or is_recomputed:
        yield
        return

    def gather(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return args[0].index_select(-2, positions), *args[1:]

    def scatter(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return output.new_zeros(*output.shape[:-2], length, output.shape[-1]).index_copy(-2, positions, output)

    with mlp.register_forward_pre_hook(gather), mlp.register_forward_hook(scatter, prepend=True):
        yield

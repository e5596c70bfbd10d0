"""Remembers the weights that were drawn from a seed, so that a run with another seed can draw them again.

They are an adapter's first weights, and the embeddings of new tokens.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from steelyard.devices import CPU, fork_rng, seed_torch
from steelyard.model import introspect

_DRAW = "steelyard_draw"  # an attribute of the transformers model


@dataclass(frozen=True)
class Draw:
    """What is needed to initialise the same weights again."""

    seed: int
    first_new_row: int  # of the embedding matrix; equal to the vocabulary size if no token is new
    add_adapter: Callable[[Any], Any] | None


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Temporarily seeds torch's random state."""
    if device.type == "meta":
        device = CPU
    with fork_rng(device):
        seed_torch([seed], device)
        yield


def remember(model: Any, draw: Draw) -> None:
    tensors = drawn_tensors(model, draw)
    if not any(tensor.is_meta for tensor in tensors):
        vars(introspect.transformer_of(model))[_DRAW] = (draw, _checksum(model, draw))


def forget(model: Any) -> None:
    vars(introspect.transformer_of(model)).pop(_DRAW, None)


def untouched_draw(model: Any) -> Draw | None:
    """Returns how the model's new weights were drawn, unless any of them has been changed, cast or frozen since."""
    draw, checksum = vars(introspect.transformer_of(model)).get(_DRAW, (None, None))
    if draw and _checksum(model, draw) == checksum:
        return draw
    return None


def drawn_tensors(model: Any, draw: Draw) -> list[Tensor]:
    """Lists the adapter's parameters, and the new rows of every parameter that has a row for each token."""
    vocab_size = introspect.text_config(model).vocab_size
    tensors: list[Tensor] = []
    for name, parameter in introspect.transformer_of(model).named_parameters():
        if ".lora_" in name or ".trainable_tokens_" in name:
            tensors.append(parameter)
        elif parameter.shape[:1] == (vocab_size,) and draw.first_new_row < vocab_size:
            tensors.append(parameter.detach()[draw.first_new_row :])
    return tensors


def _checksum(model: Any, draw: Draw) -> int:
    checksum = 0
    for tensor in drawn_tensors(model, draw):
        as_bytes = tensor.detach().cpu().contiguous().flatten().view(torch.uint8)
        checksum = zlib.crc32(as_bytes.numpy().tobytes() + bytes([tensor.requires_grad]), checksum)
    return checksum

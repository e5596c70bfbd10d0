"""Checks a subclass's `compute_loss`, which is called once for each micro-batch and whose results are summed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from steelyard.device_memory import is_out_of_memory
from steelyard.errors import SteelyardError, first_line
from steelyard.logging import warn_once

_REMEDY = "Delete that method to get the weighted loss, or let it add to super().compute_loss(model, inputs, **kwargs)."


class Outputs(dict[str, Tensor]):
    """Takes the place of a model's outputs. It holds only the loss."""

    @property
    def loss(self) -> Tensor:
        return self["loss"]

    @property
    def logits(self) -> Tensor:
        raise SteelyardError("There are no logits. For a loss on each token's probability, give objective a function.")


class _Inputs(dict[str, Any]):
    """The inputs of `compute_loss`. They record whether the override has read `share`."""

    share_is_read = False

    def __getitem__(self, key: str) -> Any:
        if key == "share":
            self.share_is_read = True
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


@contextmanager
def checking(override: Callable[..., Any], *, accumulates: bool) -> Iterator[Callable[..., Any]]:
    """Yields the override with checks around it. Afterwards, warns if it has added a whole term to each micro-batch."""
    adds_a_term: list[Tensor] = []  # read at the end, so that no micro-batch waits for the device
    name = getattr(override, "__qualname__", "compute_loss").rpartition("<locals>.")[2]

    def compute_loss(model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        given = _Inputs(inputs)
        losses = inputs["work"].losses
        losses.clear()
        try:
            total = override(model, given, *args, **kwargs)
        except Exception as error:
            if losses or isinstance(error, SteelyardError) or is_out_of_memory(error):
                raise
            raise SteelyardError(
                f"{name} fails before it has the weighted loss ({type(error).__name__}: {first_line(error)}). A batch "
                f"here has examples, and no tensors. {_REMEDY}"
            ) from error
        if accumulates and not given.share_is_read and losses and total.requires_grad and losses[-1].requires_grad:
            adds_a_term.append(_adds_a_term(total, losses[-1]))
        return total

    yield compute_loss
    if adds_a_term and torch.stack(adds_a_term).any():
        warn_once(
            f"{name} adds a term to each micro-batch, and a step sums them, so the term grows with gradient "
            'accumulation and with the number of micro-batches. Multiply it by inputs["share"].'
        )


def _adds_a_term(total: Tensor, loss: Tensor) -> Tensor:
    """Tells `loss + term` from `factor * loss`, which is right however the step is split."""
    (factor,) = torch.autograd.grad(total, loss, retain_graph=True, materialize_grads=True)
    scaled = (factor * loss.detach()).to(total)
    return ~torch.isclose(total.detach(), scaled, rtol=1e-6, atol=0, equal_nan=True).all()

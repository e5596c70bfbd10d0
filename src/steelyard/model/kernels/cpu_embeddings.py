"""Keeps each micro-batch from filling a whole table with zeros for the gradient of a few hundred tokens."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.parallel import DistributedDataParallel

_FEWEST_ROWS = 8192


@contextmanager
def sparse_gradients(model: nn.Module) -> Iterator[None]:
    """Inside, token embeddings give sparse gradients. Afterwards the sums of those are dense."""
    # DDP has chosen dense buckets already, and an adapter would hand the flag on to its own matrices.
    adapted = {module._modules.get("base_layer") for module in model.modules()}
    modules = () if isinstance(model, DistributedDataParallel) else model.modules()
    tables = [m for m in modules if isinstance(m, nn.Embedding) and m not in adapted and _gains(m)]
    for table in tables:
        table.sparse = True
    try:
        yield
    finally:
        for table in tables:
            table.sparse = False
    for weight in (table.weight for table in tables):
        if weight.grad is not None and weight.grad.is_sparse:
            weight.grad = weight.grad.to_dense()


def _gains(table: nn.Embedding) -> bool:
    weight = table.weight
    # A user's hook expects a dense gradient. A small table, of positions say, is read more often than it has rows.
    hooked = weight._backward_hooks or weight._post_accumulate_grad_hooks
    plain = type(weight) is nn.Parameter and weight.is_cpu and not (table.sparse or table.scale_grad_by_freq or hooked)
    return plain and weight.requires_grad and len(weight) >= _FEWEST_ROWS

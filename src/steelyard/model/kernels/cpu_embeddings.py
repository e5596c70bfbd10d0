"""Sparse embedding gradients on a CPU, so that a micro-batch does not fill a whole table with zeros."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from steelyard import compat
from steelyard.devices import input_device

_MIN_ROWS = 8192


@contextmanager
def sparse_gradients(model: nn.Module) -> Iterator[None]:
    """Temporarily gives token embeddings sparse gradients, and makes their sums dense at the end."""
    tables = _sparse_tables(model)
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


def _sparse_tables(model: nn.Module) -> list[nn.Embedding]:
    # DDP has chosen dense buckets already.
    if input_device(model).type != "cpu" or isinstance(model, DistributedDataParallel):
        return []
    # An adapter would hand the flag on to its matrices.
    adapted = {compat.child(module, "base_layer") for module in model.modules()}
    return [m for m in model.modules() if isinstance(m, nn.Embedding) and m not in adapted and _gains(m)]


def _gains(table: nn.Embedding) -> bool:
    weight = table.weight
    # A user's hook expects a dense gradient. A small table, of positions say, gets more lookups than it has rows.
    hooked = compat.has_gradient_hooks(weight)
    plain = type(weight) is nn.Parameter and weight.is_cpu and not (table.sparse or table.scale_grad_by_freq or hooked)
    return plain and weight.requires_grad and len(weight) >= _MIN_ROWS

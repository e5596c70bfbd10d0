"""FSDP2: each process holds a slice of every weight, and gathers a block's when it runs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from steelyard.devices import input_device
from steelyard.distributed.process_group import Ranks
from steelyard.model import introspect


def shard(model: nn.Module, device: torch.device, ranks: Ranks) -> None:
    """In place, and for good. Each block moves to `device` as it is cut, so the whole never has to fit there."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, blocks = (
        init_device_mesh(device.type, (ranks.size,)),
        introspect.transformer_of(model)._no_split_modules or (),
    )
    for module in reversed(list(model.modules())):
        if type(module).__name__ in blocks:
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh, reshard_after_forward=True)


def is_sharded(model: nn.Module) -> bool:
    return hasattr(type(model), "unshard")


def full_tensor(tensor: Tensor) -> Tensor:
    """All of a tensor that may be sharded. Every process must ask."""
    return tensor.full_tensor() if is_slice(tensor) else tensor  # type: ignore[attr-defined]


def full_state_dict(model: nn.Module, ranks: Ranks) -> dict[str, Tensor] | None:
    """A sharded model's state on the main process's host, with ties kept; None for a model that is whole."""
    if not is_sharded(model):
        return None
    wholes: dict[int, Tensor] = {}
    state = model.state_dict(keep_vars=True)
    for tensor in {id(tensor): tensor for tensor in state.values()}.values():
        gathered = full_tensor(tensor.detach())
        wholes[id(tensor)] = gathered.cpu() if ranks.is_main else gathered.new_empty(0)
    return {name: wholes[id(tensor)] for name, tensor in state.items()}


def shard_like(tensor: Tensor, parameter: Tensor) -> Tensor:
    """A whole tensor on the parameter's device, and cut as that is if the two have one shape."""
    if not is_slice(parameter) or tensor.shape != parameter.shape:
        return tensor.to(parameter.device, copy=True)
    from torch.distributed.tensor import distribute_tensor

    sharded: Any = parameter
    return distribute_tensor(tensor.clone(), sharded.device_mesh, sharded.placements, src_data_rank=None)


def is_slice(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # it is slow to import, and not in every build
    return module is not None and isinstance(tensor, module.DTensor)


@contextmanager
def in_lockstep(model: nn.Module, ranks: Ranks) -> Iterator[None]:
    """Inside, each process may make any number of forward passes. One that is done makes idle ones for the rest."""
    if not is_sharded(model):
        yield
        return

    def announce(*_: Any) -> None:
        ranks.any(True)

    with model.register_forward_pre_hook(announce, prepend=True):
        yield
    tokens = torch.zeros((1, 2), dtype=torch.long, device=input_device(model))
    while ranks.any(False):
        model(
            input_ids=tokens,
            use_cache=False,
            **({"decoder_input_ids": tokens} if introspect.has_encoder(model) else {}),
        )

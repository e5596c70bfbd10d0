"""FSDP2: each rank holds a shard of every weight, and all-gathers a block's weights when it runs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from steelyard import compat
from steelyard.devices import input_device
from steelyard.distributed.process_group import Ranks


def shard(model: nn.Module, device: torch.device, ranks: Ranks) -> None:
    """Shards the model in place, permanently. Blocks move to `device` one by one, so the whole never has to fit."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (ranks.size,))
    blocks = compat.block_class_names(_transformer_of(model))
    for module in reversed(list(model.modules())):
        if type(module).__name__ in blocks:
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh, reshard_after_forward=True)


def is_sharded(model: nn.Module) -> bool:
    return hasattr(type(model), "unshard")


def compute_dtype(model: nn.Module) -> torch.dtype | None:
    """Returns the dtype in which a sharded model's weights are gathered, if its mixed-precision policy has one."""
    return compat.fsdp_policy(model).param_dtype if is_sharded(model) else None


def full_tensor(tensor: Tensor) -> Tensor:
    """All-gathers a tensor that may be sharded. Every rank must call it."""
    return tensor.full_tensor() if _is_dtensor(tensor) else tensor  # type: ignore[attr-defined]


def full_state_dict(model: nn.Module, ranks: Ranks) -> dict[str, Tensor] | None:
    """Gathers a sharded model's state on rank 0's host, keeping tied weights. Returns None if it is not sharded."""
    if not is_sharded(model):
        return None
    full: dict[int, Tensor] = {}
    state = model.state_dict(keep_vars=True)
    for tensor in {id(tensor): tensor for tensor in state.values()}.values():
        gathered = full_tensor(tensor.detach())
        full[id(tensor)] = gathered.cpu() if ranks.is_main else gathered.new_empty(0)
    return {name: full[id(tensor)] for name, tensor in state.items()}


def shard_like(tensor: Tensor, parameter: Tensor) -> Tensor:
    """Moves a full tensor to the parameter's device, and shards it like the parameter if they have one shape."""
    if not _is_dtensor(parameter) or tensor.shape != parameter.shape:
        return tensor.to(parameter.device, copy=True)
    from torch.distributed.tensor import distribute_tensor

    sharded: Any = parameter
    return distribute_tensor(tensor.clone(), sharded.device_mesh, sharded.placements, src_data_rank=None)


def _is_dtensor(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # it is slow to import, and not in every build
    return module is not None and isinstance(tensor, module.DTensor)


@contextmanager
def in_lockstep(model: nn.Module, ranks: Ranks) -> Iterator[None]:
    """Lets each rank make any number of forward passes: one that is done makes dummy passes until all are."""
    if not is_sharded(model):
        yield
        return

    def announce(*_: Any) -> None:
        ranks.any(True)

    with model.register_forward_pre_hook(announce, prepend=True):
        yield
    tokens = torch.zeros((1, 2), dtype=torch.long, device=input_device(model))
    inputs = {"input_ids": tokens}
    if _transformer_of(model).config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    with torch.no_grad():
        while ranks.any(False):
            model(**inputs, use_cache=False)


def _transformer_of(model: nn.Module) -> Any:
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))

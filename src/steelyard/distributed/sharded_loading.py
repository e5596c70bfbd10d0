"""Loads a model so that each rank reads only its own shard of the layers' weights.

transformers builds the model on the meta device, and reads a slice for each parameter that it finds to be a DTensor.
PEFT cannot adapt those, so until `fsdp.shard` the model holds placeholders, which take no memory and are all NaN.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from steelyard import compat
from steelyard.distributed.process_group import Ranks

# Attributes of a placeholder.
_SHARD = "steelyard_shard"
_FIRST_VALUES = "steelyard_first_values"
_NUM_FIRST_VALUES = 16


def load_in_shards(load: Callable[[], nn.Module], mesh: Any, ranks: Ranks) -> nn.Module:
    """Calls `load`, a `from_pretrained`. Embeddings, the LM head and small weights are loaded whole."""
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

    placements = [Replicate(), Shard(0)] if mesh.ndim == 2 else [Shard(0)]
    num_shards = mesh.size(mesh.ndim - 1)

    def make_dtensors(model: nn.Module, rearranged: list[str]) -> None:
        for name, weight in _weights_of_blocks(model).items():
            is_even = weight.ndim > 1 and len(weight) % num_shards == 0 and weight[0].numel() >= _NUM_FIRST_VALUES
            if is_even and not any(re.search(pattern, name) for pattern in rearranged):
                sharded = distribute_tensor(weight.detach(), mesh, placements, src_data_rank=None)
                _set_parameter(model, name, sharded, like=weight)

    with compat.before_weights_are_read(make_dtensors):
        model = load()
    shards = {name: weight for name, weight in model.named_parameters() if isinstance(weight, DTensor)}
    starts = {name: first_values(shard.to_local()) for name, shard in shards.items()}
    ranks.barrier()
    for name, start in ranks.broadcast(starts).items():
        shard = shards[name]
        nans = torch.full((), torch.nan, dtype=shard.dtype).expand(shard.shape)
        placeholder = _set_parameter(model, name, nans, like=shard)
        vars(placeholder).update({_SHARD: shard.detach(), _FIRST_VALUES: start})
    return model


def is_placeholder(weight: Tensor) -> bool:
    return _SHARD in vars(weight)


def first_values(weight: Tensor) -> list[float]:
    """Returns the start of a weight, or of the one that it is a placeholder for."""
    return vars(weight).get(_FIRST_VALUES) or weight.detach().flatten()[:_NUM_FIRST_VALUES].float().tolist()


def take_shards(model: nn.Module) -> dict[str, Tensor]:
    """Puts each placeholder on the meta device, where FSDP shards it at no cost, and returns the loaded shards."""
    shards = {}
    for name, weight in list(model.named_parameters()):
        if is_placeholder(weight):
            shards[name] = vars(weight)[_SHARD].to(weight.dtype)
            _set_parameter(model, name, torch.empty(weight.shape, dtype=weight.dtype, device="meta"), like=weight)
    return shards


def _weights_of_blocks(model: Any) -> dict[str, nn.Parameter]:
    """Lists the weights of the transformer's layers, except those that are tied or shared."""
    block_classes = compat.block_class_names(model)
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    blocks = tuple(f"{path}." for path, module in model.named_modules() if type(module).__name__ in block_classes)
    return {name: p for name, p in model.named_parameters() if name.startswith(blocks) and name not in tied}


def _set_parameter(model: nn.Module, name: str, values: Tensor, *, like: Tensor) -> nn.Parameter:
    path, _, attribute = name.rpartition(".")
    parameter = nn.Parameter(values, like.requires_grad)
    setattr(model.get_submodule(path), attribute, parameter)
    return parameter

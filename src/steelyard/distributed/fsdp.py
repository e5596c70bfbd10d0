"""FSDP2: each rank holds a shard of every weight, and all-gathers a block's weights when it runs."""

import itertools
import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from steelyard import compat
from steelyard.devices import HALF_DTYPES, input_device
from steelyard.distributed.process_group import Ranks
from steelyard.distributed.sharded_loading import take_shards
from steelyard.errors import SteelyardError


def device_mesh(device: torch.device, ranks: Ranks, timeout: float, *, within_machines: bool) -> Any:
    """Arranges the ranks as `[shards]`, or for HSDP as `[machines, shards]`."""
    from torch.distributed.device_mesh import init_device_mesh

    if not within_machines:
        return init_device_mesh(device.type, (ranks.size,))
    counts = set(ranks.all_gather(int(os.environ.get("LOCAL_WORLD_SIZE", "0"))))
    local = min(counts)
    if len(counts) > 1 or not local or ranks.size % local:
        raise SteelyardError(
            "parallel: hsdp needs the same number of ranks on each machine, in LOCAL_WORLD_SIZE as torchrun sets it. "
            "Start the same number on each, or use fsdp."
        )
    mesh = init_device_mesh(device.type, (ranks.size // local, local), mesh_dim_names=("replicate", "shard"))
    for group in mesh.get_all_groups():
        compat.set_group_timeout(group, timedelta(seconds=timeout))
    return mesh


def shard(model: nn.Module, mesh: Any, precision: str) -> None:
    """Shards the model in place, permanently. Blocks move to the device one by one, so the whole never has to fit.

    Weights are gathered in `precision`, so that no half-precision copy outlives its layer. Gradients add up in fp32.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    transformer = _transformer_of(model)
    loaded = take_shards(model)
    block_classes = compat.block_class_names(transformer)
    in_fp32 = compat.always_in_fp32(transformer)
    policy = MixedPrecisionPolicy()
    if precision in HALF_DTYPES:
        policy = MixedPrecisionPolicy(HALF_DTYPES[precision], torch.float32, cast_forward_inputs=False)
    for module in reversed(list(model.modules())):
        if type(module).__name__ in block_classes:
            names = [name for name, _ in module.named_parameters()]
            needs_fp32 = any(part in name for name, part in itertools.product(names, in_fp32))
            block_policy = MixedPrecisionPolicy() if needs_fp32 else policy
            fully_shard(module, mesh=mesh, mp_policy=block_policy)
    for module in separately_sharded_layers(transformer):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    if loaded:
        model.load_state_dict(loaded, strict=False, assign=True)


def separately_sharded_layers(transformer: Any) -> list[nn.Module]:
    """Returns the embedding and the LM head, if each can be gathered by itself instead of for the whole pass."""
    embedding = transformer.get_input_embeddings()
    head = transformer.get_output_embeddings()
    is_plain = type(embedding) is nn.Embedding and type(head) is nn.Linear and embedding.weight is not head.weight
    # Models with an encoder or with towers share the embedding, or read its weight directly.
    is_alone = not transformer.config.is_encoder_decoder and not transformer.config.sub_configs
    return [embedding, head] if is_plain and is_alone else []


def has_layerdrop(config: Any) -> bool:
    """Whether the model skips layers at random, so that the ranks would all-gather different ones."""
    return any(value for name, value in vars(config).items() if name.endswith("layerdrop"))


def is_sharded(model: nn.Module) -> bool:
    return hasattr(type(model), "unshard")


def recover_from_error(model: nn.Module) -> None:
    """Lets a sharded model run again after an exception has ended its forward pass. Older versions of torch cannot."""
    if is_sharded(model) and hasattr(type(model), "reset_iter_state"):
        model.reset_iter_state()  # type: ignore[operator]


def compute_dtype(model: nn.Module) -> torch.dtype | None:
    """Returns the dtype in which a sharded model's weights are gathered, if its mixed-precision policy has one."""
    return compat.fsdp_policy(model).param_dtype if is_sharded(model) else None


def full_tensor(tensor: Tensor) -> Tensor:
    """All-gathers a tensor that may be sharded. Every rank must call it."""
    return tensor.full_tensor() if _is_dtensor(tensor) else tensor  # type: ignore[attr-defined]


@contextmanager
def gathered(tensor: Tensor) -> Iterator[Tensor]:
    """Yields the whole of a tensor that may be sharded, to be changed in place. Every rank must change it alike."""
    sharded: Any = tensor.detach()
    whole = full_tensor(sharded)
    yield whole
    if _is_dtensor(sharded):
        from torch.distributed.tensor import distribute_tensor

        sharded.copy_(distribute_tensor(whole, sharded.device_mesh, sharded.placements, src_data_rank=None))


def local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if _is_dtensor(tensor) else tensor  # type: ignore[attr-defined]


def full_state_dict(model: nn.Module, names: Collection[str], ranks: Ranks) -> dict[str, Tensor]:
    """Gathers the named tensors of a sharded model on rank 0's host, keeping tied weights."""
    state = {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if name in names}
    full: dict[int, Tensor] = {}  # by the sharded tensor's id, so that a tied weight is gathered once
    for tensor in state.values():
        if id(tensor) not in full:
            whole = full_tensor(tensor.detach())
            full[id(tensor)] = whole.cpu() if ranks.is_main else whole.new_empty(0)
    return {name: full[id(tensor)] for name, tensor in state.items()}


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
        ranks.any(True)  # tells the ranks that are done, in the loop below, to make one more pass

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

"""The processes that share a piece of work. One process alone is the usual case, and costs nothing."""

import atexit
import heapq
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from steelyard.batching.targets import Floats
from steelyard.devices import default_device, is_out_of_memory
from steelyard.errors import SteelyardError, first_line

Value = TypeVar("Value")
_BUCKET_BYTES = 2**26
_PATIENCE = timedelta(hours=6)  # the others wait while the main process writes a checkpoint
_UNSUPPORTED = {"ACCELERATE_USE_DEEPSPEED": "DeepSpeed", "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM"}


@dataclass(frozen=True)
class Ranks:
    """Every process must call the same methods in the same order."""

    rank: int = 0
    size: int = 1

    @classmethod
    def present(cls) -> "Ranks":
        """Those of torch's process group, if there is one."""
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else cls()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_reduce(self, values: Floats | Sequence[float]) -> Floats:
        if self.size == 1:
            return np.asarray(values, dtype=np.float64)
        total = torch.tensor(values, dtype=torch.float64, device=self._device)
        with _together():
            dist.all_reduce(total)
        return total.cpu().numpy()

    def barrier(self) -> None:
        self.all_reduce([0.0])

    def any(self, flag: bool) -> bool:
        return bool(self.all_reduce([flag])[0])

    def all_gather(self, value: Value) -> list[Value]:
        """Every process's value, by rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with _together():
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: Value) -> Value:
        return self.all_gather(value if self.is_main else None)[0]  # type: ignore[return-value]

    def copy_from_main(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            there = tensor.detach().to(self._device).contiguous()
            with _together():
                dist.broadcast(there, 0)
            tensor.detach().copy_(there)

    def sum_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """A parameter that no process has used keeps no gradient, as it would in one process."""
        if self.size == 1:
            return
        used = self.all_reduce([parameter.grad is not None for parameter in parameters])
        bucket: list[Tensor] = []
        for parameter in (parameter for parameter, count in zip(parameters, used, strict=True) if count):
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            if bucket and sum(gradient.nbytes for gradient in bucket) + parameter.nbytes > _BUCKET_BYTES:
                _sum_in_place(bucket)
                bucket = []
            bucket.append(parameter.grad)
        if bucket:
            _sum_in_place(bucket)

    @property
    def _device(self) -> torch.device:
        return torch.device("cpu") if "gloo" in dist.get_backend() else default_device()


ALONE = Ranks()


def launched_ranks() -> Ranks:
    """Joins the processes that `torchrun` or `accelerate launch` started, and gives each its GPU."""
    for variable, name in _UNSUPPORTED.items():
        if os.environ.get(variable, "").lower() == "true":
            raise SteelyardError(
                f"{name} is not supported. Launch without it; to shard the model, set parallel to fsdp."
            )
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
            raise SteelyardError(f"WORLD_SIZE is set, but {missing[0]} is not. Start the processes with torchrun.")
        take_own_gpu()
        dist.init_process_group(
            "nccl" if default_device().type == "cuda" and dist.is_nccl_available() else "gloo", timeout=_PATIENCE
        )
        # The group stays to the end, since a program may train again, and a sharded model needs it. Closing
        # NCCL's would wait for the others, also where this process alone has failed.
        atexit.register(lambda: dist.is_initialized() and dist.get_backend() == "gloo" and dist.destroy_process_group())
    return Ranks.present()


def take_own_gpu() -> None:
    """Under a launcher, makes this process's GPU the current one."""
    if torch.cuda.is_available() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        local = int(os.environ.get("LOCAL_RANK", "0"))
        if local >= torch.cuda.device_count():
            raise SteelyardError(
                f"There are more processes than GPUs ({torch.cuda.device_count()}). Start one for each."
            )
        torch.cuda.set_device(local)


def _sum_in_place(gradients: list[Tensor]) -> None:
    flat = (
        torch.cat([gradient.flatten() for gradient in gradients]) if len(gradients) > 1 else gradients[0].contiguous()
    )
    with _together():
        dist.all_reduce(flat)
    for gradient, summed in zip(gradients, flat.flatten().split([g.numel() for g in gradients]), strict=True):
        gradient.copy_(summed.view_as(gradient))


@contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise SteelyardError(f"Another process has stopped ({first_line(error)[:200]}). See its output.") from error


def balanced(costs: Sequence[float], parts: int) -> list[list[int]]:
    """Each index once, in `parts` ascending lists of about equal cost. The dearest are placed first."""
    shares: list[list[int]] = [[] for _ in range(parts)]
    loads = [(0.0, part) for part in range(parts)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, part = loads[0]
        shares[part].append(index)
        heapq.heapreplace(loads, (load + costs[index], part))
    return [sorted(share) for share in shares]

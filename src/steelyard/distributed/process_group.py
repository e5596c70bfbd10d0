"""The process group and its collectives. One rank is the usual case, and costs nothing."""

import atexit
import heapq
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import compress
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from steelyard.devices import default_device, is_out_of_memory
from steelyard.errors import SteelyardError, first_line
from steelyard.example import Floats

Value = TypeVar("Value")
_BUCKET_BYTES = 2**26
_TIMEOUT = timedelta(hours=6)  # the others wait while rank 0 writes a checkpoint
_UNSUPPORTED = {"ACCELERATE_USE_DEEPSPEED": "DeepSpeed", "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM"}


@dataclass(frozen=True)
class Ranks:
    """This rank's place in the process group. Every rank must call the same methods in the same order."""

    rank: int = 0
    size: int = 1

    @classmethod
    def present(cls) -> "Ranks":
        """Returns the ranks of torch's process group, or one rank if there is none."""
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else cls()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_reduce(self, values: Floats | Sequence[float]) -> Floats:
        """Sums the values over all ranks, in float64."""
        if self.size == 1:
            return np.asarray(values, dtype=np.float64)
        total = torch.tensor(values, dtype=torch.float64, device=self._device)
        with _reporting_lost_ranks():
            dist.all_reduce(total)
        return total.cpu().numpy()

    def barrier(self) -> None:
        self.all_reduce([0.0])

    def any(self, flag: bool) -> bool:
        """Whether `flag` is true on any rank."""
        return bool(self.all_reduce([flag])[0])

    def all_gather(self, value: Value) -> list[Value]:
        """Returns every rank's value, in the order of the ranks."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with _reporting_lost_ranks():
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: Value) -> Value:
        """Returns rank 0's value."""
        return self.all_gather(value if self.is_main else None)[0]  # type: ignore[return-value]

    def copy_from_main(self, tensors: Sequence[Tensor]) -> None:
        """Overwrites the tensors with rank 0's."""
        if self.size == 1:
            return
        for tensor in tensors:
            on_device = tensor.detach().to(self._device).contiguous()
            with _reporting_lost_ranks():
                dist.broadcast(on_device, 0)
            tensor.detach().copy_(on_device)

    def sum_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """All-reduces the gradients. A parameter that no rank has used keeps no gradient, as it would on one rank."""
        if self.size == 1:
            return
        used = self.all_reduce([parameter.grad is not None for parameter in parameters])
        bucket: list[Tensor] = []
        for parameter in compress(parameters, used):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if bucket and sum(gradient.nbytes for gradient in bucket) + parameter.nbytes > _BUCKET_BYTES:
                _all_reduce_in_place(bucket)
                bucket = []
            bucket.append(parameter.grad)
        if bucket:
            _all_reduce_in_place(bucket)

    @property
    def _device(self) -> torch.device:
        return torch.device("cpu") if "gloo" in dist.get_backend() else default_device()


ALONE = Ranks()


def launched_ranks() -> Ranks:
    """Joins the process group of `torchrun` or `accelerate launch`, and gives each rank its GPU."""
    for variable, name in _UNSUPPORTED.items():
        if os.environ.get(variable, "").lower() == "true":
            raise SteelyardError(
                f"{name} is not supported. Launch without it; to shard the model, set parallel to fsdp."
            )
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
            raise SteelyardError(f"WORLD_SIZE is set, but {missing[0]} is not. Start the processes with torchrun.")
        set_local_gpu()
        backend = "nccl" if default_device().type == "cuda" and dist.is_nccl_available() else "gloo"
        dist.init_process_group(backend, timeout=_TIMEOUT)
        # The group stays to the end, since a program may train again, and a sharded model needs it. Closing
        # NCCL's would wait for the others, also where this rank alone has failed.
        atexit.register(lambda: dist.is_initialized() and dist.get_backend() == "gloo" and dist.destroy_process_group())
    return Ranks.present()


def set_local_gpu() -> None:
    """Makes this rank's GPU the current one, under a launcher."""
    if torch.cuda.is_available() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        local = int(os.environ.get("LOCAL_RANK", "0"))
        if torch.cuda.device_count() == 1 and "SLURM_LOCALID" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:
            local = 0  # srun can show each task its GPU alone
        if local >= torch.cuda.device_count():
            raise SteelyardError(f"There are more ranks than GPUs ({torch.cuda.device_count()}). Start one for each.")
        torch.cuda.set_device(local)


def _all_reduce_in_place(gradients: list[Tensor]) -> None:
    parts = [gradient.contiguous().flatten() for gradient in gradients]
    flat = torch.cat(parts) if len(parts) > 1 else parts[0]  # a large gradient is alone, and is not copied
    with _reporting_lost_ranks():
        dist.all_reduce(flat)
    for gradient, summed in zip(gradients, flat.split([len(part) for part in parts]), strict=True):
        gradient.copy_(summed.view_as(gradient))


@contextmanager
def _reporting_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise SteelyardError(f"Another rank has stopped ({first_line(error)[:200]}). See its output.") from error


def balanced(costs: Sequence[float], parts: int) -> list[list[int]]:
    """Partitions the indices into `parts` ascending lists of about equal cost, placing the costliest first."""
    shares: list[list[int]] = [[] for _ in range(parts)]
    loads = [(0.0, part) for part in range(parts)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, part = loads[0]
        shares[part].append(index)
        heapq.heapreplace(loads, (load + costs[index], part))
    return [sorted(share) for share in shares]

"""The process group and its collectives. One rank is the usual case, and costs nothing."""

import atexit
import heapq
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from steelyard import compat
from steelyard.devices import default_device
from steelyard.distributed.liveness import LONGEST_WAIT, STOPPED, Meetings
from steelyard.errors import SteelyardError, first_line
from steelyard.example import Floats
from steelyard.logging import warn
from steelyard.settings.training import LoopSettings, seconds

Value = TypeVar("Value")
_DEFAULT_TIMEOUT = seconds(LoopSettings.model_fields["rank_timeout"].default)
_UNSUPPORTED = {"ACCELERATE_USE_DEEPSPEED": "DeepSpeed", "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM"}
# Both are kept for each process group, since a program may close one group and make another.
_meetings: WeakKeyDictionary[Any, Meetings] = WeakKeyDictionary()
_own_groups: WeakSet[Any] = WeakSet()


@dataclass(frozen=True)
class Ranks:
    """This rank's place in the process group. Every rank must call the same methods in the same order.

    After `launched_ranks`, each method waits for a busy rank, and raises once one has been silent for the timeout.
    The exception is `all_reduce`. Like torch's own collectives, it gives up after the timeout even on a busy rank.
    """

    rank: int = 0
    size: int = 1

    @classmethod
    def present(cls) -> "Ranks":
        """Returns the ranks of torch's process group, or one rank if there is none."""
        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size())
        return cls()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_reduce(self, values: Floats | Sequence[float]) -> Floats:
        """Sums the values over all ranks, in float64."""
        if self.size == 1:
            return np.asarray(values, dtype=np.float64)
        total = torch.tensor(values, dtype=torch.float64, device=self._device)
        with reporting_lost_ranks():
            dist.all_reduce(total)
        return total.cpu().numpy()

    def meet(self) -> None:
        """Waits for ranks that are busy, if they can be watched. A collective must follow it."""
        if meetings := self._meetings:
            meetings.wait()

    def barrier(self) -> None:
        """Waits for all ranks. Call it after work that may be slow on one of them."""
        if self._meetings:
            self.any(False)
        elif self.size > 1:  # the ranks are not watched, as under a Trainer, so a silent one looks like a busy one
            flag = torch.zeros(1, device=self._device)
            with reporting_lost_ranks():
                dist.all_reduce(flag, group=_long_timeout_group(dist.group.WORLD))
                flag.item()  # NCCL returns before it is done

    def on_main(self, work: Callable[[], Value], *, may_take_long: bool = True) -> Value:
        """Runs `work` on rank 0 only. Every rank gets its result, or its `SteelyardError`."""
        if self.size == 1:
            return work()
        outcome: Any = None
        if self.is_main:
            try:
                outcome = work()
            except SteelyardError as error:
                outcome = error
        if may_take_long:
            self.barrier()
        outcome = self.broadcast(outcome)
        if isinstance(outcome, SteelyardError):
            raise outcome
        return outcome

    def any(self, flag: bool) -> bool:
        """Whether `flag` is true on any rank."""
        self.meet()
        return bool(self.all_reduce([flag])[0])

    def all_gather(self, value: Value) -> list[Value]:
        """Returns every rank's value, in the order of the ranks."""
        if self.size == 1:
            return [value]
        self.meet()
        values: list[Any] = [None] * self.size
        with reporting_lost_ranks():
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: Value) -> Value:
        """Returns rank 0's value."""
        values = [value]
        if self.size > 1:
            self.meet()
            with reporting_lost_ranks():
                dist.broadcast_object_list(values, 0)
        return values[0]

    def copy_from_main(self, tensors: Sequence[Tensor]) -> None:
        """Broadcasts rank 0's tensors in place."""
        if self.size == 1:
            return
        self.barrier()
        for tensor in tensors:
            on_device = tensor.detach().to(self._device).contiguous()
            with reporting_lost_ranks():
                dist.broadcast(on_device, 0)
            tensor.detach().copy_(on_device)

    @property
    def _meetings(self) -> Meetings | None:
        if self.size == 1:
            return None
        meetings = _meetings.get(dist.group.WORLD)
        return meetings if meetings and not meetings.unreachable else None

    @property
    def _device(self) -> torch.device:
        return torch.device("cpu") if "gloo" in dist.get_backend() else default_device()


ALONE = Ranks()


def launched_ranks(timeout: float = _DEFAULT_TIMEOUT) -> Ranks:
    """Joins the process group of `torchrun` or `accelerate launch`, and gives each rank its GPU.

    `timeout` is the seconds for which a rank may be silent, and for which a collective waits. If the user has made
    the process group, its collectives keep their own timeout.
    """
    for variable, name in _UNSUPPORTED.items():
        if os.environ.get(variable, "").lower() == "true":
            raise SteelyardError(
                f"{name} is not supported. Launch without it; to shard the model, set parallel to fsdp."
            )
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        _init_process_group(timeout)
    ranks = Ranks.present()
    if ranks.size > 1:
        _watch_ranks(ranks, timeout)
    return ranks


def _init_process_group(timeout: float) -> None:
    missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
    if missing:
        raise SteelyardError(f"WORLD_SIZE is set, but {missing[0]} is not. Start the processes with torchrun.")
    set_local_gpu()
    has_nccl = default_device().type == "cuda" and dist.is_nccl_available()
    try:
        dist.init_process_group("nccl" if has_nccl else "gloo", timeout=timedelta(seconds=timeout))
    except dist.DistError as error:
        raise SteelyardError(
            f"The ranks could not join ({first_line(error)[:200]}). Check MASTER_ADDR, MASTER_PORT and the other "
            "ranks' output. If one is only slow to start, raise rank_timeout."
        ) from error
    _own_groups.add(dist.group.WORLD)
    # The group stays open until exit, since a program may train again, and a sharded model needs it.
    atexit.register(_close_gloo_group)


def _close_gloo_group() -> None:
    # Closing an NCCL group would wait for the other ranks, even if only this one has failed.
    if dist.is_initialized() and dist.get_backend() == "gloo":
        dist.destroy_process_group()


def _watch_ranks(ranks: Ranks, timeout: float) -> None:
    world = dist.group.WORLD
    if world in _own_groups:  # an earlier call may have had another timeout
        compat.set_group_timeout(world, timedelta(seconds=timeout))
    if world not in _meetings:
        _meetings[world] = Meetings(ranks.rank, timeout, ranks.all_gather)
        if unreachable := _meetings[world].unreachable:
            warn(
                f"Rank {unreachable[0]} cannot be reached to check that it is alive, so outside a step a silent rank "
                "is awaited for six hours. Allow TCP connections to any port between the machines."
            )
    _meetings[world].timeout = timeout
    ranks.barrier()  # if that needs a group of its own, it is made now, while all ranks are together


def set_local_gpu() -> None:
    """Makes this rank's GPU the current one, under a launcher."""
    if torch.cuda.is_available() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        local = int(os.environ.get("LOCAL_RANK", "0"))
        is_started_by_srun = "SLURM_LOCALID" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ
        if torch.cuda.device_count() == 1 and is_started_by_srun:
            local = 0  # srun can hide all other GPUs from each task
        if local >= torch.cuda.device_count():
            raise SteelyardError(f"There are more ranks than GPUs ({torch.cuda.device_count()}). Start one for each.")
        torch.cuda.set_device(local)


@cache
def _long_timeout_group(world: Any) -> Any:
    return dist.new_group(timeout=LONGEST_WAIT)


@contextmanager
def reporting_lost_ranks() -> Iterator[None]:
    """Explains a collective that failed because another rank died or hung. Any other error stays as it is."""
    try:
        yield
    except RuntimeError as error:
        if not (dist.is_available() and dist.is_initialized()):
            raise
        if re.search(r"(?i)timed out|timeout", str(error)) and re.search(r"(?i)gloo|nccl", str(error)):
            problem = "has not answered in time. If it is only slow, raise rank_timeout. Otherwise, see its output"
        elif re.search(r"Connection (closed|reset)|Broken pipe|remote process exited", str(error)):
            problem = STOPPED
        else:
            raise
        reason = first_line(error).partition("] ")[2] or first_line(error)  # without gloo's file and line number
        first_sentence = reason.partition(". ")[0]
        raise SteelyardError(f"Another rank {problem}. ({first_sentence[:200]})") from error


def split_by_cost(costs: Sequence[float], parts: int) -> list[list[int]]:
    """Partitions the indices into `parts` ascending lists of about equal cost, placing the costliest first."""
    shares: list[list[int]] = [[] for _ in range(parts)]
    loads = [(0.0, part) for part in range(parts)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, part = loads[0]
        shares[part].append(index)
        heapq.heapreplace(loads, (load + costs[index], part))
    return [sorted(share) for share in shares]

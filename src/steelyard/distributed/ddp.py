"""Averages the ranks' gradients with PyTorch's DDP, during a step's last backward pass."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from steelyard.distributed.process_group import Ranks


class _TrainedParameters(nn.Module):
    """Holds the trained parameters for DDP to wrap, so that the model keeps its class and its hooks."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.trained = nn.ParameterList(parameters)

    def forward(self) -> None:
        pass


class GradientReducer:
    """All-reduces the gradients. Call `start` just before a step's last backward pass, and `finish` after it.

    DDP all-reduces a bucket once it has all of its gradients. `finish` adds zeros for the missing ones, so the ranks'
    collectives match even if one rank had no examples, left an expert unused, or ran out of memory in that pass.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], ranks: Ranks) -> None:
        self.parameters = parameters
        self.ranks = ranks
        self.is_started = False
        # The gradients are views of DDP's buckets, so they are not stored twice.
        self._ddp = DistributedDataParallel(
            _TrainedParameters(parameters), init_sync=False, gradient_as_bucket_view=True
        )
        self._used: set[int] = set()  # the parameters that got a gradient in this step
        self._reduced: set[int] = set()  # those that got one since `start`
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._record_gradient, index))
            for index, parameter in enumerate(parameters)
        ]
        # DDP rebuilds its buckets after its first pass. Two empty passes do that before the optimizer takes memory.
        for _ in range(2):
            self._reduce_remaining()

    def zero_grad(self) -> None:
        self._used.clear()
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.grad.zero_()

    def start(self) -> None:
        self._ddp()
        self._reduced = set()
        self.is_started = True

    def finish(self, *, failed: bool = False) -> bool:
        """Waits for the all-reduce. Returns False if any rank has `failed`, and then all must do the step again."""
        used = [index in self._used for index in range(len(self.parameters))]
        self._reduce_remaining()
        failures, *use_counts = self.ranks.all_reduce([failed, *used])
        for parameter, use_count in zip(self.parameters, use_counts, strict=True):
            if not use_count:  # no rank used it, so the optimizer must skip it, as it would on one rank
                parameter.grad = None
        return not failures

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for parameter in self.parameters:
            parameter.grad = None
        del self._ddp

    def _reduce_remaining(self) -> None:
        if not self.is_started:
            self.start()
        for index, parameter in reversed(list(enumerate(self.parameters))):
            if index not in self._reduced:
                is_trained = parameter.requires_grad  # a callback may have frozen it
                parameter.requires_grad = True
                parameter.backward(parameter.new_zeros(()).expand_as(parameter))
                parameter.requires_grad = is_trained
        self.is_started = False

    def _record_gradient(self, index: int, _: torch.Tensor) -> None:
        self._used.add(index)
        self._reduced.add(index)

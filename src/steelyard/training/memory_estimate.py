"""Estimates a run's peak memory, and chooses its micro-batch size and activation checkpointing.

Weights, gradients and optimizer states are counted from their shapes. Activations are counted by running the largest
micro-batch forward and backward through the model's own code, with fake tensors. On a CPU the rest of the process is
counted too, since the tensors share their memory with it.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from steelyard import compat
from steelyard.device_memory import available_memory, resident_memory, usable_memory
from steelyard.devices import CPU, HALF_DTYPES, device_name, mixed_precision
from steelyard.distributed import fsdp
from steelyard.example import ExampleArrays
from steelyard.losses.custom import CustomLoss, LossTargets, reads_entropy
from steelyard.losses.selection import objective_class
from steelyard.losses.step import MicroBatch, StepLoss
from steelyard.model import introspect, memory, patches
from steelyard.model.forward.fast_paths import expected_fast_paths
from steelyard.model.forward.verify import find_mismatch
from steelyard.model.kernels import flash
from steelyard.model.loading.skeleton import quantised_weights
from steelyard.model.memory_trace import MemoryCounter, like_a_gpu
from steelyard.settings.fast_paths import is_on, switched
from steelyard.settings.training import TrainSettings
from steelyard.training.optim import muon_matrices
from steelyard.training.step import step_context

# Below this a GPU is idle for much of each kernel, so activation checkpointing is the faster way to save memory.
_MIN_GPU_TOKENS = 512
# A trace does not see the buffers inside a kernel, so this share of the peak is added for them.
_KERNEL_BUFFERS = 0.03
# On a CPU, the command lets the allocator keep this share of the peak in freed blocks.
_HEAP_SLACK = 0.1
_LOADED_IN_A_RUN = 60e6  # bytes of the kernels' code and buffers, and of the libraries that draw the report
# Muon's temporary copies, for each value of the matrix that it is updating. A CPU also upcasts the operands.
_MUON_BYTES_ON_GPU = 14
_MUON_BYTES_ON_CPU = 28
_MUON_GATHERED_BYTES = 12  # under FSDP: the weight, its gradient and its momentum, all in fp32
_FP32_BYTES = 4
_HALF_BYTES = 2
_BYTES_PER_LOGIT = 10  # a rule of thumb for the LM head's forward and backward pass
# The optimizer's state, for each trained value.
_ADAMW_BYTES = 8.0
_ADAMW_8BIT_BYTES = 2.04
_MUON_MOMENTUM_BYTES = 4.0
_MIN_8BIT_SIZE = 4096  # bitsandbytes keeps the moments of smaller tensors in fp32


@dataclass(frozen=True)
class Hardware:
    """The devices and the memory of one rank of a run."""

    name: str
    memory: float  # bytes
    is_gpu: bool = True
    has_flash: bool = False
    ranks: int = 1
    shards: int = 1  # the ranks that one copy of the model is divided among
    keeps_scores: bool = False  # whether attention keeps its scores for the backward pass, as on MPS

    @classmethod
    def of(cls, devices: Iterable[torch.device], ranks: int = 1, shards: int = 1) -> "Hardware":
        """Describes the devices of one rank, which are several if a model is spread over them."""
        devices = list(dict.fromkeys(devices))
        name = " and ".join(map(device_name, devices))
        return cls(
            name,
            memory=sum(map(available_memory, devices)),
            is_gpu=devices != [CPU],
            has_flash=flash.has_flash(devices[0]),
            ranks=ranks,
            shards=shards,
            keeps_scores=devices[0].type == "mps",
        )

    @property
    def sharded(self) -> bool:
        return self.shards > 1

    @property
    def usable(self) -> float:
        return usable_memory(self.memory, is_gpu=self.is_gpu)


@dataclass(frozen=True)
class MemoryPlan:
    """The peak memory of one rank, for one choice of `micro_batch_tokens` and `activation_checkpointing`."""

    micro_batch_tokens: int
    activation_checkpointing: bool
    parts: dict[str, float]  # bytes of weights, gradients, optimizer, activations, and on a CPU the process
    usable: float
    largest_micro_batch: int  # in tokens; a single example may exceed `micro_batch_tokens`
    is_traced: bool  # if False, the activations come from a rule of thumb

    @property
    def peak(self) -> float:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.peak <= self.usable


class MemoryEstimate:
    """Estimates a run's memory without loading its weights.

    Args:
        model: A model from `skeleton`, whose tensors are fake.
        steps: The examples of the run's largest steps.
        settings: The run's settings, with `precision` resolved.
    """

    def __init__(
        self, model: Any, steps: list[list[ExampleArrays]], settings: TrainSettings, hardware: Hardware
    ) -> None:
        if objective_class(settings) is CustomLoss:  # a user's function must not be called with fake tensors
            stand_in = _entropy_loss if reads_entropy(settings.objective) else _plain_loss
            settings = settings.model_copy(update={"objective": stand_in})
        self.model = model
        self.settings = settings
        self.hardware = hardware
        with self._as_on_hardware():
            self.paths = expected_fast_paths(model)
        self._steps = [StepLoss(model, examples, settings, self.paths) for examples in steps]
        self._trained = [p for p in introspect.text_parameters(model).values() if p.requires_grad]
        matrices = muon_matrices(model) if settings.optimizer == "muon" else []
        # This leaves out the matrices of vision and audio towers, which get no gradient.
        self._muon_matrices = set(matrices).intersection(self._trained)
        # This process already holds the libraries and the data, as the run's will.
        self._process_bytes = resident_memory() + _LOADED_IN_A_RUN
        self._quantised = quantised_weights(model, settings.quantize)
        self._traces: dict[tuple[int, int, bool, bool], int | None] = {}
        self._weight_bytes = sum(self._quantised.get(p, p.nbytes) for p in model.parameters())
        # FSDP gathers the weights in half precision, so autocast makes no copies of them.
        if hardware.sharded and settings.precision in HALF_DTYPES:
            with compat.fake_tensor_mode():
                for parameter in self._trained:
                    parameter.data = parameter.data.to(HALF_DTYPES[settings.precision])

    @property
    def num_trained(self) -> int:
        return sum(parameter.numel() for parameter in self._trained)

    @property
    def held(self) -> float:
        """The bytes that the run takes however small its micro-batches are."""
        return sum(self._parts(0).values())

    @property
    def may_checkpoint(self) -> bool:
        """Whether activation checkpointing is left to the estimate."""
        is_unset = "activation_checkpointing" not in self.settings.model_fields_set
        return is_unset and self.hardware.is_gpu and introspect.can_checkpoint(self.model)

    def choose(self, shared_prefix: float = 0) -> MemoryPlan:
        """Returns the fastest plan that fits, or else the smallest. It never overrides a setting of the user's."""
        given = self.settings.activation_checkpointing
        plan = self._fit_tokens(given, shared_prefix)
        if not plan.fits and not given and self.may_checkpoint:
            return self._fit_tokens(True, shared_prefix)
        return plan

    def smallest(self) -> MemoryPlan:
        """Returns the plan that saves the most memory, whatever the user has set."""
        return self.plan(_MIN_GPU_TOKENS, introspect.can_checkpoint(self.model))

    def plan(self, max_tokens: int, checkpointing: bool) -> MemoryPlan:
        """Estimates the peak memory by tracing the largest micro-batch."""
        with self._as_on_hardware():
            token_bytes = memory.activation_bytes(self.model, training=True, checkpointing=checkpointing)
            vocab_size = introspect.text_config(self.model).vocab_size

            def rule_of_thumb(micro_batch: MicroBatch) -> float:
                head = min(_BYTES_PER_LOGIT * vocab_size * _num_targets(micro_batch), memory.HEAD_BYTES)
                return num_tokens(micro_batch) * token_bytes + head

            candidates: list[tuple[StepLoss, MicroBatch]] = []
            accumulates = False
            for step in self._steps:
                for share in ranks_micro_batches(step, max_tokens, self.hardware.ranks):
                    candidates += [(step, micro_batch) for micro_batch in share]
                    accumulates |= len(share) > 1
            step, largest = max(candidates, key=lambda candidate: rule_of_thumb(candidate[1]))
            largest_tokens = num_tokens(largest)
            key = largest_tokens, _num_targets(largest), checkpointing, accumulates
            if key not in self._traces:
                self._traces[key] = self._trace(step, largest, checkpointing=checkpointing, accumulates=accumulates)
        traced = self._traces[key]
        casts = 0 if self.hardware.sharded else _HALF_BYTES * self.num_trained
        activations = rule_of_thumb(largest) + casts if traced is None else traced
        parts = self._parts(activations)
        return MemoryPlan(max_tokens, checkpointing, parts, self.hardware.usable, largest_tokens, traced is not None)

    def _fit_tokens(self, checkpointing: bool, shared_prefix: float) -> MemoryPlan:
        if given := self.settings.micro_batch_tokens:
            return self.plan(given, checkpointing)
        token_bytes = memory.activation_bytes(self.model, training=True, checkpointing=checkpointing)
        if not self.hardware.is_gpu:
            return self.plan(memory.cpu_micro_batch_tokens(self.model, token_bytes, shared_prefix), checkpointing)
        # A trace takes seconds, so the search starts a little above the rule of thumb.
        guess = 2 * (self.hardware.usable - self.held) / token_bytes
        first_size = min(memory.power_of_two(max(guess, _MIN_GPU_TOKENS)), memory.MAX_GPU_TOKENS)
        plan = self.plan(first_size, checkpointing)
        while not plan.fits and plan.micro_batch_tokens > _MIN_GPU_TOKENS:
            activations = plan.parts["activations"]
            room_for_activations = plan.usable - plan.peak + activations
            share = room_for_activations / max(activations, 1)
            tokens = share * min(plan.largest_micro_batch, plan.micro_batch_tokens)
            plan = self.plan(memory.power_of_two(max(tokens, _MIN_GPU_TOKENS)), checkpointing)
        return plan

    def _trace(self, step: StepLoss, micro_batch: MicroBatch, *, checkpointing: bool, accumulates: bool) -> int | None:
        """Returns the peak bytes besides the gradients, or None if the model's code needs its tensors' values."""
        precision = self.settings.precision
        counter = MemoryCounter()
        for parameter in self._trained:
            parameter.grad = torch.empty_like(parameter) if accumulates else None

        def run() -> None:
            checkpointed = patches.activation_checkpointing(self.model, checkpointing)
            with checkpointed, step_context(self.model, precision), counter:
                with mixed_precision(precision, CPU):
                    loss = step(micro_batch, step.denominators).loss
                loss.backward()

        with torch.enable_grad(), switched({"cpu_matmuls": False}), compat.quiet_fake_tensors():
            if find_mismatch(run):
                return None
        if accumulates:  # the gradients existed before the trace, so it has not counted them
            return counter.peak
        return max(counter.peak - sum(p.nbytes for p in self._trained), 0)

    def _parts(self, activations: float) -> dict[str, float]:
        """Returns the bytes of each part of one rank's peak. Temporary buffers count as activations."""
        trained = self.num_trained
        shards = self.hardware.shards
        by_muon = sum(p.numel() for p in self._muon_matrices)
        optimizer = _ADAMW_BYTES * (trained - by_muon) + _MUON_MOMENTUM_BYTES * by_muon
        activations = max(activations, self._muon_update_bytes())
        if self.settings.optimizer == "adamw_8bit":
            optimizer = sum(map(_adamw_8bit_bytes, self._trained))
        elif not is_on("fused_adamw"):
            # The update makes a copy of the second moments.
            activations = max(activations, _FP32_BYTES * (trained - by_muon) / shards)
        # A quantised layer unpacks its weight for each matmul.
        activations += max((weight.nbytes for weight in self._quantised), default=0)
        if self.hardware.sharded:
            activations += self._gathered_bytes()
        held = {"weights": self._weight_bytes, "gradients": float(_FP32_BYTES * trained), "optimizer": optimizer}
        activations += _KERNEL_BUFFERS * (sum(held.values()) / shards + activations)
        parts = {name: size / shards for name, size in held.items()} | {"activations": activations}
        if not self.hardware.is_gpu:
            parts["process"] = self._process_bytes + _HEAP_SLACK * (self._process_bytes + sum(parts.values()))
        return parts

    def _muon_update_bytes(self) -> int:
        """Returns the most that Muon holds while it updates one weight. The activations are gone by then."""
        per_value = _MUON_BYTES_ON_GPU if self.hardware.is_gpu else _MUON_BYTES_ON_CPU
        gathered = _MUON_GATHERED_BYTES if self.hardware.sharded else 0
        sizes = (per_value * p.shape[-2:].numel() + gathered * p.numel() for p in self._muon_matrices)
        return max(sizes, default=0)

    def _gathered_bytes(self) -> int:
        """Returns the bytes that FSDP holds unsharded at once: two of its units, and all weights that are in no unit.

        Each weight is gathered in the run's precision. A trained weight also has a gradient in that precision, and a
        copy of the gradient in fp32 for the reduction.
        """
        ends = fsdp.separately_sharded_layers(introspect.transformer_of(self.model))
        units = [set(unit.parameters()) for unit in (*introspect.layers_of(self.model), *ends)]
        itemsize = _FP32_BYTES if self.settings.precision == "fp32" else _HALF_BYTES

        def size(weights: set[torch.nn.Parameter]) -> int:
            values = sum(p.numel() for p in weights)
            trained_values = sum(p.numel() for p in weights if p.requires_grad)
            return itemsize * values + (itemsize + _FP32_BYTES) * trained_values

        two_largest = sorted(map(size, units))[-2:]
        outside_units = set(self.model.parameters()).difference(*units)
        return sum(two_largest) + size(outside_units)

    def _as_on_hardware(self) -> AbstractContextManager[None]:
        if not self.hardware.is_gpu:
            return nullcontext()
        return like_a_gpu(has_flash=self.hardware.has_flash, keeps_scores=self.hardware.keeps_scores)


def _adamw_8bit_bytes(weight: torch.Tensor) -> float:
    per_value = _ADAMW_BYTES if weight.numel() < _MIN_8BIT_SIZE else _ADAMW_8BIT_BYTES
    return weight.numel() * per_value


def _plain_loss(targets: LossTargets) -> torch.Tensor:
    return -targets.weights * targets.logprobs


def _entropy_loss(targets: LossTargets) -> torch.Tensor:
    return _plain_loss(targets) - targets.entropy


def ranks_micro_batches(step: StepLoss, max_tokens: int, ranks: int) -> list[list[MicroBatch]]:
    """Returns the micro-batches of each rank."""
    return [step.micro_batches(max_tokens, step.groups_of_rank(rank, ranks)) for rank in range(ranks)]


def num_tokens(micro_batch: MicroBatch) -> int:
    """Counts the tokens that the model computes, with padding and sources."""
    source_tokens = sum(batch.sources.tokens.size for batch in micro_batch if batch.sources)
    return source_tokens + sum(batch.tokens.size for batch in micro_batch)


def _num_targets(micro_batch: MicroBatch) -> int:
    return sum(len(batch.targets.target) for batch in micro_batch)

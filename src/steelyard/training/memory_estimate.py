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
# A trace does not see the buffers inside a kernel, which this share of the peak stands for.
_KERNEL_BUFFERS = 0.03
# On a CPU, the command lets the allocator keep this share of the peak in freed blocks.
_HEAP_SLACK = 0.1
_LOADED_IN_A_RUN = 60e6  # bytes of the kernels' code and buffers, and of the libraries that draw the report
# Muon's temporary copies, for each value of the matrix that it is updating. A CPU also widens the operands.
_MUON_BYTES_ON_GPU = 14
_MUON_BYTES_ON_CPU = 28


@dataclass(frozen=True)
class Hardware:
    """What each rank of a run has."""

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
    """The peak memory of one rank under two settings."""

    micro_batch_tokens: int
    activation_checkpointing: bool
    parts: dict[str, float]  # bytes of weights, gradients, optimizer, activations, and on a CPU the process
    usable: float
    largest_micro_batch: int  # in tokens; a single row may exceed `micro_batch_tokens`
    is_traced: bool  # or else the activations are a rule of thumb

    @property
    def peak(self) -> float:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.peak <= self.usable


class MemoryEstimate:
    """Estimates for a model from `skeleton`, the examples of a run's largest steps, and a resolved `precision`."""

    def __init__(
        self, model: Any, steps: list[list[ExampleArrays]], settings: TrainSettings, hardware: Hardware
    ) -> None:
        if objective_class(settings) is CustomLoss:  # a user's function is not to meet fake tensors
            stand_in = _entropy_loss if reads_entropy(settings.objective) else _plain_loss
            settings = settings.model_copy(update={"objective": stand_in})
        self.model, self.settings, self.hardware = model, settings, hardware
        with self._as_on_hardware():
            self.paths = expected_fast_paths(model)
        self._steps = [StepLoss(model, examples, settings, self.paths) for examples in steps]
        self._trained = [p for p in introspect.text_parameters(model).values() if p.requires_grad]
        matrices = muon_matrices(model) if settings.optimizer == "muon" else []
        self._muon_matrices = set(matrices).intersection(self._trained)  # less those of towers, which get no gradient
        self._process_bytes = resident_memory() + _LOADED_IN_A_RUN  # a plan has the libraries and the data too
        self._quantised = quantised_weights(model, settings.quantize)
        self._traces: dict[tuple[int, int, bool, bool], int | None] = {}
        self._weight_bytes = sum(self._quantised.get(p, p.nbytes) for p in model.parameters())
        if hardware.sharded and settings.precision in HALF_DTYPES:  # FSDP gathers them so, and autocast copies none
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
        """Returns the fastest plan that fits, or else the smallest. What the settings give stays as it is."""
        given = self.settings.activation_checkpointing
        plan = self._fit_tokens(given, shared_prefix)
        if not plan.fits and not given and self.may_checkpoint:
            return self._fit_tokens(True, shared_prefix)
        return plan

    def smallest(self) -> MemoryPlan:
        """Returns the plan that saves the most memory, whatever the settings give."""
        return self.plan(_MIN_GPU_TOKENS, introspect.can_checkpoint(self.model))

    def plan(self, max_tokens: int, checkpointing: bool) -> MemoryPlan:
        with self._as_on_hardware():
            token_bytes = memory.activation_bytes(self.model, training=True, checkpointing=checkpointing)
            vocab_size = introspect.text_config(self.model).vocab_size

            def rule_of_thumb(micro_batch: MicroBatch) -> float:
                head = min(10 * vocab_size * _num_targets(micro_batch), memory.HEAD_BYTES)
                return num_tokens(micro_batch) * token_bytes + head

            ranks = self.hardware.ranks
            shares = [(step, share) for step in self._steps for share in ranks_micro_batches(step, max_tokens, ranks)]
            candidates = [(step, micro_batch) for step, share in shares for micro_batch in share]
            step, largest = max(candidates, key=lambda candidate: rule_of_thumb(candidate[1]))
            accumulates = any(len(share) > 1 for _, share in shares)
            key = num_tokens(largest), _num_targets(largest), checkpointing, accumulates
            if key not in self._traces:
                self._traces[key] = self._trace(step, largest, checkpointing=checkpointing, accumulates=accumulates)
        traced = self._traces[key]
        casts = 0 if self.hardware.sharded else 2 * self.num_trained
        activations = rule_of_thumb(largest) + casts if traced is None else traced
        parts = self._parts(activations)
        return MemoryPlan(max_tokens, checkpointing, parts, self.hardware.usable, key[0], traced is not None)

    def _fit_tokens(self, checkpointing: bool, shared_prefix: float) -> MemoryPlan:
        if given := self.settings.micro_batch_tokens:
            return self.plan(given, checkpointing)
        token_bytes = memory.activation_bytes(self.model, training=True, checkpointing=checkpointing)
        if not self.hardware.is_gpu:
            return self.plan(memory.cpu_micro_batch_tokens(self.model, token_bytes, shared_prefix), checkpointing)
        # A trace takes seconds, so the search starts a little above the rule of thumb.
        guess = 2 * (self.hardware.usable - self.held) / token_bytes
        plan = self.plan(min(memory.power_of_two(max(guess, _MIN_GPU_TOKENS)), memory.MAX_GPU_TOKENS), checkpointing)
        while not plan.fits and plan.micro_batch_tokens > _MIN_GPU_TOKENS:
            activations = plan.parts["activations"]
            share = (plan.usable - plan.peak + activations) / max(activations, 1)
            tokens = share * min(plan.largest_micro_batch, plan.micro_batch_tokens)
            plan = self.plan(memory.power_of_two(max(tokens, _MIN_GPU_TOKENS)), checkpointing)
        return plan

    def _trace(self, step: StepLoss, micro_batch: MicroBatch, *, checkpointing: bool, accumulates: bool) -> int | None:
        """Returns the peak bytes besides the gradients, or None if the model's code needs its tensors' values."""
        precision, counter = self.settings.precision, MemoryCounter()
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
        return counter.peak if accumulates else max(counter.peak - sum(p.nbytes for p in self._trained), 0)

    def _parts(self, activations: float) -> dict[str, float]:
        trained, shards = self.num_trained, self.hardware.shards
        by_muon = sum(p.numel() for p in self._muon_matrices)
        optimizer = 8.0 * (trained - by_muon) + 4.0 * by_muon
        activations = max(activations, self._muon_update_bytes())
        if self.settings.optimizer == "adamw_8bit":  # bitsandbytes keeps small tensors' moments in fp32
            optimizer = sum(p.numel() * (8 if p.numel() < 4096 else 2.04) for p in self._trained)
        elif not is_on("fused_adamw"):
            # The update makes a copy of the second moments.
            activations = max(activations, 4 * (trained - by_muon) / shards)
        # A quantised layer unpacks its weight for each matmul.
        activations += max((weight.nbytes for weight in self._quantised), default=0)
        if self.hardware.sharded:
            activations += self._gathered_bytes()
        held = {"weights": self._weight_bytes, "gradients": 4.0 * trained, "optimizer": optimizer}
        activations += _KERNEL_BUFFERS * (sum(held.values()) / shards + activations)
        parts = {name: size / shards for name, size in held.items()} | {"activations": activations}
        if not self.hardware.is_gpu:
            parts["process"] = self._process_bytes + _HEAP_SLACK * (self._process_bytes + sum(parts.values()))
        return parts

    def _muon_update_bytes(self) -> int:
        """Returns the most that Muon holds while it updates one weight. The activations are gone by then."""
        per_value = _MUON_BYTES_ON_GPU if self.hardware.is_gpu else _MUON_BYTES_ON_CPU
        gathered = 12 if self.hardware.sharded else 0  # the weight, its gradient and its momentum
        sizes = (per_value * p.shape[-2:].numel() + gathered * p.numel() for p in self._muon_matrices)
        return max(sizes, default=0)

    def _gathered_bytes(self) -> int:
        """Returns what FSDP holds whole at once: two of its units, and all weights that are in none.

        Each is gathered in the run's precision. A trained one has a gradient in that, and a copy in fp32 to reduce.
        """
        ends = fsdp.separable_ends(introspect.transformer_of(self.model))
        units = [{*unit.parameters()} for unit in (*introspect.layers_of(self.model), *ends)]
        itemsize = 4 if self.settings.precision == "fp32" else 2

        def size(weights: Iterable[torch.Tensor]) -> int:
            return sum(p.numel() * (itemsize + (itemsize + 4) * p.requires_grad) for p in weights)

        return sum(sorted(map(size, units))[-2:]) + size(set(self.model.parameters()).difference(*units))

    def _as_on_hardware(self) -> AbstractContextManager[None]:
        if not self.hardware.is_gpu:
            return nullcontext()
        return like_a_gpu(has_flash=self.hardware.has_flash, keeps_scores=self.hardware.keeps_scores)


def _plain_loss(targets: LossTargets) -> torch.Tensor:
    return -targets.weights * targets.logprobs


def _entropy_loss(targets: LossTargets) -> torch.Tensor:
    return _plain_loss(targets) - targets.entropy


def ranks_micro_batches(step: StepLoss, max_tokens: int, ranks: int) -> list[list[MicroBatch]]:
    """Returns the micro-batches of each rank."""
    return [step.micro_batches(max_tokens, step.groups_of_rank(rank, ranks)) for rank in range(ranks)]


def num_tokens(micro_batch: MicroBatch) -> int:
    """Counts the tokens that the model computes, with padding and sources."""
    return sum(batch.tokens.size + (batch.sources.tokens.size if batch.sources else 0) for batch in micro_batch)


def _num_targets(micro_batch: MicroBatch) -> int:
    return sum(len(batch.targets.target) for batch in micro_batch)

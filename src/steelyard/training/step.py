"""One optimizer step: gradient accumulation over micro-batches, the all-reduce, clipping, and the update."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from steelyard import compat
from steelyard.batching.micro_batches import computed_tokens
from steelyard.device_memory import is_out_of_memory, trim_cache
from steelyard.devices import input_device, mixed_precision, seed_torch
from steelyard.distributed import fsdp
from steelyard.distributed.ddp import GradientReducer
from steelyard.distributed.process_group import ALONE, Ranks
from steelyard.errors import SteelyardError
from steelyard.example import Floats
from steelyard.logging import warn
from steelyard.losses.step import MicroBatch, StepLoss, dummy_loss, example_indices, num_dummy_micro_batches, targets_of
from steelyard.losses.terms import token_losses
from steelyard.losses.token_selection import with_kept_tokens
from steelyard.model import introspect
from steelyard.model.forward.fast_paths import faster_ops
from steelyard.model.memory import retry_out_of_memory
from steelyard.model.patches import activation_checkpointing
from steelyard.settings.fast_paths import is_on
from steelyard.settings.training import TrainSettings
from steelyard.training.data.reference import score_examples
from steelyard.training.data.step_provider import StepData
from steelyard.training.optim import build_optimizer

_FIRST_FP16_SCALE = 2.0**16
_STEPS_TO_DOUBLE_SCALE = 2000
_CLIP_EPSILON = 1e-6  # as in torch's clip_grad_norm_


class DoesNotFit(SteelyardError):
    """A step ran out of memory before it changed the model or the optimizer."""


@dataclass(frozen=True)
class StepResult:
    """The results of a step, summed over all ranks."""

    loss: float
    grad_norm: float  # before clipping
    example_losses: Floats  # [examples, 2]: sum(|w| * l) over positive tokens, and over negative ones
    metrics: dict[str, float]  # the objective's own metrics

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


@dataclass
class StepState:
    """The micro-batch size and the fp16 loss scale, which change during a run. A checkpoint keeps them by name."""

    micro_batch_tokens: int
    loss_scale: float  # above 1 only in fp16
    steps_at_scale: int = 0


@dataclass
class _Accumulated:
    """One rank's micro-batches, with the detached outputs of those that have run."""

    micro_batches: list[MicroBatch] = field(default_factory=list)
    losses: list[Tensor] = field(default_factory=list)
    log_odds: list[Tensor] = field(default_factory=list)
    anchor_kls: list[Tensor] = field(default_factory=list)


class TrainStep:
    """Runs optimizer steps, and owns the optimizer. `settings` must be resolved.

    Attributes:
        patches: Undoes DDP, and the activation checkpointing that a step may turn on. Close it when the run ends.
    """

    def __init__(self, model: nn.Module, ranks: Ranks, settings: TrainSettings) -> None:
        assert settings.micro_batch_tokens is not None
        self.model = model
        self.ranks = ranks
        self.settings = settings
        self.device = input_device(model)
        self.sharded = fsdp.is_sharded(model)
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        loss_scale = _FIRST_FP16_SCALE if settings.precision == "fp16" else 1.0
        self.state = StepState(settings.micro_batch_tokens, loss_scale)
        self.optimizer = build_optimizer(model, settings, fused=has_fused_optimizer(self.device, settings))
        self.optimizer.zero_grad()
        self.patches = ExitStack()
        self.reducer: GradientReducer | None = None
        if ranks.size > 1 and not self.sharded:
            self.reducer = GradientReducer(self.parameters, ranks)
            self.patches.callback(self.reducer.close)
        # Reentrant checkpointing may give DDP a gradient twice, so the all-reduce must then wait for the backward pass.
        self._overlaps = not compat.checkpoints_reentrantly(model)
        self._zero_grad = (self.reducer or self.optimizer).zero_grad

    def with_kept_tokens(self, data: StepData) -> StepData:
        """Applies `keep_tokens`, which takes a forward pass over the step."""
        if self.settings.keep_tokens == 1:
            return data
        score = partial(score_examples, self.model, settings=self.settings, ranks=self.ranks)
        return data._replace(examples=with_kept_tokens(data.examples, self.settings.keep_tokens, score, ALONE))

    def __call__(self, number: int, data: StepData, lr: float) -> StepResult:
        """Runs step `number`. The model is updated only if the loss and the gradient are finite."""
        self.ranks.meet()  # the step's collectives wait no longer than rank_timeout, so all ranks begin it together
        step_loss = StepLoss(self.model, data.examples, self.settings, precision=self.settings.precision)
        step_loss.measure(partial(score_examples, self.model, settings=self.settings, ranks=self.ranks))
        while True:
            accumulated = self._accumulate_within_memory(number, step_loss, data)
            if self.reducer and not self.reducer.finish():
                continue  # another rank ran out of memory
            gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
            grad_norm = fsdp.full_tensor(nn.utils.get_total_norm(gradients))
            result = self._reduce(step_loss, accumulated, grad_norm)
            overflowed = self.state.loss_scale > 1 and math.isfinite(result.loss) and not result.is_finite
            if not overflowed:
                break
            # Unlike GradScaler, which skips such a step, this runs it again with half the scale.
            self.state.loss_scale /= 2
            self.state.steps_at_scale = 0
        if result.is_finite:
            self._update(gradients, result.grad_norm, lr)
        if not self.reducer:  # under DDP the gradients stay in the reducer's buckets
            self.optimizer.zero_grad()
        return result

    def check_weights(self) -> None:
        """Raises if a weight is not finite. The next step would notice that, but there may be no next step."""
        local_shards = [fsdp.local_shard(parameter.detach()) for parameter in self.parameters]
        shards = [shard for shard in local_shards if shard.numel()]
        if self.ranks.any(not nn.utils.get_total_norm(shards, math.inf).isfinite()):
            raise SteelyardError("The weights are no longer finite, so they are not saved. Lower lr or weight_decay.")

    def _accumulate_within_memory(self, number: int, step_loss: StepLoss, data: StepData) -> _Accumulated:
        """Computes this rank's share of the gradient, with smaller micro-batches whenever memory runs out."""
        groups = step_loss.groups_of_rank(self.ranks.rank, self.ranks.size)
        accumulated = _Accumulated()

        def attempt() -> None:
            nonlocal accumulated
            self._zero_grad()
            # Dropout is a function of the seed, the step and the rank, so no random state has to be kept.
            seed_torch((self.settings.seed, number, self.ranks.rank), self.device)
            accumulated = _Accumulated(step_loss.micro_batches(self.state.micro_batch_tokens, groups))
            self._accumulate(step_loss, accumulated)

        def shrink() -> None:
            if self.reducer and self.reducer.is_started:  # the other ranks are waiting for this one's gradients
                self.reducer.finish(failed=True)
            not_run = accumulated.micro_batches[len(accumulated.losses) :]
            failed = example_indices(not_run[0]) if not_run else []
            is_one_group = any(set(failed) <= {example.example_index for example in group} for group in groups)
            could_checkpoint = introspect.can_checkpoint(self.model) and not introspect.is_checkpointed(self.model)
            remedy = "set activation_checkpointing, lora or quantize" if could_checkpoint else "set lora or quantize"
            if failed and (is_one_group or self.state.micro_batch_tokens == 1):
                problem = f"Step {number}: {data.place(failed[0])} does not fit in memory by itself"
                if self.sharded or not could_checkpoint:
                    raise DoesNotFit(f"{problem}. Lower max_length, or {remedy}.")
                self.patches.enter_context(activation_checkpointing(self.model, True))
                warn(f"{problem}, so activation checkpointing is now on.")
                return
            if self.sharded or not failed:  # under FSDP the other ranks are already inside a collective
                raise DoesNotFit(f"Step {number} ran out of memory. Lower micro_batch_tokens and resume, or {remedy}.")
            tokens = computed_tokens([step_loss.shifted[index] for index in failed], step_loss.paths.packing)
            self.state.micro_batch_tokens = max(min(self.state.micro_batch_tokens, tokens) // 2, 1)
            warn(f"Step {number} ran out of memory, so micro_batch_tokens is now {self.state.micro_batch_tokens:,}.")

        retry_out_of_memory(attempt, shrink, self.device)
        return accumulated

    def _accumulate(self, step_loss: StepLoss, accumulated: _Accumulated) -> None:
        """Runs the forward and backward pass of each micro-batch."""
        precision = self.settings.precision
        # DDP and FSDP average the gradients, and the ranks' losses are meant to add up.
        scale = self.state.loss_scale * self.ranks.size
        num_dummy = num_dummy_micro_batches(accumulated.micro_batches, self.ranks) if self.sharded else 0
        with step_context(self.model, precision):
            for micro_batch in accumulated.micro_batches:
                with mixed_precision(precision, self.device):
                    loss, log_odds, anchor_kl = step_loss(micro_batch, step_loss.denominators)
                if self.reducer and self._overlaps and micro_batch is accumulated.micro_batches[-1]:
                    self.reducer.start()
                (loss * scale).backward()
                accumulated.losses.append(loss.detach())
                accumulated.log_odds.append(log_odds)
                accumulated.anchor_kls.append(anchor_kl)
                trim_cache(self.device)
            for _ in range(num_dummy):
                with mixed_precision(precision, self.device):
                    loss = dummy_loss(self.model)
                loss.backward()

    def _reduce(self, step_loss: StepLoss, accumulated: _Accumulated, grad_norm: Tensor) -> StepResult:
        """Computes the step's results on the host, and sums them over the ranks."""
        example_losses = np.zeros((len(step_loss.shifted), 2))
        if accumulated.micro_batches:
            norm, loss, anchor_kl, log_odds = _to_host(grad_norm, accumulated)
            targets = targets_of(batch for micro_batch in accumulated.micro_batches for batch in micro_batch)
            with np.errstate(invalid="ignore"):
                losses = np.abs(targets.weight) * token_losses(log_odds, targets.weight)
                column = (targets.weight < 0).astype(int)  # 0 for a positive token, 1 for a negative one
                np.add.at(example_losses, (targets.example_index, column), losses)
        else:
            norm = float(grad_norm)
            loss = anchor_kl = 0.0
            log_odds = np.zeros(0)
        metrics = step_loss.metrics(accumulated.micro_batches, log_odds, anchor_kl, step_loss.denominators)
        # One all-reduce serves the loss, the metrics and the examples' losses.
        sums = self.ranks.all_reduce(np.concatenate([[loss, *metrics.values()], example_losses.ravel()]))
        scalars, example_sums = np.split(sums, [1 + len(metrics)])
        loss, *metric_sums = scalars.tolist()
        metrics = dict(zip(metrics, metric_sums, strict=True))
        return StepResult(loss, float(norm) / self.state.loss_scale, example_sums.reshape(-1, 2), metrics)

    def _update(self, gradients: list[Tensor], grad_norm: float, lr: float) -> None:
        """Unscales and clips the gradients, and steps the optimizer."""
        state = self.state
        max_norm = self.settings.max_grad_norm
        clip = max_norm / (grad_norm + _CLIP_EPSILON) if 0 < max_norm < grad_norm else 1.0
        factor = clip / state.loss_scale
        if factor != 1:
            compat.scale_in_place(gradients, factor)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        try:
            self.optimizer.step()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if self.sharded:
                remedy = "use more GPUs"
            elif self.settings.optimizer == "adamw_8bit":
                remedy = "use a smaller model"
            else:
                remedy = "set optimizer to adamw_8bit"
            raise SteelyardError(f"The optimizer does not fit in memory. Set lora, or {remedy}.") from None
        state.steps_at_scale += 1
        if self.settings.precision == "fp16" and state.steps_at_scale >= _STEPS_TO_DOUBLE_SCALE:
            state.loss_scale *= 2
            state.steps_at_scale = 0


def has_fused_optimizer(device: torch.device, settings: TrainSettings) -> bool:
    return settings.optimizer != "adamw_8bit" and device.type in ("cpu", "cuda") and is_on("fused_adamw")


@contextmanager
def step_context(model: nn.Module, precision: str) -> Iterator[None]:
    """Wraps all forward and backward passes of one step."""
    # autocast keeps its casts of the weights until its outermost context ends, so one set serves the whole step.
    # That cannot be used if the weights are sharded, or if a checkpointed layer may cast them without gradients.
    keeps_casts = precision != "fp32" and not fsdp.is_sharded(model) and not introspect.is_checkpointed(model)
    outermost = torch.autocast(input_device(model).type, enabled=False) if keeps_casts else nullcontext()
    with faster_ops(model, precision), outermost:
        yield


def _to_host(grad_norm: Tensor, accumulated: _Accumulated) -> tuple[float, float, float, Floats]:
    """Returns the gradient norm, the loss, `anchor_kl` and the log-odds. It is the step's only wait for the device."""
    loss = torch.stack(accumulated.losses).sum()
    scalars = torch.stack([grad_norm.to(loss), loss, torch.cat(accumulated.anchor_kls).sum().to(loss)])
    values = torch.cat([scalars, *accumulated.log_odds]).cpu().double().numpy()
    return values[0], values[1], values[2], values[3:]

"""One optimizer step."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from steelyard import compat
from steelyard.batching.micro_batches import computed_tokens
from steelyard.batching.targets import Floats
from steelyard.devices import input_device, is_out_of_memory, mixed_precision, seed_torch
from steelyard.distributed import fsdp
from steelyard.distributed.process_group import Ranks
from steelyard.errors import SteelyardError
from steelyard.example import Example
from steelyard.logging import warn
from steelyard.losses.step import MicroBatch, StepLoss, example_losses, idle_loss
from steelyard.model import introspect
from steelyard.model.fast_paths import fast_forwards
from steelyard.model.kernels.cpu_embeddings import sparse_gradients
from steelyard.model.quantisation import bitsandbytes_for
from steelyard.settings.training import TrainSettings

_FIRST_FP16_SCALE, _STEPS_TO_DOUBLE_SCALE = 2.0**16, 2000
_SAVERS = "set activation_checkpointing, lora or quantize"


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float  # before clipping
    applied: bool
    example_losses: Floats  # [examples, 2]: sum(|w| * l) over positive tokens, and over negative ones

    @property
    def suspects(self) -> list[int]:
        """The examples whose loss is not finite; all of them, if the fault is in the gradient alone."""
        faulty = ~np.isfinite(self.example_losses).all(axis=1)
        return np.flatnonzero(faulty | ~faulty.any()).tolist()


@dataclass
class Adjustments:
    """What a run has learnt about its machine and its gradients."""

    micro_batch_tokens: int
    loss_scale: float  # above 1 only in fp16
    steps_at_scale: int = 0


class _TooLarge(Exception):
    def __init__(self, part: MicroBatch) -> None:
        self.owners = sorted({int(owner) for batch in part for owner in batch.targets.example_index})


class TrainStep:
    """Owns the optimizer. `settings` are resolved: none is left to be chosen."""

    def __init__(self, model: nn.Module, ranks: Ranks, settings: TrainSettings) -> None:
        assert settings.micro_batch_tokens is not None
        self.model, self.ranks, self.settings = model, ranks, settings
        self.device, self.sharded = input_device(model), fsdp.is_sharded(model)
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.adjustments = Adjustments(
            settings.micro_batch_tokens, _FIRST_FP16_SCALE if settings.precision == "fp16" else 1.0
        )
        groups = [
            {"params": [p for p in self.parameters if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in self.parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]
        betas = (settings.adam_beta1, settings.adam_beta2)
        if settings.optimizer == "adamw_8bit":
            self.optimizer = bitsandbytes_for("optimizer adamw_8bit").optim.AdamW8bit(groups, betas=betas)
        else:
            self.optimizer = torch.optim.AdamW(groups, betas=betas, fused=self.device.type in ("cpu", "cuda"))
        self.optimizer.zero_grad()

    def step(self, number: int, examples: Sequence[Example], lr: float, place: Callable[[int], str]) -> StepResult:
        """Updates the model, unless the loss or the gradient is not finite. `place` names an example by its index."""
        step_loss, state = StepLoss(self.model, examples, self.settings), self.adjustments
        while True:
            parts, results = self._accumulate_within_memory(number, step_loss, place)
            if not self.sharded:
                self.ranks.sum_gradients(self.parameters)
            gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
            norm = fsdp.full_tensor(nn.utils.get_total_norm(gradients))
            own = torch.cat([norm.to(results)[None], results]).cpu().double().numpy()  # the step's one wait
            sums = self.ranks.all_reduce(np.append(example_losses(parts, own[2:], len(examples)), own[1]))
            loss, grad_norm = float(sums[-1]), float(own[0]) / state.loss_scale
            if math.isfinite(grad_norm) or not math.isfinite(loss) or state.loss_scale <= 1:
                break
            # fp16's loss scale was too high. The step is done again with half of it, and not skipped.
            state.loss_scale, state.steps_at_scale = state.loss_scale / 2, 0
        if applied := math.isfinite(loss) and math.isfinite(grad_norm):
            self._update(gradients, grad_norm, lr)
        self.optimizer.zero_grad()
        return StepResult(loss, grad_norm, applied, sums[:-1].reshape(-1, 2))

    def check_weights(self) -> None:
        """A finite gradient can still make a weight overflow. The next step would show that, but the last has none."""
        largest = nn.utils.get_total_norm([parameter.detach() for parameter in self.parameters], math.inf)
        if not fsdp.full_tensor(largest).isfinite():
            raise SteelyardError("The weights are no longer finite, so they are not saved. Lower lr or weight_decay.")

    def _update(self, gradients: list[Tensor], grad_norm: float, lr: float) -> None:
        state, most = self.adjustments, self.settings.max_grad_norm
        if (factor := (most / (grad_norm + 1e-6) if 0 < most < grad_norm else 1.0) / state.loss_scale) != 1:
            compat.scale_in_place(gradients, factor)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        try:
            self.optimizer.step()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise SteelyardError(
                "The optimizer does not fit in memory. Set lora, or optimizer to adamw_8bit."
            ) from None
        state.steps_at_scale += 1
        if self.settings.precision == "fp16" and state.steps_at_scale >= _STEPS_TO_DOUBLE_SCALE:
            state.loss_scale, state.steps_at_scale = state.loss_scale * 2, 0

    def _accumulate_within_memory(
        self, number: int, step_loss: StepLoss, place: Callable[[int], str]
    ) -> tuple[list[MicroBatch], Tensor]:
        """This process's share of the gradient. No other process is involved, unless the model is sharded."""
        groups, state = step_loss.shares(self.ranks.size)[self.ranks.rank], self.adjustments
        while True:
            self.optimizer.zero_grad()
            # Dropout is a function of the seed, the step and the rank, so no random state has to be kept.
            seed_torch((self.settings.seed, number, self.ranks.rank), self.device)
            parts = step_loss.parts(state.micro_batch_tokens, groups)
            try:
                return parts, self._accumulate(step_loss, parts)
            except _TooLarge as failure:
                owners = failure.owners
            if state.micro_batch_tokens == 1 or any(
                set(owners) <= {row.example_index for row in group} for group in groups
            ):
                raise SteelyardError(
                    f"Step {number}: {place(owners[0])} does not fit in memory by itself. "
                    f"Lower max_length, or {_SAVERS}."
                )
            if self.sharded:  # the others are inside a collective, which cannot be taken back
                raise SteelyardError(
                    f"Step {number} ran out of memory. Lower micro_batch_tokens and resume, or {_SAVERS}."
                )
            tokens = computed_tokens([step_loss.rows[owner] for owner in owners], step_loss.paths.packing)
            state.micro_batch_tokens = max(min(state.micro_batch_tokens, tokens) // 2, 1)
            warn(f"Step {number} ran out of memory, so micro_batch_tokens is now {state.micro_batch_tokens:,}.")

    def _accumulate(self, step_loss: StepLoss, parts: list[MicroBatch]) -> Tensor:
        """Adds up the gradient. Returns the loss, followed by the log-odds of every read."""
        precision, losses, log_odds = self.settings.precision, [], []
        # FSDP averages its gradients, and needs as many passes from each process as from any other.
        scale = self.adjustments.loss_scale * (self.ranks.size if self.sharded else 1)
        passes = self.ranks.all_gather([len(part) for part in parts]) if self.sharded else []
        if any(count > 1 for own in passes for count in own):
            raise SteelyardError(
                "parallel: fsdp cannot contrast answers that this model has to read one by one. Use ddp."
            )
        idle = max(map(len, passes), default=len(parts)) - len(parts)
        # autocast keeps its casts of the weights until its outermost context ends, so one set serves every part.
        # Sharded weights must not stay whole, and a checkpointed layer may cast them without gradients.
        keeps_casts = precision != "fp32" and not self.sharded and not introspect.is_checkpointed(self.model)
        outermost = torch.autocast(self.device.type, enabled=False) if keeps_casts else nullcontext()
        with fast_forwards(self.model, precision), outermost:
            for part in [*parts, *[[]] * idle]:
                try:
                    with sparse_gradients(self.model):
                        with mixed_precision(precision, self.device):
                            loss, odds = step_loss(part, step_loss.totals) if part else (idle_loss(self.model), None)
                        (loss * scale).backward()
                except (RuntimeError, MemoryError) as error:
                    if not part or not is_out_of_memory(error):
                        raise
                    raise _TooLarge(part) from None
                losses.append(loss.detach())
                log_odds += [] if odds is None else [odds]
        total = torch.stack(losses).sum() if losses else torch.zeros((), device=self.device)
        return torch.cat([total[None], *log_odds])

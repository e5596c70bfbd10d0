"""One optimizer step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from steelyard.batching.micro_batches import micro_batches
from steelyard.batching.reads import Floats, Reads, Shifted, summed_weight
from steelyard.example import Example
from steelyard.model.devices import input_device, mixed_precision
from steelyard.model.products import fastest_products
from steelyard.model.quantisation import bitsandbytes_for
from steelyard.model.selfcheck import route_for
from steelyard.objective import batch_loss, shifted_rows, token_losses
from steelyard.settings.groups import TrainSettings


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float  # before clipping
    applied: bool
    example_losses: Floats  # each example's sum(|w| * l); empty unless asked for


class Stepper:
    """Owns the optimizer. `settings` are resolved: none is left to be chosen."""

    def __init__(self, model: nn.Module, accelerator: Accelerator, settings: TrainSettings) -> None:
        self.model, self.accelerator, self.settings = model, accelerator, settings
        self.device, self.route = input_device(model), route_for(model)
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=settings.precision == "fp16")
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

    def step(self, examples: Sequence[Example], lr: float, *, by_example: bool = False) -> StepResult:
        """Updates the model, unless the loss or the gradient is not finite."""
        rows = shifted_rows(self.model, examples, self.route)
        while True:
            summed, details = self._accumulate(rows)
            self.scaler.unscale_(self.optimizer)
            norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
            loss, grad_norm = torch.stack([summed, norm.to(summed)]).tolist()  # the step's one wait for the device
            if applied := math.isfinite(loss) and math.isfinite(grad_norm):
                if 0 < self.settings.max_grad_norm < grad_norm:
                    nn.utils.clip_grads_with_norm_(self.parameters, self.settings.max_grad_norm, norm)
                for group in self.optimizer.param_groups:
                    group["lr"] = lr
                self.optimizer.step()
            scale = 0.0 if applied or not self.scaler.is_enabled() else self.scaler.get_scale()
            self.scaler.update(scale / 2 if scale else None)
            self.optimizer.zero_grad()
            # Where fp16's loss scale was too high, the step is done again with half of it, and not skipped.
            if scale <= 1 or not math.isfinite(loss):
                break

        example_losses = np.zeros(len(examples) * by_example)
        for reads, log_odds in details if by_example else ():
            weighted = np.abs(reads.weight) * token_losses(log_odds.cpu().numpy(), reads.weight)
            np.add.at(example_losses, reads.owner, weighted)
        return StepResult(loss, grad_norm, applied, example_losses)

    def _accumulate(self, rows: Sequence[Shifted]) -> tuple[Tensor, list[tuple[Reads, Tensor]]]:
        """Adds up the gradient. Returns the loss, and each micro-batch's reads with their log-odds."""
        settings, losses, details = self.settings, [], []
        # One denominator for the whole step: micro-batches only split the sum.
        total_weight = summed_weight(rows)
        denominator = total_weight if settings.divide_by == "weight" else sum(len(row.target) for row in rows)
        for batch in micro_batches(rows, self.route.packing, settings.micro_batch_tokens or math.inf):
            with fastest_products(settings.precision, self.device):
                with mixed_precision(settings.precision, self.device):
                    part = batch_loss(self.model, batch, self.route, total_weight, denominator)
                self.accelerator.backward(self.scaler.scale(part.loss))
            losses.append(part.loss.detach())
            details.append((batch.reads, part.log_odds))
        return torch.stack(losses).sum(), details

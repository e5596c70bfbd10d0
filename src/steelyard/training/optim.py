"""The optimizer, and the learning rate as a pure function of the step."""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from steelyard.devices import has_cpu_kernels
from steelyard.distributed import fsdp
from steelyard.errors import SteelyardError
from steelyard.logging import warn
from steelyard.model import introspect
from steelyard.model.kernels.cpu_matmuls import fast_matmuls
from steelyard.model.loading.quantisation import bitsandbytes_for
from steelyard.settings.fast_paths import is_on
from steelyard.settings.training import LoopSettings

_MOMENTUM = "momentum_buffer"  # torch's name for Muon's only state
_WSD_PARTS = 5  # the schedule wsd decays over the last of this many equal parts of the run


def learning_rate(step: int, total_steps: int, settings: LoopSettings) -> float:
    """Returns the learning rate of a step, counted from 1. It is above zero at both the first step and the last."""
    assert settings.lr is not None
    is_share = settings.warmup < 1
    warmup = math.ceil(settings.warmup * total_steps if is_share else settings.warmup)
    if step <= warmup:
        return settings.lr * step / warmup
    decay_start = warmup
    if settings.schedule == "wsd":
        decay_start = max(total_steps - math.ceil(total_steps / _WSD_PARTS), warmup)
    if settings.schedule == "constant" or step <= decay_start:
        return settings.lr
    done = (step - decay_start - 1) / (total_steps - decay_start)
    if settings.schedule == "cosine":
        return settings.lr * ((1 + math.cos(math.pi * done)) / 2)
    return settings.lr * (1 - done)


def build_optimizer(model: nn.Module, settings: LoopSettings, *, fused: bool) -> torch.optim.Optimizer:
    """Returns the optimizer of the trained parameters. Set the `lr` of each of its groups before a step."""
    matrices = muon_matrices(model) if settings.optimizer == "muon" else []
    taken = set(matrices)
    others = [p for p in model.parameters() if p.requires_grad and p not in taken]
    groups = [
        {"params": [p for p in others if p.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in others if p.ndim <= 1], "weight_decay": 0.0},
    ]
    betas = (settings.adam_beta1, settings.adam_beta2)
    if settings.optimizer == "adamw_8bit":
        return bitsandbytes_for("optimizer adamw_8bit").optim.AdamW8bit(groups, betas=betas)
    adamw = torch.optim.AdamW(groups, betas=betas, fused=fused)
    if settings.optimizer == "adamw":
        return adamw
    for name in ("adam_beta1", "adam_beta2"):
        if not others and getattr(settings, name) != LoopSettings.model_fields[name].default:
            warn(f"{name} has no effect, since Muon trains every weight of this run. Leave it out.")
    return MuonWithAdamW(matrices, adamw, settings.weight_decay)


def muon_matrices(model: nn.Module) -> list[nn.Parameter]:
    """Returns the trained weights of linear layers, LoRA's among them, and those of fused experts.

    The embeddings and the LM head are left out, with their adapters and whatever is tied to them. The shape alone
    cannot decide this: position embeddings, trainable token rows and the experts' biases have two dimensions too.
    """
    weights = {module.weight for module in model.modules() if isinstance(module, nn.Linear | Conv1D)}
    weights.update(introspect.fused_experts_of(model).values())
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    for module in (*tables, introspect.lm_head_of(model)):
        if module is not None:
            weights.difference_update(module.parameters())
    matrices = [p for p in model.parameters() if p.requires_grad and p in weights]
    if not matrices:
        raise SteelyardError(
            "optimizer: muon is for linear layers other than the LM head, and this run trains none. Use adamw."
        )
    return matrices


class MuonWithAdamW(torch.optim.Optimizer):
    """Applies torch's Muon to `matrices` and `adamw` to the rest. It has one `state` and one list of groups."""

    def __init__(self, matrices: list[nn.Parameter], adamw: torch.optim.AdamW, weight_decay: float) -> None:
        super().__init__([{"params": matrices, "weight_decay": weight_decay}, *adamw.param_groups], adamw.defaults)
        self._adamw = adamw
        self.state = adamw.state

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        assert closure is None
        self._adamw.step()
        group = self.param_groups[0]
        # Muon multiplies in bf16, which most CPUs do very slowly.
        uses_cpu_kernels = has_cpu_kernels(group["params"][0].device) and is_on("cpu_matmuls")
        matmuls = fast_matmuls("bf16", hidden_size=0) if uses_cpu_kernels else nullcontext()
        with matmuls:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if _MOMENTUM not in state:
                    state[_MOMENTUM] = torch.zeros_like(parameter)
                # A matrix cannot be orthogonalised shard by shard.
                with fsdp.gathered(parameter) as weight, fsdp.gathered(state[_MOMENTUM]) as momentum:
                    _muon_step(weight, fsdp.full_tensor(parameter.grad), momentum, group["lr"], group["weight_decay"])


def _muon_step(weight: Tensor, gradient: Tensor, momentum: Tensor, lr: float, weight_decay: float) -> None:
    """Updates `weight` and `momentum` in place. In `[experts, features, features]`, each expert is its own matrix."""
    if weight.ndim == 3:
        for expert in range(len(weight)):
            _muon_step(weight[expert], gradient[expert], momentum[expert], lr, weight_decay)
        return
    weight.grad = gradient
    # This scale gives an update about the size of AdamW's, and is the same for GPT-2's transposed weights.
    muon = torch.optim.Muon([weight], lr=lr, weight_decay=weight_decay, adjust_lr_fn="match_rms_adamw")
    muon.state[weight][_MOMENTUM] = momentum
    muon.step()

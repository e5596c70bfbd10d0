"""Stand-ins for the kernels that transformers downloads for a GPU, and a hub that offers them to the CPU."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn
from transformers.integrations import hub_kernels as transformers_kernels
from transformers.models.llama.modeling_llama import rotate_half
from trials import ROWS

import steelyard as sy
from steelyard.logging import recording_warnings
from steelyard.model.kernels import hub_kernels


class Silu(nn.Module):
    def forward(self, x):
        return F.silu(x)


class SiluWithoutBackward(nn.Module):
    def forward(self, x):
        return F.silu(x.detach())


class SiluWithoutBackwardInHalfPrecision(nn.Module):
    def forward(self, x):
        return F.silu(x if x.dtype == torch.float32 else x.detach())


class SiluForHalfPrecision(nn.Module):
    def forward(self, x):
        assert x.dtype != torch.float32
        return F.silu(x)


class WrongSilu(nn.Module):
    def forward(self, x):
        return F.gelu(x)


class RaisingSilu(nn.Module):
    def forward(self, x):
        raise RuntimeError("no kernel image is available for execution on the device")


def _rotated(x, cos, sin):
    return x * cos.detach()[:, None] + rotate_half(x) * sin.detach()[:, None]


class Rope(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        return _rotated(q, cos, sin), _rotated(k, cos, sin)


class RopeWithoutBackward(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        return _rotated(q, cos, sin).detach(), _rotated(k, cos, sin).detach()


class RopeWithoutGradientOfQueries(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        return _rotated(q.detach(), cos, sin), _rotated(k, cos, sin)


class NormWithoutGradientOfWeight(nn.Module):
    def forward(self, hidden_states):
        return F.rms_norm(hidden_states, self.weight.shape, self.weight.detach(), self.variance_epsilon)


def kernel_for(function, forward):
    """Makes a kernel with the signature of one of transformers' functions, as the library demands."""
    forward.__signature__ = type(function).forward.__signature__
    return type("Kernel", (nn.Module,), {"forward": forward})


@contextmanager
def offering(name, training, inference):
    """Offers a kernel for each mode, which transformers then loads by default. `None` is one that fails to load."""
    from kernels import LocalLayerRepository, Mode, use_kernel_mapping  # Only recent versions install this package.

    class Repository(LocalLayerRepository):
        def __init__(self, layer):
            super().__init__(f"stand-in-{id(layer)}", layer_name=name)
            self.layer = layer

        def load(self):
            if self.layer is None:
                raise ValueError("Cannot find a snapshot of the kernel, and the hub is offline")
            return self.layer

    modes = {Mode.TRAINING: Repository(training), Mode.INFERENCE: Repository(inference)}
    with (
        patch.object(transformers_kernels, "register_kernel_mapping_transformers", lambda *_: None),
        use_kernel_mapping({name: {"cpu": modes}}),
    ):
        yield


def sharded_runs(folder, cases):
    """Trains for one step under FSDP in each case. A case is a kernel's name and the kernel of each rank.

    Returns, for each case, the gradient norm, whether hub kernels are in use, and whether there was a warning.
    """
    settings = {"max_steps": 1, "parallel": "fsdp", "precision": "fp32", "progress": False}
    outcomes = []
    for name, kernels in cases:
        kernel = kernels[int(os.environ["RANK"])]
        evals = {"val": ROWS[:2]} if kernel is Silu else {}
        warnings = []
        with offering(name, kernel, kernel), recording_warnings(warnings):
            result = sy.train(folder, None, ROWS, evals=evals, **settings)
        has_warned = any("Going without hub kernels" in message for message in warnings)
        outcomes.append((result.metrics["grad_norm"], bool(hub_kernels.in_use(result.model)), has_warned))
    return outcomes

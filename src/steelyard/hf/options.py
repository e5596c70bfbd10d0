"""The Trainer's options that need another form with packed examples: NEFTune, `torch_compile` and Liger."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import DynamoBackend
from torch import Tensor, nn

from steelyard.model import introspect, patches
from steelyard.model.kernels import hub_kernels


@contextmanager
def neftune(model: nn.Module, alpha: float | None, longest: int) -> Iterator[None]:
    """Adds uniform noise to the input embeddings, within `alpha / sqrt(longest * hidden size)`.

    The Trainer takes `longest` from the shape of its padded batch. In a packed batch, that would count all tokens.
    """
    if not alpha:
        yield
        return

    def add_noise(module: nn.Module, _: Any, output: Tensor) -> Tensor:
        if not module.training:
            return output
        bound = alpha / math.sqrt(longest * output.shape[-1])
        return output + torch.empty_like(output).uniform_(-bound, bound)

    transformer = introspect.transformer_of(model)
    stack = transformer.get_encoder() if introspect.has_encoder(model) else transformer
    with stack.get_input_embeddings().register_forward_hook(add_noise):
        yield


@contextmanager
def without_neftune_and_compile(trainer: Any) -> Iterator[bool]:
    """Keeps the Trainer from adding its NEFTune and compiling the whole model. Yields whether it would have compiled.

    Hooks replace the LM head and the attention mask in each pass, so only the layers can be compiled.
    """
    dynamo = trainer.accelerator.state.dynamo_plugin
    compiles = bool(trainer.args.torch_compile or dynamo.backend != DynamoBackend.NO)
    with (
        patches.replaced_attribute(trainer, "neftune_noise_alpha", None),
        patches.replaced_attribute(dynamo, "backend", DynamoBackend.NO),
    ):
        yield compiles


@contextmanager
def staying_in_train_mode(model: nn.Module) -> Iterator[None]:
    """Keeps `model.train()` from visiting every module again. The Trainer calls it before each micro-batch."""
    hub_kernels.set_mode(model, training=True)
    train = model.train

    def train_if_needed(mode: bool = True) -> nn.Module:
        if mode and model.training:
            return model
        return train(mode)

    with patches.replaced_attribute(model, "train", train_if_needed):
        yield


def keep_ligers_layers(args: Any) -> None:
    """Turns off Liger's loss, which would replace the model's forward, and leaves its norms, RoPE and MLPs."""
    if args.use_liger_kernel:
        losses = {"fused_linear_cross_entropy": False, "cross_entropy": False}
        args.liger_kernel_config = (args.liger_kernel_config or {}) | losses

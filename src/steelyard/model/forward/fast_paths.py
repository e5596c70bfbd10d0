"""Chooses a model's fast paths, and applies those that replace single operations."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.activations import NewGELUActivation

from steelyard.batching.micro_batches import Packing
from steelyard.devices import (
    HALF_DTYPES,
    has_cpu_kernels,
    input_device,
    without_cudnn_attention,
)
from steelyard.distributed import fsdp
from steelyard.model import introspect, patches
from steelyard.model.forward import led
from steelyard.model.forward.encoder import start_token
from steelyard.model.forward.first_use import verified_once
from steelyard.model.forward.passes import FastPaths
from steelyard.model.forward.probe import Probe, with_limits
from steelyard.model.forward.tree_attention import obstacle_to_tree
from steelyard.model.head.lm_head import LogitTransform, uses_triton
from steelyard.model.kernels import cpu_lora, cpu_packed_t5, cpu_thin_linear, flash
from steelyard.model.kernels.cpu_matmuls import fast_matmuls
from steelyard.model.structure import found_once
from steelyard.settings.fast_paths import is_on

# One object for all layers and passes, since a compiled layer is compiled again for each new one.
_fused_gelu = partial(F.gelu, approximate="tanh")


@verified_once
def fast_paths_for(model: nn.Module) -> FastPaths:
    """Returns the fastest LM head and layout that give the model's results."""
    probe = Probe(model)
    paths = probe.plain_paths
    if is_on("chunked_head"):
        paths = probe.choose_head(paths)
    paths = probe.choose_layout(paths)
    if is_on("cpu_last_mlp"):
        paths = probe.choose_last_mlp(paths)
    return paths


def expected_fast_paths(model: nn.Module) -> FastPaths:
    """Returns what `fast_paths_for` would return if every check passed. It needs no weights."""
    first_token = start_token(model) if introspect.has_encoder(model) else 0
    packing = with_limits(Packing(_expected_layout(model), start_token=first_token), model)
    head = introspect.lm_head_of(model)
    if head is None or not is_on("chunked_head"):
        return FastPaths(packing)
    config = introspect.text_config(model)
    transform = LogitTransform(config.vocab_size, cap=getattr(config, "final_logit_softcapping", None))
    return FastPaths(packing, "linear" if introspect.is_plain_linear(head) else "module", transform)


def _expected_layout(model: nn.Module) -> str:
    if introspect.has_encoder(model):
        if cpu_packed_t5.can_pack(model):
            return "packed_seq2seq"
        return "seq2seq" if is_on("padded_batches") else "single"
    if is_on("prefix_tree") and not obstacle_to_tree(model):
        return "tree"
    return "padded" if is_on("padded_batches") else "single"


@contextmanager
def faster_ops(model: nn.Module, precision: str, *, decoding: bool = False) -> Iterator[None]:
    """Temporarily replaces GELU, LoRA, LED's attention and CPU matmuls with faster equivalents.

    It must span the backward pass too, in which checkpointed layers run again. `decoding` says that each forward
    pass has one token for each sequence.
    """
    device = input_device(model)
    with ExitStack() as stack:
        stack.enter_context(without_cudnn_attention(device))
        stack.enter_context(patches.replaced_forwards(_faster_forwards(model, precision, decoding)))
        if precision in HALF_DTYPES:
            stack.enter_context(patches.without_lora_casts(model))
        if is_on("led_attention"):
            stack.enter_context(led.narrow_mask(model))
        if has_cpu_kernels(device) and is_on("cpu_matmuls"):
            hidden_size = 0 if decoding else getattr(introspect.text_config(model), "hidden_size", 0)
            stack.enter_context(fast_matmuls(precision, hidden_size))
        yield


def active_fast_paths(model: nn.Module, precision: str) -> list[str]:
    """Names the switchable fast paths that a training step of this model takes."""
    paths = fast_paths_for(model, precision)
    device = input_device(model)
    is_tree = paths.packing.layout == "tree"
    is_cpu = has_cpu_kernels(device)
    hidden_size = getattr(introspect.text_config(model), "hidden_size", 0)
    dtype = HALF_DTYPES.get(precision, torch.float32)
    lora_layers = introspect.lora_layers(model)
    applies = {
        "prefix_tree": is_tree,
        "padded_batches": paths.packing.layout in ("padded", "seq2seq", "packed_seq2seq"),
        "chunked_head": paths.head != "dense",
        "flash_attention": is_tree and precision in HALF_DTYPES and flash.has_flash(device) and flash.suits(model),
        "triton_softmax": paths.head == "linear" and uses_triton(device, dtype, biased=False, capped=False),
        "fused_gelu": bool(_spelled_out_gelus(model)),
        "led_attention": is_on("led_attention") and bool(led.faster_forwards(model, precision)),
        "cpu_last_mlp": paths.trim_last_mlp,
        "cpu_packed_t5": paths.packing.layout == "packed_seq2seq",
        "cpu_lora": is_cpu and not fsdp.is_sharded(model) and any(map(cpu_lora.faster_forward, lora_layers)),
        "cpu_matmuls": is_cpu and not isinstance(fast_matmuls(precision, hidden_size), nullcontext),
    }
    return [name for name, is_applicable in applies.items() if is_applicable and is_on(name)]


def _faster_forwards(model: nn.Module, precision: str, decoding: bool) -> dict[nn.Module, Callable[..., Any]]:
    is_cpu = has_cpu_kernels(input_device(model)) and not fsdp.is_sharded(model)
    forwards: dict[nn.Module, Callable[..., Any] | None] = {}
    if is_on("led_attention"):
        forwards |= led.faster_forwards(model, precision)
    if is_on("fused_gelu"):
        forwards |= dict.fromkeys(_spelled_out_gelus(model), _fused_gelu)
    if is_on("cpu_lora") and is_cpu:
        forwards |= {layer: cpu_lora.faster_forward(layer) for layer in introspect.lora_layers(model)}
    if is_on("cpu_matmuls") and is_cpu and decoding and precision not in HALF_DTYPES:
        forwards |= {layer: cpu_thin_linear.faster_forward(layer) for layer in _linear_layers(model)}
    return {module: forward for module, forward in forwards.items() if forward and "forward" not in vars(module)}


@found_once
def _spelled_out_gelus(model: nn.Module) -> list[nn.Module]:
    """Returns the modules that compute GELU's formula in eight separate operations, as in GPT-2 and FLAN-T5."""
    return [module for module in model.modules() if type(module) is NewGELUActivation]


@found_once
def _linear_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if type(module) is nn.Linear]

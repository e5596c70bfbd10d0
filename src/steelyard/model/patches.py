"""Cheaper ways to the same numbers, lent to a model while Steelyard runs it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import nn
from transformers.activations import NewGELUActivation

from steelyard.devices import input_device, without_cudnn_attention
from steelyard.distributed import fsdp
from steelyard.model import introspect, led
from steelyard.model.kernels import cpu_lora, cpu_norms
from steelyard.model.kernels.cpu_matmuls import fastest_products

# One object for all layers and passes, since a compiled layer is compiled again for each new one.
_fused_gelu = partial(F.gelu, approximate="tanh")


@contextmanager
def fast_forwards(model: nn.Module, precision: str, *, decoding: bool = False) -> Iterator[None]:
    """It must span a forward pass and its backward pass, in which checkpointed layers run again.

    `decoding` says that the passes have one token for each row.
    """
    device = input_device(model)
    with ExitStack() as stack:
        stack.enter_context(without_cudnn_attention(device))
        stack.enter_context(introspect.lent_forwards(_faster_forwards(model)))
        if device.type == "cpu":
            width = 0 if decoding else getattr(introspect.text_config(model), "hidden_size", 0)
            stack.enter_context(fastest_products(precision, width))
        yield


def _faster_forwards(model: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    modules = [module for module in model.modules() if "forward" not in vars(module)]
    forwards: dict[nn.Module, Callable[..., Any]] = {
        m: partial(led.attend, m) for m in led.replaceable_attentions(model)
    }
    # GPT-2 and FLAN-T5 spell this formula out in eight passes over their widest tensor.
    forwards |= {module: _fused_gelu for module in modules if type(module) is NewGELUActivation}
    if input_device(model).type == "cpu" and not fsdp.is_sharded(model):
        forwards |= {m: own for m in modules if (own := cpu_norms.faster_forward(m) or cpu_lora.faster_forward(m))}
    return forwards

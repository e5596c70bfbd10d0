"""Cheaper ways to the same numbers, lent to a model while Steelyard runs it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch.nn.functional as F
from torch import nn
from transformers.activations import NewGELUActivation

from steelyard.model import led
from steelyard.model.devices import input_device
from steelyard.model.products import fastest_products

# One object for all layers and passes, since a compiled layer is compiled again for each new one.
_fused_gelu = partial(F.gelu, approximate="tanh")


@contextmanager
def shortcuts(model: nn.Module, precision: str) -> Iterator[None]:
    """It must span a forward pass and its backward pass, in which checkpointed layers run again."""
    with ExitStack() as stack:
        stack.enter_context(fastest_products(precision, input_device(model)))
        # GPT-2 and FLAN-T5 spell this formula out in eight passes over their widest tensor.
        plain_gelus = (m for m in model.modules() if type(m) is NewGELUActivation and "forward" not in vars(m))
        forwards = dict.fromkeys(plain_gelus, _fused_gelu) | {
            m: partial(led.attend, m) for m in led.replaceable_attentions(model)
        }
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
            stack.callback(vars(module).pop, "forward")
        yield

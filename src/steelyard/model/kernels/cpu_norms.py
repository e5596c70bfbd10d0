"""RMS norms with one fused backward kernel, in place of the dozen passes that autograd makes of their formula."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from steelyard.devices import CPU
from steelyard.logging import Remembered
from steelyard.model.introspect import is_hooked
from steelyard.model.verify import TOLERANCE, close, proves

_proven: WeakKeyDictionary[nn.Module, Remembered[bool]] = WeakKeyDictionary()


def faster_forward(module: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """For a norm that is written as Llama's or T5's is, and agrees with `_RMSNorm`."""
    if "variance_epsilon" not in vars(module) or not type(module).__name__.endswith(("RMSNorm", "T5LayerNorm")):
        return None
    if is_hooked(module):  # the trial would show its hooks made-up values
        return None
    if module not in _proven:
        plain = [*module._parameters] == ["weight"] and len(inspect.signature(module.forward).parameters) == 1
        _proven[module] = Remembered(lambda: plain and proves("fused norms", partial(_agrees, module), CPU))
    return partial(_forward, module) if _proven[module].get() else None


def _forward(module: Any, hidden_states: Tensor) -> Tensor:
    # Families differ in the result's dtype where the two dtypes differ.
    if hidden_states.dtype != module.weight.dtype or hidden_states.dtype == torch.float64 or not hidden_states.is_cpu:
        return type(module).forward(module, hidden_states)
    return _RMSNorm.apply(hidden_states, module.weight, module.variance_epsilon)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = hidden.float()
        scale = (torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_() / len(weight) + epsilon).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        ctx.epsilon = epsilon
        return (wide * scale).to(hidden.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """That of a layer norm whose mean is 0, less the term that comes from subtracting the mean."""
        hidden, weight, scale = (tensor.float().contiguous() for tensor in ctx.saved_tensors)
        grad, wanted = grad.float().contiguous(), [True, ctx.needs_input_grad[1], False]
        if torch.is_grad_enabled():  # for a second derivative
            scale = (hidden.square().mean(-1, keepdim=True) + ctx.epsilon).rsqrt()
            normed, pulled = hidden * scale, grad * weight
            grad_hidden = scale * (pulled - normed * (pulled * normed).mean(-1, keepdim=True))
            return grad_hidden, (grad * normed).sum_to_size(weight.shape), None
        with torch.autocast("cpu", enabled=False):
            grad_hidden, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
                grad, hidden, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
            )
            return grad_hidden.add_((grad @ weight)[..., None] * scale / len(weight)), grad_weight, None


def _agrees(module: Any) -> bool:
    weight = torch.randn(module.weight.shape, dtype=torch.float32, device=CPU, requires_grad=True)
    # One row is as small as epsilon, so that its place in the formula shows.
    sizes = torch.tensor([[1.0], [module.variance_epsilon**0.5]], dtype=torch.float32, device=CPU)
    hidden = ((torch.randn(1, 2, len(weight), dtype=torch.float32, device=CPU) + 1) * sizes).requires_grad_()
    outputs = (
        _RMSNorm.apply(hidden, weight, module.variance_epsilon),
        torch.func.functional_call(module, {"weight": weight}, hidden),
    )
    grad = torch.randn_like(hidden)
    actual, expected = ([output, *torch.autograd.grad(output, (hidden, weight), grad)] for output in outputs)
    return close(actual, expected, TOLERANCE[torch.float32])

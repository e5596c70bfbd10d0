"""RMSNorm with one fused backward kernel, in place of the dozen passes that autograd makes of its formula."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from steelyard import compat
from steelyard.devices import CPU
from steelyard.model.verify import KERNEL_TOLERANCE, assert_close, cached, verify_kernel


def faster_forward(module: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """Returns a fused `forward` if `module` is an RMSNorm like Llama's or T5's."""
    if "variance_epsilon" not in vars(module) or not type(module).__name__.endswith(("RMSNorm", "T5LayerNorm")):
        return None
    if compat.has_hooks(module):  # verification would show its hooks made-up values
        return None

    def verify() -> bool:
        arguments = inspect.signature(module.forward).parameters
        plain = list(compat.direct_parameters(module)) == ["weight"] and len(arguments) == 1
        return plain and verify_kernel("fused norms", partial(_check, module), CPU)

    return partial(_forward, module) if cached(module, __name__, verify) else None


def _forward(module: Any, hidden_states: Tensor) -> Tensor:
    # Families differ in the result's dtype where the two dtypes differ.
    if hidden_states.dtype != module.weight.dtype or hidden_states.dtype == torch.float64 or not hidden_states.is_cpu:
        return type(module).forward(module, hidden_states)
    return _RMSNorm.apply(hidden_states, module.weight, module.variance_epsilon)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        fp32 = hidden.float()
        scale = (torch.linalg.vector_norm(fp32, dim=-1, keepdim=True).square_() / len(weight) + epsilon).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        ctx.epsilon = epsilon
        return (fp32 * scale).to(hidden.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """Uses LayerNorm's backward with a mean of 0, less the term that comes from subtracting the mean."""
        hidden, weight, scale = (tensor.float().contiguous() for tensor in ctx.saved_tensors)
        grad, needs_grad = grad.float().contiguous(), [True, ctx.needs_input_grad[1], False]
        if torch.is_grad_enabled():  # for a second derivative
            scale = (hidden.square().mean(-1, keepdim=True) + ctx.epsilon).rsqrt()
            normed, grad_normed = hidden * scale, grad * weight
            grad_hidden = scale * (grad_normed - normed * (grad_normed * normed).mean(-1, keepdim=True))
            return grad_hidden, (grad * normed).sum_to_size(weight.shape), None
        with torch.autocast("cpu", enabled=False):
            grad_hidden, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
                grad, hidden, weight.shape, torch.zeros_like(scale), scale, weight, None, needs_grad
            )
            return grad_hidden.add_((grad @ weight)[..., None] * scale / len(weight)), grad_weight, None


def _check(module: Any) -> None:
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
    assert_close(actual, expected, KERNEL_TOLERANCE[torch.float32])

"""Verifies the kernels that other code has put into a model: their results, and the gradients that pass through them.

The model makes one forward pass with its original code. During that pass, each kind of hub kernel is tried on the
inputs that it would have received. A kernel that raises therefore does not end the pass, and under FSDP no rank falls
out of step with the others.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from steelyard import compat
from steelyard.devices import input_device
from steelyard.distributed import fsdp
from steelyard.distributed.process_group import Ranks
from steelyard.logging import warn_once
from steelyard.model import introspect, patches
from steelyard.model.forward.verify import (
    LAYER_GRADIENT_FLOOR,
    SCAN_TOLERANCE,
    Mismatch,
    Precision,
    assert_close,
    cached,
    find_mismatch,
    probing,
    with_gradients,
)
from steelyard.model.kernels import hub_kernels

_BATCH_SIZE = 2
_LENGTH = 8


def check_kernels(model: nn.Module, precision: Precision) -> None:
    """Turns the model's hub kernels off if one of them fails. The check runs once for each precision and mode.

    If gradients are enabled, it checks them too, and warns about any other replaced layer that blocks them.
    """
    use = __name__, precision, introspect.transformer_of(model).training, torch.is_grad_enabled()
    kernels = frozenset(hub_kernels.in_use(model).values())
    cached(model, use, partial(_check, model, precision), kernels)


def _check(model: nn.Module, precision: Precision) -> None:
    ranks = Ranks.present() if fsdp.is_sharded(model) else Ranks()
    if fsdp.is_sharded(model):
        # The model moved to the GPU while it was being sharded, and a sharded model is never checked again.
        hub_kernels.reload(model)
    # Verification makes passes that depend on the kernels, and the ranks that share a model must make the same ones.
    names = frozenset(map(hub_kernels.name_of, hub_kernels.in_use(model)))
    if len(set(ranks.all_gather(names))) > 1:
        hub_kernels.give_up(model, "some rank could not load them")
    if hub_kernels.in_use(model):
        mismatches = ranks.all_gather(_KernelTrial(model, precision).run())
        mismatch = next(filter(None, mismatches), None)
        if mismatch:
            remedy = ""
            if torch.is_grad_enabled() and not introspect.transformer_of(model).training:
                remedy = " Those for eval mode need no backward pass: call model.train() first."
            hub_kernels.give_up(model, mismatch, remedy)
    if torch.is_grad_enabled():
        _warn_of_cut_gradients(model, precision)


class _KernelTrial:
    """Compares each hub kernel with the code that it replaces, once for each shape of its inputs."""

    def __init__(self, model: nn.Module, precision: Precision) -> None:
        self.model = model
        self.precision = precision
        self.kernels = hub_kernels.in_use(model)
        self.mismatch: str | None = None
        self._compared: set[object] = set()
        # Kernels whose original code returns None, which tells the calling layer to do the work in several steps.
        self._fused: dict[nn.Module, Callable[..., Any]] = {}

    def run(self) -> str | None:
        """Returns why the first kernel failed, or None if all passed."""
        callers = [module for module in self.model.modules() if compat.kernel_functions(module)]
        in_training = [module for module in callers if module.training]
        has_gradients = torch.is_grad_enabled()
        with ExitStack() as stack:
            stack.enter_context(probing(self.model, self.precision))
            stack.enter_context(patches.without_dropout(self.model, True))
            stack.enter_context(hub_kernels.replaced(dict.fromkeys(self.kernels, self._try_kernel)))
            for module in in_training:  # some functions are called in train mode only
                stack.enter_context(patches.replaced_attribute(module, "training", True))
            for module in callers:
                stack.enter_context(module.register_forward_hook(self._try_fused_kernels, with_kwargs=True))
            _run_short_batch(self.model, has_gradients=has_gradients)
        return self.mismatch

    def _try_kernel(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        original = partial(type(module).forward, module)
        kernel = self.kernels[module]
        # A kernel may write into its inputs, and so may the original code.
        inputs = compat.tree_map_only(Tensor, Tensor.clone, (args, kwargs))
        output = original(*args, **kwargs)
        if output is None:
            self._fused[module] = kernel
        else:
            self._compare(module, partial(kernel, module), original, inputs)
        return output

    def _try_fused_kernels(self, caller: nn.Module, args: Any, kwargs: Any, _: Any) -> None:
        fused = {each: self._fused[each] for each in compat.kernel_functions(caller) if each in self._fused}

        def with_fused_kernels(*args: Any, **kwargs: Any) -> Any:
            with hub_kernels.replaced(fused):
                return caller.forward(*args, **kwargs)

        if fused:
            self._compare(caller, with_fused_kernels, caller.forward, (args, kwargs))

    def _compare(
        self, module: nn.Module, kernel: Callable[..., Any], original: Callable[..., Any], inputs: Any
    ) -> None:
        tensors = _tensors_in(inputs)
        kind = type(module), tuple((tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in tensors)
        if self.mismatch or kind in self._compared:
            return
        self._compared.add(kind)

        def check() -> None:
            expected_outputs, expected_grads = _outputs_and_gradients(module, original, inputs)
            outputs, grads = _outputs_and_gradients(module, kernel, inputs)
            dtypes = [self.precision.autocast, self.precision.fp32_matmuls, *(each.dtype for each in tensors + outputs)]
            tolerance = max(SCAN_TOLERANCE[dtype] for dtype in dtypes if dtype in SCAN_TOLERANCE)
            assert_close(outputs, expected_outputs, tolerance)
            if expected_grads and not grads:
                raise Mismatch("no gradient passes through it")
            if expected_grads:
                assert_close(grads, expected_grads, tolerance, LAYER_GRADIENT_FLOOR)

        if mismatch := find_mismatch(check):
            self.mismatch = f"the kernel for {hub_kernels.name_of(module)}: {mismatch}"


def _outputs_and_gradients(
    module: nn.Module, forward: Callable[..., Any], inputs: Any
) -> tuple[list[Tensor], list[Tensor]]:
    """Runs `forward` on copies of `(args, kwargs)`. The gradients are those of the inputs and the module's weights."""
    leaves = compat.tree_map_only(Tensor, lambda each: each.detach().requires_grad_(each.requires_grad), inputs)
    args, kwargs = compat.tree_map_only(Tensor, Tensor.clone, leaves)
    outputs = [output for output in _tensors_in(forward(*args, **kwargs)) if output.is_floating_point()]
    values = [output.detach().clone() for output in outputs]
    differentiable = [output for output in outputs if output.requires_grad]
    if not differentiable:
        return values, []
    generator = torch.Generator().manual_seed(0)
    grads = [torch.randn(each.shape, generator=generator, device="cpu").to(each) for each in differentiable]
    trained = [tensor for tensor in (*_tensors_in(leaves), *module.parameters()) if tensor.requires_grad]
    with torch.autocast(values[0].device.type, enabled=False):
        return values, list(torch.autograd.grad(differentiable, trained, grads, materialize_grads=True))


def _tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in compat.tree_leaves(values) if isinstance(leaf, Tensor)]


def _warn_of_cut_gradients(model: nn.Module, precision: Precision) -> None:
    """Warns of a layer whose `forward` has been replaced by one that no gradient passes through."""
    cutting: list[str] = []

    def note(name: str, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if args and all(isinstance(part, Tensor) and part.is_floating_point() for part in (args[0], output)):
            is_cut = torch.is_grad_enabled() and args[0].requires_grad and not output.requires_grad
            if is_cut and output.shape[:-1] == args[0].shape[:-1] and "rotary" not in name:
                cutting.append(name)

    replaced = {
        name: module
        for name, module in model.named_modules()
        if "forward" in vars(module) and not any(module.children())
    }
    if not replaced:
        return
    with ExitStack() as stack:
        stack.enter_context(probing(model, precision))
        for name, module in replaced.items():
            stack.enter_context(module.register_forward_hook(partial(note, name)))
        find_mismatch(partial(_run_short_batch, model, has_gradients=True))
    if cutting:
        warn_once(
            f"No gradient passes through {cutting[0]}, so the layers before it are trained wrongly or not at all. "
            "Its forward has been replaced, as by a kernel for inference: load the model without that."
        )


def _run_short_batch(model: nn.Module, *, has_gradients: bool) -> None:
    """Makes a forward pass. With `has_gradients`, everything after the embeddings requires a gradient."""
    device = input_device(model)
    transformer = introspect.transformer_of(model)
    ids = torch.arange(_BATCH_SIZE * _LENGTH, device=device).view(_BATCH_SIZE, _LENGTH) + 5
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    embeddings = transformer.get_input_embeddings()
    if introspect.has_encoder(model):
        inputs["decoder_input_ids"] = ids
        embeddings = transformer.get_encoder().get_input_embeddings()

    def requiring_gradient(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return output.detach().requires_grad_().clone()

    with ExitStack() as stack:
        if has_gradients:
            stack.enter_context(with_gradients(device))
            stack.enter_context(embeddings.register_forward_hook(requiring_gradient))
        model(**inputs, use_cache=False, return_dict=True)

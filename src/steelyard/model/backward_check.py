"""Verifies that gradients pass through the kernels that other code has put into a model's layers."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from steelyard import compat
from steelyard.devices import input_device
from steelyard.distributed import fsdp
from steelyard.logging import warn_once
from steelyard.model import hub_kernels, introspect, patches
from steelyard.model.verify import LAYER_TOLERANCE, assert_close, cached, find_mismatch, probing, with_gradients

_LENGTH = 8


def check_backward(model: nn.Module) -> None:
    """Turns off hub kernels whose gradients are wrong in the model's present mode, and warns of any that pass none."""
    model = introspect.unwrap(model)
    transformer = introspect.transformer_of(model)
    has_hub_kernels = hub_kernels.in_use(model)
    if not fsdp.is_sharded(model):  # whose backward pass would be a collective
        cached(model, (__name__, transformer.training, has_hub_kernels), partial(_check, model))


def _check(model: nn.Module) -> None:
    if hub_kernels.in_use(model) and (mismatch := find_mismatch(partial(_compare_with_own_code, model))):
        hub_kernels.turn_off(model)
        remedy = "" if model.training else " Those for eval mode need no backward pass: call model.train() first."
        warn_once(f"Going without hub kernels, which is slower ({mismatch}).{remedy}")

    cutting: list[str] = []

    def note(name: str, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if args and all(isinstance(part, Tensor) and part.is_floating_point() for part in (args[0], output)):
            is_cut = torch.is_grad_enabled() and args[0].requires_grad and not output.requires_grad
            if is_cut and output.shape[:-1] == args[0].shape[:-1] and "rotary" not in name:
                cutting.append(name)

    replaced = {name: m for name, m in model.named_modules() if "forward" in vars(m) and not any(m.children())}
    with ExitStack() as stack:
        for name, module in replaced.items():
            stack.enter_context(module.register_forward_hook(partial(note, name)))
        if replaced:
            find_mismatch(partial(_input_gradient, model))
    if cutting:
        warn_once(
            f"No gradient passes through {cutting[0]}, so the layers before it are trained wrongly or not at all. "
            "Its forward has been replaced, as by a kernel for inference: load the model without that."
        )


def _compare_with_own_code(model: nn.Module) -> None:
    actual = _input_gradient(model)
    kernels = filter(compat.runs_hub_kernel, model.modules())
    with ExitStack() as stack:
        for module in kernels:
            stack.enter_context(patches.replaced_attribute(module, "forward", partial(type(module).forward, module)))
        expected = _input_gradient(model)
    assert_close(actual, expected, LAYER_TOLERANCE)


def _input_gradient(model: nn.Module) -> list[Tensor]:
    """Returns the gradients, `[1, length, hidden size]`, of a short row's logits by its embeddings."""
    device, transformer = input_device(model), introspect.transformer_of(model)
    ids = torch.arange(_LENGTH, device=device)[None] + 5
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if introspect.has_encoder(model):
        inputs["decoder_input_ids"] = ids
    embedded: list[Tensor] = []

    def as_leaf(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    stack = transformer.get_encoder() if introspect.has_encoder(model) else transformer
    with (
        probing(model, keep_kernels=True),
        with_gradients(device),
        stack.get_input_embeddings().register_forward_hook(as_leaf),
    ):
        logits = model(**inputs, use_cache=False, return_dict=True).logits
        loss = logits[0, -_LENGTH:].float().log_softmax(-1).gather(1, ids.T).sum()
        return list(torch.autograd.grad(loss, embedded))

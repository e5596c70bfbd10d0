"""Compiles a model's decoder layers for the length of a training run.

All layers share one graph, in which the number of tokens is a symbol. A pass that flash attention does not serve,
and any pass without gradients, runs uncompiled.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from steelyard import compat
from steelyard.devices import HALF_DTYPES, fork_rng, input_device
from steelyard.errors import first_line
from steelyard.logging import warn_once
from steelyard.model import introspect, patches
from steelyard.model.forward.tree_attention import TreeMask, obstacle_to_tree
from steelyard.model.forward.tree_recurrence import mixers_of
from steelyard.model.forward.verify import LAYER_GRADIENT_FLOOR, LAYER_TOLERANCE, assert_close, verify_kernel
from steelyard.model.kernels import flash, hub_kernels

_OPTIONS = {
    "deterministic": True,  # no kernel that affects rounding is chosen by timing it
    "fallback_random": True,  # dropout draws what it would draw uncompiled
    "triton.mix_order_reduction": False,  # it would compile again for some lengths
}
# A model that needs a separate graph for each layer should fail verification, so the limit is low until then.
_MAX_GRAPHS = 4
_MAX_GRAPHS_ONCE_VERIFIED = 256


@contextmanager
def compiled_layers(model: nn.Module, precision: str, enabled: bool | None) -> Iterator[bool]:
    """Temporarily compiles the decoder layers for training passes, and yields whether it does.

    Enter it after wrapping the model.
    """
    forwards = {}
    obstacle = _obstacle(model, input_device(model), precision) if enabled else None
    if obstacle:
        warn_once(f"compile: {obstacle}, so the layers run uncompiled.")
    elif enabled:
        compiler = _Compiler()
        forwards = {layer: partial(compiler.forward, layer) for layer in introspect.decoder_layers(model)}
    with patches.replaced_forwards(forwards):
        yield bool(forwards)


def _obstacle(model: nn.Module, device: torch.device, precision: str) -> str | None:
    if not flash.has_flash(device) or precision not in HALF_DTYPES:
        return "it needs bf16 or fp16 on a GPU with flash attention"
    layers = introspect.decoder_layers(model)
    if not layers or introspect.transformer_of(model).config.is_encoder_decoder or obstacle_to_tree(model):
        return "this model's examples cannot be packed"
    if mixers_of(model):
        return "it has convolutions or recurrent layers"
    if not flash.suits(model):
        return "flash attention has no soft cap, sinks or dropout"
    if hub_kernels.in_use(model):
        return "the layers run hub kernels, which USE_HUB_KERNELS=0 in the environment turns off"
    parts = [part for layer in layers for part in layer.modules()]
    # Hooks on a layer itself, such as FSDP's, do no harm, because they run outside its forward.
    hooked = not all(map(introspect.is_untouched, set(parts) - set(layers)))
    if hooked or any("forward" in vars(part) or compat.is_compiled_in_place(part) for part in parts):
        return "other code has hooked or replaced parts of the layers"
    return None


class _Compiler:
    """Replaces the layers' `forward`. Each layer is verified against its uncompiled self on its first batch."""

    def __init__(self) -> None:
        # torch keeps its graphs, and counts them against a limit, on the code object. A copy keeps runs apart.
        fresh = FunctionType(_call.__code__.replace(), _call.__globals__)
        self.graph = torch.compile(fresh, fullgraph=True, dynamic=False, options=dict(_OPTIONS))
        self.verified: dict[nn.Module, bool] = {}

    def forward(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (layer.training and torch.is_grad_enabled()):
            return type(layer).forward(layer, *args, **kwargs)
        # Later versions of transformers checkpoint inside `forward`. That must stay outside the graph.
        forward = compat.forward_without_checkpointing(layer)
        if forward is not type(layer).forward and layer.gradient_checkpointing:
            checkpoint = getattr(layer, compat.TRANSFORMERS_CHECKPOINT_FUNCTION)
            return checkpoint(partial(self._run, forward, layer, **kwargs), *args)
        return self._run(forward, layer, *args, **kwargs)

    def _run(self, forward: Callable[..., Any], layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        masks = [leaf for leaf in (*args, *kwargs.values()) if isinstance(leaf, TreeMask)]
        if args and masks and all(map(_suits_the_graph, masks)):
            if layer not in self.verified:
                check = partial(self._check, forward, layer, args, kwargs)
                none_failed = all(self.verified.values())
                self.verified[layer] = none_failed and verify_kernel("compiled layers", check, args[0].device)
            if self.verified[layer]:
                try:
                    return self._compiled(forward, layer, args, kwargs)
                except compat.dynamo_error() as error:  # a later batch needed another graph
                    warn_once(f"Going without compiled layers, which is slower ({first_line(error)}).")
                    self.verified = dict.fromkeys(self.verified, False)
        return forward(layer, *args, **kwargs)

    def _compiled(self, forward: Callable[..., Any], layer: nn.Module, args: Any, kwargs: Any) -> Any:
        hidden, *rest = args
        # Above frozen embeddings, the first layer would otherwise need a separate graph.
        first = hidden if hidden.requires_grad else hidden.detach().requires_grad_()
        args = (first, *rest)
        for leaf in compat.tree_leaves((args, kwargs)):
            if isinstance(leaf, Tensor) and hidden.shape[1] in leaf.shape:
                compat.mark_dynamic(leaf, leaf.shape.index(hidden.shape[1]))
        args = tuple(map(_symbolic, args))
        kwargs = {name: _symbolic(value) for name, value in kwargs.items()}
        limit = _MAX_GRAPHS_ONCE_VERIFIED if layer in self.verified else _MAX_GRAPHS
        # DDP would split the graph to overlap communication with compute. A graph of one layer is small enough already.
        with compat.dynamo_config(recompile_limit=limit, optimize_ddp=False):
            return self.graph(forward, layer, args, kwargs)

    def _check(self, forward: Callable[..., Any], layer: nn.Module, args: Any, kwargs: Any) -> None:
        hidden = args[0].detach().requires_grad_()
        inputs = [hidden, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]

        def results(run: Callable[..., Any]) -> list[Tensor]:
            with fork_rng(hidden.device):  # so that both draw the same numbers
                output = compat.tree_leaves(run(forward, layer, (hidden, *args[1:]), kwargs))[0]
                grad = torch.randn(output.shape, device=output.device) / 64  # small enough for fp16
            with torch.autocast(hidden.device.type, enabled=False):
                grads = torch.autograd.grad(output, inputs, grad.to(output), materialize_grads=True)
            return [output.detach(), *grads]

        actual = results(self._compiled)
        expected = results(_call)
        assert_close(actual[:1], expected[:1], LAYER_TOLERANCE)
        assert_close(actual[1:], expected[1:], LAYER_TOLERANCE, LAYER_GRADIENT_FLOOR)


def _call(forward: Callable[..., Any], layer: nn.Module, args: Any, kwargs: Any) -> Any:
    return forward(layer, *args, **kwargs)


def _suits_the_graph(mask: TreeMask) -> bool:
    tree = mask.tree
    return len(tree.depth) > 1 and not tree.num_cached and not len(tree.to_cache) and mask.branches is not None


def _symbolic(mask: Any) -> Any:
    """Turns a `TreeMask` into its branches, with a dynamic count. Other arguments pass through."""
    if not isinstance(mask, TreeMask):
        return mask
    assert mask.branches is not None
    for part in mask.branches:
        if isinstance(part, Tensor):
            compat.mark_dynamic(part, 0)
    return mask.branches

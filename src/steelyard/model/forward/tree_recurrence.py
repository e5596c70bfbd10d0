"""Short convolutions, Gated DeltaNet and Mamba2 over a prefix tree.

transformers runs these through functions in each model's Python module. We temporarily replace those functions. The
replacements rearrange the tokens as planned in `batching/stretches.py` and then call the original function, so a GPU
still uses its fast kernels.
"""

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steelyard.batching.blocks import branch_offsets, branch_paths
from steelyard.batching.layouts import PrefixTree
from steelyard.batching.stretches import Stretches, convolution_sequence, stretch_levels
from steelyard.devices import CPU, has_cpu_kernels, to_device
from steelyard.example import Ints
from steelyard.logging import temporarily
from steelyard.model import introspect, patches
from steelyard.model.forward.kv_cache import KVCache
from steelyard.model.forward.verify import SCAN_TOLERANCE, Mismatch, assert_close, find_mismatch, with_gradients
from steelyard.model.structure import found_once

# Takes inputs `[sequences, length, ...]`, the stretches' initial states, whether to return their final states, and the
# arguments that tell where the stretches of a packed sequence start.
Scan = Callable[[Sequence[Tensor], Tensor | None, bool, dict[str, Tensor]], tuple[Tensor, Tensor | None]]

_CONVOLUTION = "causal_conv1d_fn"
_MAMBA2 = "mamba2_chunk_scan"
_DELTA_RULES = ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention")
_FUSED_MAMBA2 = "mamba2_split_conv1d_scan_combined"
_LAYERS_WITHOUT_STATE = {"full_attention", "sliding_attention", "chunked_attention", "mlp", "moe"}
# This many padding tokens cost less than another call of the scan.
_CPU_FREE_PADDING = 4
_ACCELERATOR_FREE_PADDING = 64
_current: ContextVar["TreeRecurrence | None"] = ContextVar("recurrence", default=None)
_packed_outcomes: ContextVar[list[bool] | None] = ContextVar("packed_outcomes", default=None)  # set while checking
_packed = ContextVar("packed", default=False)


@found_once
def mixers_of(model: nn.Module) -> list[nn.Module]:
    """Returns the decoder's modules that have a convolution. Those with a decay, `A_log`, also have a scan."""
    modules = introspect.transformer_of(model).get_decoder().modules()
    return [module for module in modules if any(isinstance(child, nn.Conv1d) for child in module.children())]


def has_unknown_mixers(model: nn.Module) -> bool:
    """Whether a layer mixes tokens by some means other than attention and the functions that are replaced here."""
    mixers = mixers_of(model)
    for mixer in mixers:
        names = vars(_modeling_module(mixer))
        if _CONVOLUTION not in names:
            return True
        if hasattr(mixer, "A_log") and names.keys().isdisjoint((_MAMBA2, *_DELTA_RULES)):
            return True
    layer_types = getattr(introspect.text_config(model), "layer_types", None) or ()
    return sum(kind not in _LAYERS_WITHOUT_STATE for kind in layer_types) > len(mixers)


def checking_scans(packed_outcomes: list[bool]) -> AbstractContextManager[None]:
    """Makes each forward pass inside compare its first scan, with gradients, against the scan of each whole path.

    Each pass also appends to `packed_outcomes` whether that scan is right on packed stretches. It is not right without
    a fast kernel, because transformers' own code does not support them.
    """
    return temporarily(_packed_outcomes, packed_outcomes)


def packed_scans(enabled: bool) -> AbstractContextManager[None]:
    """Makes each forward pass inside give a level's stretches to the scan as one sequence, with `cu_seqlens`."""
    return temporarily(_packed, enabled)


class TreeRecurrence:
    """Runs a model's convolutions and scans over one batch's prefix tree."""

    def __init__(self, model: nn.Module, tree: PrefixTree, kv_cache: KVCache) -> None:
        self.mixers = mixers_of(model)
        self.tree = tree
        self.kv_cache = kv_cache
        self._is_packed = _packed.get()  # a checkpointed layer runs again after that context has ended
        self._calls: Counter[str] = Counter()
        self._plans: dict[torch.device, _ScanPlan] = {}
        self._convolution_indices: dict[tuple[int, torch.device], list[Tensor]] = {}

    @contextmanager
    def patched(self) -> Iterator[None]:
        """Temporarily replaces the convolution and scan functions. Other threads still reach the originals."""
        with ExitStack() as stack:
            stack.enter_context(temporarily(_current, self))
            for module in set(map(_modeling_module, self.mixers)):
                for name in _REPLACEMENTS.keys() & vars(module).keys():
                    stack.enter_context(patches.shared_wrapper(module, name, partial(_dispatch, name)))
            yield

    def check_calls(self) -> None:
        """Raises if a layer has bypassed the replaced functions, as a kernel for the whole layer would."""
        convolutions = 0
        for mixer in self.mixers:
            convolutions += sum(isinstance(child, nn.Conv1d) for child in mixer.children())
        scans = sum(hasattr(mixer, "A_log") for mixer in self.mixers)
        if self._calls["convolution"] < convolutions or self._calls["scan"] < scans:
            raise Mismatch("some of its convolutions or recurrent layers cannot follow a prefix tree")

    def convolve(self, convolution: Callable[[Tensor], Tensor], hidden: Tensor, history: int) -> Tensor:
        """Convolves `[1, channels, nodes]`, where each output depends on `history` earlier tokens."""
        self._calls["convolution"] += 1
        (tokens,) = self.kv_cache.extend(self.tree, [hidden[0].T], dim=0)
        if (history, hidden.device) not in self._convolution_indices:
            nodes, places = convolution_sequence(self.tree, history)
            indices = (nodes.clip(0), np.flatnonzero(nodes < 0), places)
            self._convolution_indices[history, hidden.device] = [to_device(index, hidden.device) for index in indices]
        gathered, zeros, kept = self._convolution_indices[history, hidden.device]
        sequence = tokens.index_select(0, gathered).index_fill_(0, zeros, 0)
        return convolution(sequence[None].mT)[0].T.index_select(0, kept)[None].mT

    def scan(self, scan: Scan, values: Sequence[Tensor], gates: Sequence[Tensor]) -> Tensor:
        """Scans `[*values, *gates]`, each `[1, nodes, ...]`. Gates of 0 must leave the state as it is."""
        self._calls["scan"] += 1
        inputs = self.kv_cache.extend(self.tree, [*values, *gates], dim=1)
        device = values[0].device
        if device not in self._plans:
            self._plans[device] = _ScanPlan(self.tree, device, packed=self._is_packed)
        on_tree = partial(self._plans[device].run, scan, len(gates))
        outcomes = _packed_outcomes.get()
        if outcomes is not None and self._calls["scan"] == 1:
            each_path = partial(_scan_each_path, scan, self.tree)
            _compare_with_gradients(on_tree, each_path, inputs)
            packed = partial(_ScanPlan(self.tree, device, packed=True).run, scan, len(gates))
            outcomes.append(not find_mismatch(partial(_compare_with_gradients, packed, each_path, inputs)))
        return on_tree(inputs)


class _ScanPlan:
    """A tree's stretches as indices on a device, which serve all layers."""

    def __init__(self, tree: PrefixTree, device: torch.device, *, packed: bool) -> None:
        self.device = device
        free_padding = _CPU_FREE_PADDING if has_cpu_kernels(device) else _ACCELERATOR_FREE_PADDING
        self.levels = stretch_levels(tree, free_padding, packed=packed)
        self.groups = [group for level in self.levels for group in level]
        nodes = np.concatenate([group.nodes.ravel() for group in self.groups])
        mask = np.concatenate([group.mask.ravel() for group in self.groups])
        place_of_node = np.flatnonzero(mask)[np.argsort(nodes[mask])]
        self.nodes = to_device(nodes, device)
        self.padding = to_device(np.flatnonzero(~mask), device)
        self.places = to_device(place_of_node[tree.num_cached :], device)
        # FLA caches what it derives from these tensors for as long as it gets the same ones, so all layers share them.
        self.borders = [self._borders_of(group) for group in self.groups]

    def run(self, scan: Scan, num_gates: int, inputs: Sequence[Tensor]) -> Tensor:
        """Scans `inputs`, each `[1, nodes, ...]`, level by level, starting each stretch from its parent's state."""
        # With a single gather and split for each input, the backward pass takes linear time.
        gathered = [tensor[0].index_select(0, self.nodes) for tensor in inputs]
        for gate in gathered[-num_gates:]:
            gate.index_fill_(0, self.padding, 0)
        sizes = [group.nodes.size for group in self.groups]
        by_group = zip(*(tensor.split(sizes) for tensor in gathered), strict=True)
        borders = iter(self.borders)
        outputs = []
        parent_states = None
        for level in self.levels:
            states = []
            for group in level:
                sequences = [tensor.unflatten(0, group.nodes.shape) for tensor in next(by_group)]
                initial_states = self._initial_states(group, parent_states)
                output, state = scan(sequences, initial_states, group.keeps_states, next(borders))
                outputs.append(output.flatten(0, 1))
                if state is not None:
                    states.append(state)
            parent_states = torch.cat(states) if states else None
        return torch.cat(outputs).index_select(0, self.places)[None]

    def _borders_of(self, group: Stretches) -> dict[str, Tensor]:
        if group.offsets is None:
            return {}
        # The copy on the host saves the kernel from waiting for the one on the device.
        return {"cu_seqlens": to_device(group.offsets, self.device), "cu_seqlens_cpu": to_device(group.offsets, CPU)}

    def _initial_states(self, group: Stretches, parent_states: Tensor | None) -> Tensor | None:
        if group.parents is None or parent_states is None:
            return None
        return parent_states.index_select(0, to_device(group.parents, self.device))


def _scan_each_path(scan: Scan, tree: PrefixTree, inputs: Sequence[Tensor]) -> Tensor:
    """Computes the same as `_ScanPlan.run`, but scans each path from its root and so passes no state on."""
    outputs = []
    lengths: Ints = np.diff(branch_offsets(tree))
    for path, length in zip(branch_paths(tree), lengths, strict=True):
        output, _ = scan([tensor[:, to_device(path, tensor.device)] for tensor in inputs], None, False, {})
        outputs.append(output[:, -length:])
    return torch.cat(outputs, dim=1)


def _compare_with_gradients(
    actual: Callable[[Sequence[Tensor]], Tensor],
    expected: Callable[[Sequence[Tensor]], Tensor],
    inputs: Sequence[Tensor],
) -> None:
    with with_gradients(inputs[0].device):
        leaves = [tensor.clone().detach().requires_grad_() for tensor in inputs]
        outputs = actual(leaves), expected(leaves)
        grad = torch.randn_like(outputs[0])
        with torch.autocast(grad.device.type, enabled=False):
            results = [[output, *torch.autograd.grad(output, leaves, grad)] for output in outputs]
    device = inputs[0].device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs[0].dtype
    assert_close(results[0], results[1], SCAN_TOLERANCE[dtype], floor=0.01)


def _modeling_module(mixer: nn.Module) -> ModuleType:
    return sys.modules[type(mixer).__module__]


def _dispatch(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    recurrence = _current.get()
    if recurrence is None:
        return original(*args, **kwargs)
    return _REPLACEMENTS[name](recurrence, original, *args, **kwargs)


def _convolution(
    recurrence: TreeRecurrence,
    original: Callable[..., Tensor],
    hidden_states: Tensor,
    weight: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    history = (weight.shape[-1] - 1) * kwargs.get("dilation", 1)
    return recurrence.convolve(lambda sequence: original(sequence, weight, *args, **kwargs), hidden_states, history)


def _delta_rule(
    recurrence: TreeRecurrence,
    original: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    def scan(
        sequences: Sequence[Tensor], states: Tensor | None, keeps_states: bool, borders: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        options = {"initial_state": states, "output_final_state": keeps_states, **borders} | _chunk_size(
            sequences[0], 64
        )
        query, key, value, g, beta = sequences
        return original(query, key, value, g=g, beta=beta, **kwargs | options)

    return recurrence.scan(scan, [query, key, value], [g, beta]), None


def _mamba2(
    recurrence: TreeRecurrence,
    original: Callable[..., Any],
    hidden_states: Tensor,
    dt: Tensor,
    decay: Tensor,
    b: Tensor,
    c: Tensor,
    **kwargs: Any,
) -> Tensor:
    if kwargs.get("z") is not None or kwargs.get("return_final_states"):
        raise Mismatch("its Mamba2 layers use their scan in an unknown way")
    # The time step is computed here, because inside the scan the bias and the lower limit would give padding a step.
    dt = dt.to(torch.promote_types(dt.dtype, torch.float32))
    bias = kwargs.pop("dt_bias", None)
    if bias is not None:
        dt = dt + bias
    if kwargs.pop("dt_softplus", False):
        dt = F.softplus(dt)
    dt = dt.clamp(*kwargs.pop("dt_limit", (0.0, math.inf)))

    def scan(
        sequences: Sequence[Tensor], states: Tensor | None, keeps_states: bool, borders: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        if borders:
            raise Mismatch("Mamba2's kernel takes no initial state for each part of a packed sequence")
        options = {"initial_states": states, "return_final_states": keeps_states}
        options |= _chunk_size(sequences[0], kwargs["chunk_size"])
        hidden_states, b, c, dt = sequences
        result = original(hidden_states, dt, decay, b, c, **kwargs | options)
        return result if keeps_states else (result, None)

    return recurrence.scan(scan, [hidden_states, b, c], [dt])


def _chunk_size(sequences: Tensor, largest: int) -> dict[str, Any]:
    """Chooses equal chunks on a CPU, where a scan pads each sequence to whole chunks. A GPU keeps its default."""
    if not has_cpu_kernels(sequences.device):
        return {}
    length = sequences.shape[1]
    num_chunks = math.ceil(length / largest)
    return {"chunk_size": math.ceil(length / num_chunks)}


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    _CONVOLUTION: _convolution,
    **dict.fromkeys(_DELTA_RULES, _delta_rule),
    _MAMBA2: _mamba2,
    _FUSED_MAMBA2: lambda *_, **__: None,  # None makes the layer call the convolution and the scan separately
}

"""Runs a model's forward pass on a batch, with its LM head replaced by the chunked one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from steelyard import compat
from steelyard.batching.layouts import Batch
from steelyard.batching.micro_batches import Packing, micro_batches
from steelyard.batching.targets import ShiftedExample
from steelyard.device_memory import trim_cache
from steelyard.devices import input_device, to_device
from steelyard.distributed import fsdp
from steelyard.example import Ints
from steelyard.model import introspect
from steelyard.model.forward.encoder import seq2seq_inputs
from steelyard.model.forward.kv_cache import KVCache
from steelyard.model.forward.outputs import check_length, logits_of
from steelyard.model.forward.padding import known_padding
from steelyard.model.forward.tree_attention import tree_inputs
from steelyard.model.forward.tree_recurrence import packed_scans
from steelyard.model.head.lm_head import HeadOutput, LogitTransform
from steelyard.model.head.running import Head, HeadRequest
from steelyard.model.kernels.cpu_last_layer import only_at_targets
from steelyard.model.kernels.cpu_packed_t5 import packed_inputs


@dataclass(frozen=True)
class FastPaths:
    """The fast paths that a model has been verified for."""

    packing: Packing
    # `linear`: a plain `nn.Linear`. `module`: a head that is called chunk by chunk. `dense`: the model's full logits.
    head: Literal["linear", "module", "dense"] = "dense"
    transform: LogitTransform | None = None
    trim_last_mlp: bool = False
    packed_scans: bool = False  # whether the kernel of the recurrent layers takes `cu_seqlens`


class ForwardOutput(NamedTuple):
    log_odds: Tensor  # [targets]; differentiable only if no `target_loss` was given
    is_argmax: Tensor  # [targets], whether no other token is more likely than the target
    loss: Tensor | None
    auxiliary_loss: Tensor | None  # times the model's coefficient
    extras: Mapping[str, Tensor]  # those that the request asks for


@contextmanager
def _padded_inputs(model: nn.Module, batch: Batch, kv_cache: KVCache) -> Iterator[dict[str, Ints]]:
    yield {"input_ids": batch.tokens, "attention_mask": batch.mask}


# For each `Batch.input_kind`, a context that patches the model as the layout needs, and yields the model's inputs.
_MODEL_INPUTS: dict[str, Callable[[nn.Module, Batch, KVCache], AbstractContextManager[dict[str, Ints]]]] = {
    "tree": tree_inputs,
    "padded": _padded_inputs,
    "seq2seq": seq2seq_inputs,
    "packed_seq2seq": packed_inputs,
}


def forward_batch(
    model: nn.Module,
    batch: Batch,
    paths: FastPaths,
    request: HeadRequest | None = None,
    kv_cache: KVCache | None = None,
) -> ForwardOutput:
    """Returns the log-odds of a batch's targets, and whatever else `request` asks for."""
    inner = introspect.unwrap(model)
    device = input_device(model)
    head = introspect.lm_head_of(model)
    hooks = _HeadHooks(batch, paths, request or HeadRequest())
    if kv_cache is None:
        kv_cache = KVCache()
    with ExitStack() as stack:
        stack.enter_context(known_padding(device, batch.has_padding))
        stack.enter_context(packed_scans(paths.packed_scans))
        inputs = stack.enter_context(_MODEL_INPUTS[batch.input_kind](inner, batch, kv_cache))
        if paths.trim_last_mlp:
            stack.enter_context(only_at_targets(inner, batch))
        if head is not None and paths.head != "dense":
            if fsdp.is_sharded(inner):
                stack.enter_context(head.register_forward_pre_hook(partial(hooks.run_while_gathered, inner)))
            else:
                stack.enter_context(head.register_forward_pre_hook(hooks.capture_hidden, prepend=True))
        # As a hook, the chunked head runs inside DDP's forward, and after a user's hook, which may change the logits.
        stack.enter_context(inner.register_forward_hook(hooks.compute_output))
        tensors = {name: to_device(array, device) for name, array in inputs.items()}
        # The hooks would break a compiled model's graph, so the uncompiled model runs.
        return ForwardOutput(*compat.uncompiled(model)(**tensors, use_cache=False, return_dict=True))


def forward_examples(
    model: nn.Module,
    examples: Sequence[ShiftedExample],
    paths: FastPaths,
    max_tokens: float,
    request: HeadRequest | None = None,
) -> Iterator[tuple[Batch, ForwardOutput]]:
    """Runs any number of examples in micro-batches. Without gradients, these share prefixes through a KV cache."""
    kv_cache = KVCache()
    for batch in micro_batches(examples, paths.packing, max_tokens, use_kv_cache=not torch.is_grad_enabled()):
        yield batch, forward_batch(model, batch, paths, request, kv_cache)
        trim_cache(input_device(model))


class _HeadHooks:
    """Captures the LM head's input and skips the head, so that `[tokens, vocabulary]` logits never exist."""

    def __init__(self, batch: Batch, paths: FastPaths, request: HeadRequest) -> None:
        self.batch = batch
        self.paths = paths
        self.request = request
        self.hidden: Tensor | None = None
        self.autocast_dtype: torch.dtype | None = None
        self.result: HeadOutput | None = None

    def capture_hidden(self, head: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        """Saves the LM head's input, and passes it an empty tensor."""
        if self.hidden is not None:  # a call from the chunked head
            return None
        self.hidden = args[0]
        device = args[0].device.type
        # Accelerate puts autocast inside the model's forward, so it has ended by the time of `compute_output`.
        if torch.is_autocast_enabled(device) and self.hidden.dtype != torch.float64:
            self.autocast_dtype = torch.get_autocast_dtype(device)
        return (self.hidden[:, :0], *args[1:])

    def run_while_gathered(self, model: nn.Module, head: nn.Module, args: tuple[Tensor, ...]) -> Any:
        """Runs the chunked head when the LM head is called, the only time at which FSDP is sure to have its weight.

        For the backward pass, FSDP gathers a module's weights when that module's output gets its gradient. The result
        cannot simply be the head's output, because FSDP may round outputs. Instead, the empty logits are made to depend
        on the result here, and `compute_output` makes the final result depend on the empty logits.
        """
        empty = self.capture_hidden(head, args)
        if empty is None:
            return None
        result = self._at_targets(model, args[0])
        self.result = result
        linked = [values for values in (result.loss, *result.extras.values()) if values is not None]
        link = result.log_odds[:0].sum()  # a zero that depends on the result
        for values in linked:
            link = link + values.reshape(-1)[:0].sum()
        return (empty[0] + link.to(empty[0]), *empty[1:])

    def compute_output(self, model: nn.Module, _: Any, output: Any) -> ForwardOutput:
        """A forward hook that replaces the model's output with that of the chunked head."""
        if self.result is None:
            # A verified head may still go uncalled: for a single token, Unsloth multiplies by its weight directly.
            result = self._at_targets(model, logits_of(model, output) if self.hidden is None else self.hidden)
        else:
            result = _depending_on(self.result, output.logits.sum().to(self.result.log_odds))
        self.hidden = self.result = None

        auxiliary_loss = None
        coefficient = introspect.auxiliary_coefficient(model)
        if coefficient and isinstance(getattr(output, "aux_loss", None), Tensor):
            auxiliary_loss = coefficient * output.aux_loss
        return ForwardOutput(result.log_odds, result.is_argmax, result.loss, auxiliary_loss, dict(result.extras))

    def _at_targets(self, model: nn.Module, states: Tensor) -> HeadOutput:
        """Runs the head on `[sequences, length, width]` at the positions of the targets."""
        length = self.batch.tokens.shape[1]
        check_length(states.shape[1], length, is_tree=self.batch.tree is not None)
        states = states[:, -length:].flatten(0, 1)  # prompt tuning puts virtual tokens in front
        head = Head()
        if self.hidden is not None and self.paths.transform is not None:
            head = Head(
                introspect.lm_head_of(model),
                self.paths.transform,
                is_linear=self.paths.head == "linear",
                final_bias=getattr(introspect.transformer_of(model), "final_logits_bias", None),
                autocast_dtype=self.autocast_dtype,
            )
        return head(states, self.batch.targets, self.request)


def _depending_on(result: HeadOutput, zero: Tensor) -> HeadOutput:
    """Adds `zero` to the differentiable results, so that the backward pass goes through it."""
    extras = {name: values + zero if values.requires_grad else values for name, values in result.extras.items()}
    if result.loss is None:
        return result._replace(log_odds=result.log_odds + zero, extras=extras)
    return result._replace(loss=result.loss + zero, extras=extras)

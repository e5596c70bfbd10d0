"""Runs a model's own forward pass on a batch, with the head's work taken over."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from steelyard.batching.layouts import Batch
from steelyard.batching.micro_batches import Packing, micro_batches
from steelyard.batching.targets import ShiftedExample
from steelyard.devices import input_device, to_device
from steelyard.distributed import fsdp
from steelyard.model import introspect
from steelyard.model.encoder import each_source_once, encoder_inputs
from steelyard.model.kernels.cpu_last_layer import only_where_read
from steelyard.model.lm_head import HeadOutput, LogitTransform, TargetLoss, any_head, linear_head, two_pass_head
from steelyard.model.tree_attention import Carried, tree_attention_on


@dataclass(frozen=True)
class FastPaths:
    """The shortcuts that a model may take.

    `head` is `fused` for a plain linear head, `module` for a head that has to be called chunk by chunk, and
    `dense` where only the model's own logits will do. With `trims`, the last MLP skips what is not read.
    """

    packing: Packing
    head: Literal["fused", "module", "dense"] = "dense"
    transform: LogitTransform | None = None
    trims: bool = False


class ForwardOutput(NamedTuple):
    log_odds: Tensor  # [reads]; differentiable only where no loss was asked for
    is_greedy: Tensor  # [reads], whether no other token is more likely than the target
    loss: Tensor | None
    auxiliary_loss: Tensor | None  # times the model's own coefficient


def forward_batch(
    model: nn.Module,
    batch: Batch,
    paths: FastPaths,
    target_loss: TargetLoss | None = None,
    carried: Carried | None = None,
) -> ForwardOutput:
    """The log-odds of a batch's reads and, if `target_loss` is given, its sum over the batch's slots."""
    inner, device = introspect.unwrap(model), input_device(model)
    head = introspect.lm_head_of(model)
    # The mask is passed even where it is all ones: without it, transformers waits for the device to see
    # whether the position ids restart.
    inputs = {"input_ids": batch.tokens, "attention_mask": batch.mask}
    with ExitStack() as stack:
        if batch.tree is not None:
            inputs["position_ids"] = batch.tree.depth[None, batch.tree.carried :]
            stack.enter_context(tree_attention_on(inner, batch.tree, Carried() if carried is None else carried))
            if paths.trims:
                stack.enter_context(only_where_read(inner, batch))
        if (sources := batch.sources) is not None:
            inputs = {name: array[sources.of_row] for name, array in encoder_inputs(model, sources).items()}
            inputs |= {"decoder_input_ids": batch.tokens, "decoder_attention_mask": batch.mask}
            stack.enter_context(each_source_once(model, sources))
        takeover = _Takeover(batch, paths, target_loss)
        if head is not None and paths.head != "dense":
            stack.enter_context(takeover.holding_back(head))
        # As a hook, the head's work runs inside DDP's forward. It must come before FSDP's own hook, which
        # frees the head's weight, and otherwise after a user's, which may change the logits.
        stack.enter_context(inner.register_forward_hook(takeover.finish, prepend=fsdp.is_sharded(inner)))
        caller = model._modules.get("_orig_mod") or model  # hooks would only break a compiled graph
        tensors = {name: to_device(array, device) for name, array in inputs.items()}
        return ForwardOutput(*caller(**tensors, use_cache=False, return_dict=True))


def forward_examples(
    model: nn.Module, rows: Sequence[ShiftedExample], paths: FastPaths, max_tokens: float
) -> Iterator[tuple[Batch, ForwardOutput]]:
    """Reads any number of rows. Without gradients, a prefix is computed once however many batches share it."""
    carried = Carried()
    for batch in micro_batches(rows, paths.packing, max_tokens, carry=not torch.is_grad_enabled()):
        yield batch, forward_batch(model, batch, paths, carried=carried)


class _Takeover:
    """Keeps the head's input and hands the head nothing; then turns the model's output into a `ForwardOutput`."""

    def __init__(self, batch: Batch, paths: FastPaths, target_loss: TargetLoss | None) -> None:
        self.batch, self.paths, self.target_loss = batch, paths, target_loss
        self.hidden: Tensor | None = None
        self.autocast_dtype: torch.dtype | None = None

    @contextmanager
    def holding_back(self, head: nn.Module) -> Iterator[None]:
        with head.register_forward_pre_hook(self._keep_input, prepend=True):
            yield

    def _keep_input(self, head: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if self.hidden is not None:  # our own calls of the head
            return None
        self.hidden, device = args[0], args[0].device.type
        # Accelerate puts autocast inside the model's forward, so it is over by the time of `finish`.
        if torch.is_autocast_enabled(device) and self.hidden.dtype != torch.float64:
            self.autocast_dtype = torch.get_autocast_dtype(device)
        return (self.hidden[:, :0], *args[1:])

    def finish(self, model: nn.Module, _: Any, output: Any) -> ForwardOutput:
        targets = self.batch.targets
        first_of_unique, unique_of_target = targets.unique
        states = output.logits if self.paths.head == "dense" else self.hidden
        if states is None:
            raise NotImplementedError("its head is never called")
        # Prompt tuning puts tokens of its own in front.
        states = states[:, -self.batch.tokens.shape[1] :].flatten(0, 1)
        states = states.index_select(0, to_device(targets.position[first_of_unique], states.device))
        result = self._run_head(model, states, to_device(targets.target[first_of_unique], states.device))
        self.hidden = None
        unique = to_device(unique_of_target, result.log_odds.device)
        coefficient, auxiliary = introspect.auxiliary_coefficient(model), getattr(output, "aux_loss", None)
        auxiliary = coefficient * auxiliary if coefficient and isinstance(auxiliary, Tensor) else None
        return ForwardOutput(result.log_odds[unique], result.is_greedy[unique], result.loss, auxiliary)

    def _run_head(self, model: nn.Module, states: Tensor, targets: Tensor) -> HeadOutput:
        transform, head = self.paths.transform, introspect.lm_head_of(model)
        if transform is None or head is None:
            return any_head(lambda logits: logits, states, targets, states.shape[-1], self.target_loss)
        late_bias = getattr(introspect.transformer_of(model), "final_logits_bias", None)
        if self.paths.head == "fused":
            assert isinstance(head, nn.Linear)
            bias = head.bias
            if late_bias is not None:
                bias = late_bias[0] if bias is None else bias + late_bias[0]
            hidden = states.to(self.autocast_dtype or head.weight.dtype)
            if self.target_loss is None and torch.is_grad_enabled():
                return two_pass_head(hidden, head.weight, bias, targets, transform)
            return linear_head(hidden, head.weight, bias, targets, transform, self.target_loss)

        def logits_of(hidden: Tensor) -> Tensor:
            logits = head(hidden[None])[0]
            return transform(logits if late_bias is None else logits + late_bias)

        with torch.autocast(states.device.type, self.autocast_dtype, enabled=self.autocast_dtype is not None):
            return any_head(logits_of, states, targets, transform.width, self.target_loss)

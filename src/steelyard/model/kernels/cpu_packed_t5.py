"""Runs T5 without padding: its sources are packed into one sequence, and its targets into another.

Attention runs example by example, which suits a CPU. T5's positions are relative, so one bias serves every example.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from steelyard import compat
from steelyard.batching.layouts import Batch
from steelyard.devices import has_cpu_kernels, input_device, to_device
from steelyard.example import Ints
from steelyard.logging import temporarily
from steelyard.model import introspect, patches
from steelyard.settings.fast_paths import is_on

_NAME = "steelyard_packed_t5"


class Attention(Protocol):
    """What takes the place of T5's attention. `attention` is the layer that asks."""

    def position_bias(self, attention: Any) -> Tensor:
        """Returns the bias that `attend` gets in each self-attention layer of the encoder or the decoder."""

    def attend(self, attention: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, **options: Any) -> Tensor:
        """Attends from `[1, heads, tokens, head size]` to `[1, tokens, heads, head size]`. `options` are SDPA's."""


@dataclass
class _Packed:
    """Attention within each of several packed examples."""

    source_lengths: list[int]
    target_lengths: list[int]
    source_of_target: list[int]
    _biases: dict[tuple[int, int], tuple[Tensor, Tensor]] = field(default_factory=dict)

    def position_bias(self, attention: Any) -> Tensor:
        longest = max(self._query_lengths(attention))
        return type(attention).compute_bias(attention, longest, longest)

    def attend(self, attention: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, **options: Any) -> Tensor:
        lengths = self._query_lengths(attention)
        is_cross_attention = attention.is_decoder and not attention.is_causal
        key_lengths = self.source_lengths if is_cross_attention else lengths
        keys = key.split(key_lengths, dim=2)
        values = value.split(key_lengths, dim=2)
        outputs = []
        for index, part in enumerate(query.split(lengths, dim=2)):
            if is_cross_attention:
                seen = self.source_of_target[index]
                mask = None
            else:
                seen = index
                mask = self._cut(bias, lengths[index], attention.is_causal)
            output = F.scaled_dot_product_attention(part, keys[seen], values[seen], mask, **options)
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, dim=1)

    def _query_lengths(self, attention: Any) -> list[int]:
        return self.target_lengths if attention.is_decoder else self.source_lengths

    def _cut(self, longest: Tensor, length: int, is_causal: bool) -> Tensor:
        """Cuts the longest example's bias to `[1, heads, length, length]`, once for all layers."""
        key = id(longest), length
        if key not in self._biases:
            bias = longest[:, :, :length, :length].contiguous()
            if is_causal:
                bias = bias + bias.new_full((length, length), -torch.inf).triu(1)
            self._biases[key] = bias, longest  # keeping `longest` alive stops another tensor from reusing its id
        return self._biases[key][0]


_current: ContextVar[Attention] = ContextVar("packed_t5")


def can_pack(model: nn.Module) -> bool:
    transformer = introspect.transformer_of(model)
    is_t5 = transformer.config.model_type in ("t5", "mt5") and compat.can_replace_attention(transformer)
    return is_t5 and has_cpu_kernels(input_device(model)) and is_on("cpu_packed_t5") and is_on("padded_batches")


@contextmanager
def packed_inputs(model: nn.Module, batch: Batch, kv_cache: object) -> Iterator[dict[str, Ints]]:
    """Yields a padded batch's inputs without their padding. The decoder's output is padded again, for the LM head."""
    sources = batch.sources
    assert sources is not None
    packed = _Packed(sources.mask.sum(axis=1).tolist(), batch.mask.sum(axis=1).tolist(), sources.of_sequence.tolist())

    def pad(_: nn.Module, __: Any, output: Any) -> None:
        states = output.last_hidden_state[0]  # [tokens, hidden size]
        padded = states.new_zeros(batch.mask.size, states.shape[1])
        padded = padded.index_copy(0, to_device(np.flatnonzero(batch.mask), states.device), states)
        output.last_hidden_state = padded.unflatten(0, batch.mask.shape)

    with (
        patches.also_in_backward(model, partial(replaced_attention, model, packed)),
        introspect.transformer_of(model).get_decoder().register_forward_hook(pad),
    ):
        yield {
            "input_ids": sources.tokens[sources.mask > 0][None],
            "decoder_input_ids": batch.tokens[batch.mask > 0][None],
        }


def encode(model: nn.Module, sources: Sequence[Ints]) -> tuple[Tensor, ...]:
    """Returns the encoder's output for each source, `[tokens, hidden size]`, computed in one packed sequence."""
    lengths = [len(source) for source in sources]
    tokens = to_device(np.concatenate(sources)[None], input_device(model), torch.long)
    with replaced_attention(model, _Packed(lengths, [], [])):
        output = introspect.transformer_of(model).get_encoder()(input_ids=tokens, return_dict=True)
    return output.last_hidden_state[0].split(lengths)


@contextmanager
def replaced_attention(model: nn.Module, replacement: Attention) -> Iterator[None]:
    AttentionInterface.register(_NAME, _attend)
    with ExitStack() as stack:
        stack.enter_context(temporarily(_current, replacement))
        stack.enter_context(compat.attention_implementation(introspect.configs_in(model), _NAME))
        for module in introspect.attention_modules(model):
            if vars(module).get("has_relative_attention_bias"):
                stack.enter_context(patches.replaced_attribute(module, "compute_bias", partial(_position_bias, module)))
        yield


def _position_bias(module: nn.Module, *_: Any, **__: Any) -> Tensor:
    return _current.get().position_bias(module)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    dropout: float,
    scaling: float,
    position_bias: Tensor,
    **_: Any,
) -> tuple[Tensor, None]:
    return _current.get().attend(module, query, key, value, position_bias, dropout_p=dropout, scale=scaling), None

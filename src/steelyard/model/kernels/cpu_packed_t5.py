"""Runs T5 without padding: its sources are packed into one sequence, and its targets into another.

Attention runs example by example, which suits a CPU. T5's positions are relative, so one bias serves every example.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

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


@dataclass
class _Packed:
    source_lengths: list[int]
    target_lengths: list[int]
    source_of_target: list[int]
    _biases: dict[tuple[int, int], tuple[Tensor, Tensor]] = field(default_factory=dict)

    def lengths(self, attention: Any) -> list[int]:
        """Returns the lengths of the examples' queries in this attention layer."""
        return self.target_lengths if attention.is_decoder else self.source_lengths

    def bias(self, longest: Tensor, length: int, is_causal: bool) -> Tensor:
        """Cuts the longest example's bias to `[1, heads, length, length]`, once for all layers."""
        key = id(longest), length
        if key not in self._biases:
            bias = longest[:, :, :length, :length].contiguous()
            if is_causal:
                bias = bias + bias.new_full((length, length), -torch.inf).triu(1)
            self._biases[key] = bias, longest  # keeping `longest` alive stops another tensor from reusing its id
        return self._biases[key][0]


_current: ContextVar[_Packed] = ContextVar("packed_t5")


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
        patches.also_in_backward(model, partial(_packed_attention, model, packed)),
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
    with _packed_attention(model, _Packed(lengths, [], [])):
        output = introspect.transformer_of(model).get_encoder()(input_ids=tokens, return_dict=True)
    return output.last_hidden_state[0].split(lengths)


@contextmanager
def _packed_attention(model: nn.Module, packed: _Packed) -> Iterator[None]:
    AttentionInterface.register(_NAME, _attend)
    with ExitStack() as stack:
        stack.enter_context(temporarily(_current, packed))
        stack.enter_context(compat.attention_implementation(introspect.configs_in(model), _NAME))
        for module in introspect.attention_modules(model):
            if vars(module).get("has_relative_attention_bias"):
                longest = partial(_bias_of_length, module, max(packed.lengths(module), default=0))
                stack.enter_context(patches.replaced_attribute(module, "compute_bias", longest))
        yield


def _bias_of_length(attention: Any, length: int, *_: int, **options: Any) -> Tensor:
    return type(attention).compute_bias(attention, length, length, **options)


def _attend(
    module: Any,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    dropout: float,
    scaling: float,
    position_bias: Tensor,
    **_: Any,
) -> tuple[Tensor, None]:
    packed = _current.get()
    lengths = packed.lengths(module)
    is_cross_attention = module.is_decoder and not module.is_causal
    key_lengths = packed.source_lengths if is_cross_attention else lengths
    keys = key.split(key_lengths, dim=2)
    values = value.split(key_lengths, dim=2)
    outputs = []
    for index, part in enumerate(query.split(lengths, dim=2)):
        if is_cross_attention:
            seen = packed.source_of_target[index]
            bias = None
        else:
            seen = index
            bias = packed.bias(position_bias, lengths[index], module.is_causal)
        output = F.scaled_dot_product_attention(part, keys[seen], values[seen], bias, dropout, scale=scaling)
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1), None  # [1, tokens, heads, head size]

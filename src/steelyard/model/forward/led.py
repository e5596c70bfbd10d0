"""Builds LED's global attention mask, and runs its encoder's attention through SDPA.

transformers' code for that attention copies a band of scores several times in each layer.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steelyard import compat
from steelyard.batching.layouts import Sources, padded
from steelyard.devices import input_device
from steelyard.distributed import fsdp
from steelyard.example import Ints
from steelyard.logging import warn_once
from steelyard.model import introspect, patches
from steelyard.model.forward.verify import (
    assert_close,
    cached,
    find_model_mismatch,
    model_tolerance,
    precision_in_use,
    probing,
)
from steelyard.model.structure import found_once

_GLOBAL_MASK = "global_attention_mask"
_NUM_GLOBAL = "steelyard_num_global"


def extra_inputs(model: nn.Module, sources: Sources) -> dict[str, Ints]:
    """Returns the global attention mask, `[sources, length]`, if the model takes one. By default token 0 is global."""
    if _GLOBAL_MASK not in inspect.signature(type(introspect.transformer_of(model)).forward).parameters:
        return {}
    masks = [source.inputs.get(_GLOBAL_MASK, np.arange(len(source.tokens)) == 0) for source in sources.distinct]
    return {_GLOBAL_MASK: padded(masks)[0]}


def faster_forwards(model: nn.Module, precision: str) -> dict[nn.Module, Callable[..., Any]]:
    """Maps the encoder's attention modules to `attend`, once that is verified on the first of them."""
    attentions = [module for module in _encoder_attentions(model) if "forward" not in vars(module)]
    if not attentions or fsdp.is_sharded(model):  # a sharded layer cannot run by itself
        return {}

    in_use = precision_in_use(model, precision)

    def verify() -> str | None:
        with probing(model, in_use):
            return find_model_mismatch(model, lambda: _check(model, attentions[0]))

    has_weights = not compat.is_fake(next(model.parameters()))
    mismatch = cached(attentions[0], (__name__, in_use), verify) if has_weights else None
    if mismatch:
        warn_once(f"LED: {mismatch}, so its encoder keeps transformers' attention, which is slower.")
        return {}
    return {module: partial(attend, module) for module in attentions}


@found_once
def _encoder_attentions(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ == "LEDEncoderSelfAttention"]


def narrow_mask(model: nn.Module) -> AbstractContextManager[None]:
    """Returns a context in which the encoder builds only one row of its `[length, length]` mask. It uses no other.

    The whole mask and its copies take 4 GB at 16,384 tokens.
    """
    modeling = sys.modules[type(introspect.transformer_of(model)).__module__]
    if not modeling.__name__.endswith(".modeling_led") or not hasattr(modeling, compat.LED_MASK_FUNCTION):
        return nullcontext()

    def one_row(original: Callable[..., Tensor], mask: Tensor, dtype: torch.dtype, tgt_len: int = 1) -> Tensor:
        return original(mask, dtype, tgt_len)

    return patches.shared_wrapper(modeling, compat.LED_MASK_FUNCTION, one_row)


def attend(
    module: Any,
    hidden_states: Tensor,  # [sequences, length, hidden size]; the length is a multiple of the window
    attention_mask: Tensor,  # [sequences, length]: below 0 on padding, above 0 on global tokens
    **_: Any,
) -> tuple[Tensor]:
    """Attends block by block. A token sees its window and the global tokens; a global token sees every token."""
    radius = module.one_sided_attn_window_size
    dropout = module.dropout if module.training else 0.0
    is_padding = attention_mask < 0
    is_global = attention_mask > 0
    # The positions of each sequence's global tokens. Other positions fill the list up, and `is_real` masks those.
    num_global = _most_global_tokens(attention_mask)
    global_positions = is_global.int().argsort(dim=1, descending=True, stable=True)[:, :num_global]
    is_real = is_global.gather(1, global_positions)
    index = global_positions[..., None].expand(-1, -1, hidden_states.shape[2])

    def split_heads(states: Tensor) -> Tensor:
        return states.unflatten(2, (module.num_heads, -1)).transpose(1, 2)

    def attention(query: Tensor, key: Tensor, value: Tensor, allowed: Tensor) -> Tensor:
        output = F.scaled_dot_product_attention(
            split_heads(query), split_heads(key), split_heads(value), allowed[:, None], dropout
        )
        return output.transpose(1, 2).flatten(2)

    key = module.key(hidden_states)
    value = module.value(hidden_states)
    global_key = key.gather(1, index)
    global_value = value.gather(1, index)

    # Each block of `radius` queries attends to the global tokens, to itself and to the two blocks next to it.
    positions = torch.arange(hidden_states.shape[1], device=hidden_states.device)[None].split(radius, dim=1)
    keys = key.split(radius, dim=1)
    values = value.split(radius, dim=1)
    is_local = (attention_mask == 0).split(radius, dim=1)
    outputs = []
    for block, query in enumerate(module.query(hidden_states).split(radius, dim=1)):
        nearby = slice(max(block - 1, 0), block + 2)
        distance = (positions[block].T - torch.cat(positions[nearby], dim=1)).abs()
        near = (distance <= radius) & torch.cat(is_local[nearby], dim=1)[:, None]
        # Padding sees itself, so that its softmax has something to sum.
        near |= (distance == 0) & is_padding[:, positions[block][0], None]
        allowed = torch.cat([is_real[:, None].expand(-1, query.shape[1], -1), near], dim=2)
        key_value = torch.cat([global_key, *keys[nearby]], dim=1), torch.cat([global_value, *values[nearby]], dim=1)
        outputs.append(attention(query, *key_value, allowed))
    output = torch.cat(outputs, dim=1).masked_fill(is_padding[..., None], 0)

    # The global tokens attend to every token, through projections of their own.
    if num_global:
        key_value = module.key_global(hidden_states), module.value_global(hidden_states)
        global_output = attention(module.query_global(hidden_states.gather(1, index)), *key_value, ~is_padding[:, None])
        output = output.scatter(1, index, torch.where(is_real[..., None], global_output, output.gather(1, index)))
    return (output,)


def _most_global_tokens(attention_mask: Tensor) -> int:
    """Returns the most global tokens in one sequence. Counting waits for the GPU, so the mask keeps the result."""
    if _NUM_GLOBAL not in vars(attention_mask):
        vars(attention_mask)[_NUM_GLOBAL] = int((attention_mask > 0).sum(dim=1).max())
    return vars(attention_mask)[_NUM_GLOBAL]


def _check(model: nn.Module, module: Any) -> None:
    device = input_device(model)
    length = 4 * module.one_sided_attn_window_size
    hidden = torch.randn(1, length, module.embed_dim, device=device).to(next(model.parameters()).dtype)
    mask = torch.zeros(1, length, dtype=hidden.dtype, device=device)
    mask[0, -2:] = torch.finfo(hidden.dtype).min  # padding
    mask[0, [0, length // 2 - 1]] = torch.finfo(hidden.dtype).max  # global tokens
    expected = module(hidden, mask, mask < 0, mask > 0, True)[0]
    assert_close([attend(module, hidden, mask)[0]], [expected], model_tolerance(model))

"""The attention of LED's encoder through SDPA. Its own code copies a band of scores several times in each layer."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steelyard.devices import input_device
from steelyard.distributed import fsdp
from steelyard.logging import warn_once
from steelyard.model.verify import fault_of, probing, rounding_tolerance

_faults: WeakKeyDictionary[nn.Module, str | None] = WeakKeyDictionary()


def replaceable_attentions(model: nn.Module) -> list[nn.Module]:
    """The modules whose `forward` may give way to `attend`, which is first held against one of them."""
    found = [m for m in model.modules() if type(m).__name__ == "LEDEncoderSelfAttention" and "forward" not in vars(m)]
    if not found or fsdp.is_sharded(model):  # a sharded layer cannot be tried by itself
        return []
    if found[0] not in _faults:
        with probing(model):
            _faults[found[0]] = fault_of(lambda: _check(model, found[0]))
    if fault := _faults[found[0]]:
        warn_once(f"LED: {fault}, so its encoder keeps its own attention, which is slower.")
        return []
    return found


def attend(
    module: Any,
    hidden_states: Tensor,  # [rows, length, width]; the length is a multiple of the window
    attention_mask: Tensor,  # [rows, length]: below 0 on padding, above 0 on global tokens
    **_: Any,
) -> tuple[Tensor]:
    """A token sees its window and the global tokens. A global token sees all, through projections of its own."""
    reach, dropout = module.one_sided_attn_window_size, module.dropout * module.training
    is_padding, is_global = attention_mask < 0, attention_mask > 0
    # Each row's global tokens, filled up with others that `real` masks.
    places = is_global.int().argsort(dim=1, descending=True, stable=True)[:, : int(is_global.sum(dim=1).max())]
    real, index = is_global.gather(1, places), places[..., None].expand(-1, -1, hidden_states.shape[2])

    def attention(query: Tensor, key: Tensor, value: Tensor, allowed: Tensor) -> Tensor:
        query, key, value = (own.unflatten(2, (module.num_heads, -1)).transpose(1, 2) for own in (query, key, value))
        return F.scaled_dot_product_attention(query, key, value, allowed[:, None], dropout).transpose(1, 2).flatten(2)

    key, value = module.key(hidden_states), module.value(hidden_states)
    global_key, global_value = key.gather(1, index), value.gather(1, index)
    positions = torch.arange(hidden_states.shape[1], device=hidden_states.device)[None].split(reach, dim=1)
    keys, values, local = (own.split(reach, dim=1) for own in (key, value, attention_mask == 0))
    outputs = []
    for block, query in enumerate(module.query(hidden_states).split(reach, dim=1)):
        around = slice(max(block - 1, 0), block + 2)
        distance = (positions[block].T - torch.cat(positions[around], dim=1)).abs()
        # Padding sees itself, so that its softmax has something to sum.
        near = (distance <= reach) & torch.cat(local[around], dim=1)[:, None]
        near |= (distance == 0) & is_padding[:, positions[block][0], None]
        allowed = torch.cat([real[:, None].expand(-1, query.shape[1], -1), near], dim=2)
        seen = torch.cat([global_key, *keys[around]], dim=1), torch.cat([global_value, *values[around]], dim=1)
        outputs.append(attention(query, *seen, allowed))
    output = torch.cat(outputs, dim=1).masked_fill(is_padding[..., None], 0)
    if places.numel():
        seen = module.key_global(hidden_states), module.value_global(hidden_states)
        of_global = attention(module.query_global(hidden_states.gather(1, index)), *seen, ~is_padding[:, None])
        output = output.scatter(1, index, torch.where(real[..., None], of_global, output.gather(1, index)))
    return (output,)


def _check(model: nn.Module, module: Any) -> None:
    device, length = input_device(model), 4 * module.one_sided_attn_window_size
    hidden = torch.randn(1, length, module.embed_dim, device=device).to(next(model.parameters()).dtype)
    mask = torch.zeros(1, length, dtype=hidden.dtype, device=device)
    mask[0, -2:], mask[0, [0, length // 2 - 1]] = torch.finfo(hidden.dtype).min, torch.finfo(hidden.dtype).max
    (expected, *_), (actual,) = module(hidden, mask, mask < 0, mask > 0, True), attend(module, hidden, mask)
    if not (actual - expected).float().norm() <= rounding_tolerance(model) * expected.float().norm():
        raise NotImplementedError("blocks of attention change its results")

"""The encoder's side of an encoder-decoder."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steelyard.batching.layouts import Sources, padded
from steelyard.batching.targets import Ints
from steelyard.devices import to_device
from steelyard.errors import SteelyardError
from steelyard.model import introspect


def start_token(model: nn.Module) -> int:
    """The decoder's first input, as the model's own training has it."""
    transformer = introspect.transformer_of(model)
    name = type(transformer).__name__
    owners = (transformer.config, transformer.generation_config, introspect.text_config(model))
    found = (getattr(owner, key, None) for key in ("decoder_start_token_id", "bos_token_id") for owner in owners)
    token = next((token for token in found if token is not None), None)
    if token is None:
        raise SteelyardError(f"{name} names no first token for its decoder. Set config.decoder_start_token_id.")
    try:
        own = int(transformer.prepare_decoder_input_ids_from_labels(torch.tensor([[7, 8, 9]]))[0, 0])
    except (AttributeError, ValueError):  # it has no shift of its own, or no pad token for that
        return token
    if own == 9 != token:
        raise SteelyardError(f"{name} starts its decoder on the target's last token, which Steelyard cannot do.")
    return own


def encoder_inputs(model: nn.Module, sources: Sources) -> dict[str, Ints]:
    """The encoder's arguments, with a row for each distinct source."""
    inputs = {"input_ids": sources.tokens, "attention_mask": sources.mask}
    if "global_attention_mask" in inspect.signature(type(introspect.transformer_of(model)).forward).parameters:
        masks = [s.inputs.get("global_attention_mask", np.arange(len(s.tokens)) == 0) for s in sources.distinct]
        inputs["global_attention_mask"], _ = padded(masks)
    return inputs


@contextmanager
def each_source_once(model: nn.Module, sources: Sources) -> Iterator[None]:
    """Inside, the model is given a source for each target, and its encoder reads only the distinct ones."""
    firsts = np.unique(sources.of_row, return_index=True)[1]

    def distinct(value: Any) -> Any:
        return value[to_device(firsts, value.device)] if isinstance(value, Tensor) else value

    def narrow(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        return tuple(map(distinct, args)), {name: distinct(value) for name, value in kwargs.items()}

    def widen(_: nn.Module, __: Any, output: Any) -> None:
        states = output.last_hidden_state
        output.last_hidden_state = states.index_select(0, to_device(sources.of_row, states.device))

    with ExitStack() as stack:
        if len(firsts) < len(sources.of_row):
            encoder = introspect.transformer_of(model).get_encoder()
            stack.enter_context(encoder.register_forward_pre_hook(narrow, with_kwargs=True))
            stack.enter_context(encoder.register_forward_hook(widen))
        yield

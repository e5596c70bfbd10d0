"""The inputs of an encoder-decoder model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steelyard.batching.layouts import Batch, Sources
from steelyard.devices import to_device
from steelyard.errors import SteelyardError
from steelyard.example import Ints
from steelyard.model import introspect
from steelyard.model.forward import led


def start_token(model: nn.Module) -> int:
    """Returns the decoder's first input, as the model uses it when it is given labels."""
    transformer = introspect.transformer_of(model)
    name = type(transformer).__name__
    configured = _configured_start_token(model)
    if configured is None:
        raise SteelyardError(f"{name} names no first token for its decoder. Set config.decoder_start_token_id.")
    labels = [7, 8, 9]
    try:
        token = int(transformer.prepare_decoder_input_ids_from_labels(torch.tensor([labels]))[0, 0])
    except (AttributeError, ValueError):  # it does not shift labels, or has no pad token for that
        return configured
    if token == labels[-1] and token != configured:
        raise SteelyardError(f"{name} starts its decoder on the target's last token, which Steelyard cannot do.")
    return token


def _configured_start_token(model: nn.Module) -> int | None:
    transformer = introspect.transformer_of(model)
    configs = (transformer.config, transformer.generation_config, introspect.text_config(model))
    for key in ("decoder_start_token_id", "bos_token_id"):
        for config in configs:
            token = getattr(config, key, None)
            if token is not None:
                return token
    return None


def encoder_inputs(model: nn.Module, sources: Sources) -> dict[str, Ints]:
    """Returns the encoder's arguments, each `[distinct sources, length]`."""
    return {"input_ids": sources.tokens, "attention_mask": sources.mask, **led.extra_inputs(model, sources)}


@contextmanager
def seq2seq_inputs(model: nn.Module, batch: Batch, kv_cache: object) -> Iterator[dict[str, Ints]]:
    """Yields inputs with a source for each sequence. Hooks make the encoder encode each distinct source only once."""
    sources = batch.sources
    assert sources is not None
    first_sequences = np.unique(sources.of_sequence, return_index=True)[1]

    def distinct(value: Any) -> Any:
        return value[to_device(first_sequences, value.device)] if isinstance(value, Tensor) else value

    def deduplicate(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        return tuple(map(distinct, args)), {name: distinct(value) for name, value in kwargs.items()}

    def expand(_: nn.Module, __: Any, output: Any) -> None:
        states = output.last_hidden_state
        output.last_hidden_state = states.index_select(0, to_device(sources.of_sequence, states.device))

    inputs = {name: array[sources.of_sequence] for name, array in encoder_inputs(model, sources).items()}
    with ExitStack() as stack:
        if len(first_sequences) < len(sources.of_sequence):
            encoder = introspect.transformer_of(model).get_encoder()
            stack.enter_context(encoder.register_forward_pre_hook(deduplicate, with_kwargs=True))
            stack.enter_context(encoder.register_forward_hook(expand))
        yield inputs | {"decoder_input_ids": batch.tokens, "decoder_attention_mask": batch.mask}

"""What a model and a device can take."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import nn

from steelyard.batching.targets import ShiftedExample
from steelyard.data.truncation import stack_positions
from steelyard.devices import input_device, is_out_of_memory
from steelyard.errors import SteelyardError
from steelyard.model import introspect

Result = TypeVar("Result")
# Past these, larger forward passes are no faster.
_CPU_TOKENS, _ACCELERATOR_TOKENS = 1024, 16384
_FEWEST_TOKENS = 256
_HOST_BYTES = 2**30  # for the activations of one pass, or for the cache of one batch


def retry_out_of_memory(work: Callable[[], Result], shrink: Callable[[], None]) -> Result:
    """Calls `work` until it fits. `shrink` is called after each failure, and raises if the work can get no smaller."""
    while True:
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        shrink()  # outside the handler, whose traceback keeps the failed attempt's tensors alive


def check_rows(model: nn.Module, rows: Sequence[ShiftedExample]) -> None:
    """Refuses on the host what would be an index error, or a dead device, in the model."""
    transformer = introspect.transformer_of(model)
    embeddings = transformer.get_input_embeddings()
    vocabulary = getattr(embeddings, "num_embeddings", None) or introspect.text_config(model).vocab_size
    seq2seq = introspect.has_encoder(model)
    longest = stack_positions(transformer.config, "target") if seq2seq else _position_table_size(model)
    longest_source = stack_positions(transformer.config, "source") if seq2seq else None
    for row in rows:
        if (row.source is not None) != seq2seq:
            has, lacks = ("no source", "an encoder") if seq2seq else ("a source", "no encoder")
            raise SteelyardError(
                f"Example {row.example_index} has {has}, but the model has {lacks}. Pass model= to sy.encode."
            )
        source = row.inputs[:0] if row.source is None else row.source.tokens
        if longest_source and len(source) > longest_source:
            raise SteelyardError(
                f"The source of example {row.example_index} has {len(source):,} tokens, but the encoder has "
                f"{longest_source:,} positions. Pass model= to sy.encode."
            )
        highest = max(tokens.max(initial=0) for tokens in (row.inputs, row.target, source))
        if highest >= vocabulary:
            raise SteelyardError(
                f"Example {row.example_index} holds token {highest}, but the model has {vocabulary:,} tokens. Use the "
                "model's own tokenizer, or call model.resize_token_embeddings(len(tokenizer)) after adding some."
            )
        if longest is not None and len(row.inputs) > longest:
            raise SteelyardError(
                f"Example {row.example_index} has {row.full_length - seq2seq:,} tokens, but the "
                f"{'decoder' if seq2seq else 'model'} has {longest:,} positions. Pass model= to sy.encode."
            )


def _position_table_size(model: nn.Module) -> int | None:
    """The hard limit of a model with learned positions. Other models only get worse past their length."""
    length = getattr(introspect.text_config(model), "max_position_embeddings", None)
    tables = (name for name, module in model.named_modules() if isinstance(module, nn.Embedding))
    learned = any(name.endswith(("wpe", "embed_positions", "position_embeddings")) for name in tables)
    return length if learned else None


def micro_batch_tokens(
    model: nn.Module,
    *,
    training: bool,
    checkpointing: bool = False,
    device: torch.device | None = None,
    shards: int = 1,
    shared_prefix: float = 0,
) -> int:
    """Tokens for one forward pass.

    It goes by the device's total memory and not by what is free, so that it is the same from run to run.
    """
    device = device or input_device(model)
    token_bytes = _activation_bytes(model, training=training, checkpointing=checkpointing)
    if device.type == "cpu":
        # Each pass of a step computes a shared prefix again, which a longer pass does less often.
        shares = shared_prefix >= _CPU_TOKENS / 4 and introspect.obstacle_to_tree(model) is None
        room, most = (3 * _HOST_BYTES, 2 * _CPU_TOKENS) if shares else (_HOST_BYTES, _CPU_TOKENS)
        return min(max(room // token_bytes, _CPU_TOKENS // 2), most)
    if device.type != "cuda":
        return 2 * _CPU_TOKENS
    # A trained parameter has an fp32 gradient, two moments and a half-precision copy.
    held = sum(p.nbytes + 14 * p.numel() * (training and p.requires_grad) for p in model.parameters()) // shards
    room = int(0.8 * torch.cuda.get_device_properties(device).total_memory) - held - 3 * 2**30  # 3 GiB: the head
    return min(max(room // token_bytes, _FEWEST_TOKENS), _ACCELERATOR_TOKENS)


def _activation_bytes(model: nn.Module, *, training: bool, checkpointing: bool) -> int:
    """About what one token of a pass costs under mixed precision."""
    config = introspect.text_config(model)
    width, layers = getattr(config, "hidden_size", 4096), getattr(config, "num_hidden_layers", 32)
    layers *= 1 + introspect.has_encoder(model)
    layer_bytes = 80 * width
    if not training:
        return 2 * layer_bytes
    return 2 * layer_bytes + 4 * width * layers if checkpointing else layer_bytes * layers


def cache_tokens(model: nn.Module, tokens_per_pass: int) -> int:
    """How many tokens' keys and values one batch may hold while it generates."""
    device, config = input_device(model), introspect.text_config(model)
    room = _HOST_BYTES
    if device.type == "cuda":
        held = sum(p.nbytes * (4 if p.requires_grad else 1) for p in model.parameters())  # it may be in training
        room = max(torch.cuda.get_device_properties(device).total_memory - held, 2**31) // 4
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "hidden_size", 4096) * (getattr(config, "num_key_value_heads", None) or heads) // heads
    token_bytes = 2 * width * getattr(config, "num_hidden_layers", 32) * (2 if device.type == "cuda" else 4)
    return min(32 * tokens_per_pass, room // token_bytes)

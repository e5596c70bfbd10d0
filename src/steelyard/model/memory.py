"""The limits of a model and a device: token ids, positions, micro-batch sizes, and the out-of-memory retry."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import nn

from steelyard.batching.targets import ShiftedExample
from steelyard.data.tokens.limits import max_seq_length, stack_positions
from steelyard.device_memory import allocated_memory, available_memory, empty_cache, is_out_of_memory, usable_memory
from steelyard.devices import has_cpu_kernels, input_device
from steelyard.errors import SteelyardError
from steelyard.model import introspect
from steelyard.model.forward.tree_attention import obstacle_to_tree
from steelyard.model.kernels import cpu_packed_t5
from steelyard.model.structure import found_once

Result = TypeVar("Result")
# Micro-batches with more tokens than these are no faster.
_CPU_TOKENS = 1024
MAX_GPU_TOKENS = 16384
_MIN_TOKENS = 256
_MIN_KV_CACHE_BYTES = 2**28
# A trained parameter also has an fp32 gradient, two fp32 moments and a half-precision copy.
_TRAINING_BYTES_PER_PARAMETER = 14
HEAD_BYTES = 3 * 2**29  # the most that the chunked head takes on a GPU
_HOST_BYTES = 2**30  # for the activations of one micro-batch, or for the KV cache of one batch


def retry_out_of_memory(work: Callable[[], Result], shrink: Callable[[], None], device: torch.device) -> Result:
    """Calls `work` until it fits. `shrink` is called after each failure, and raises if the work can get no smaller."""
    while True:
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        shrink()  # outside the handler, whose traceback keeps the failed attempt's tensors alive
        empty_cache(device)


def check_examples(model: nn.Module, examples: Sequence[ShiftedExample]) -> None:
    """Refuses examples that the model would truncate, or that would cause an index error, which is fatal on a GPU."""
    transformer = introspect.transformer_of(model)
    embeddings = transformer.get_input_embeddings()
    vocabulary = getattr(embeddings, "num_embeddings", None) or introspect.text_config(model).vocab_size
    seq2seq = introspect.has_encoder(model)
    if seq2seq:
        longest = stack_positions(transformer.config, "target")
        longest_source = stack_positions(transformer.config, "source")
    else:
        longest = _position_table_size(model)
        longest_source = None
    cut_at = max_seq_length(transformer)
    for example in examples:
        index = example.example_index
        if seq2seq and example.source is None:
            raise SteelyardError(
                f"Example {index} has no source, but the model has an encoder. Pass model= to sy.encode."
            )
        if not seq2seq and example.source is not None:
            raise SteelyardError(
                f"Example {index} has a source, but the model has no encoder. Pass model= to sy.encode."
            )
        source = example.inputs[:0] if example.source is None else example.source.tokens
        if longest_source and len(source) > longest_source:
            raise SteelyardError(
                f"The source of example {index} has {len(source):,} tokens, but the encoder has "
                f"{longest_source:,} positions. Pass model= to sy.encode."
            )
        highest = max(tokens.max(initial=0) for tokens in (example.inputs, example.target, source))
        if highest >= vocabulary:
            raise SteelyardError(
                f"Example {index} holds token {highest}, but the model has {vocabulary:,} tokens. Use the "
                "model's own tokenizer, or call model.resize_token_embeddings(len(tokenizer)) after adding some."
            )
        if longest is not None and len(example.inputs) > longest:
            part = "decoder" if seq2seq else "model"
            length = example.full_length - 1 if seq2seq else example.full_length  # without the decoder's start token
            raise SteelyardError(
                f"Example {index} has {length:,} tokens, but the {part} has {longest:,} positions. "
                "Pass model= to sy.encode."
            )
        if cut_at and len(example.inputs) > cut_at:
            raise SteelyardError(
                f"Example {index} has {example.full_length:,} tokens, but the model's max_seq_length is "
                f"{cut_at:,}. Encode it with max_length={cut_at}, or load the model with a larger max_seq_length."
            )


@found_once
def _position_table_size(model: nn.Module) -> int | None:
    """Returns the hard limit of a model with learned positions. Other models only get worse past their length."""
    length = getattr(introspect.text_config(model), "max_position_embeddings", None)
    tables = (name for name, module in model.named_modules() if isinstance(module, nn.Embedding))
    learned = any(name.endswith(("wpe", "embed_positions", "position_embeddings")) for name in tables)
    return length if learned else None


def micro_batch_tokens(model: nn.Module, *, training: bool, checkpointing: bool = False) -> int:
    """Returns the default tokens in a micro-batch, by a rule of thumb. `train` has a closer estimate for a GPU."""
    device = input_device(model)
    token_bytes = activation_bytes(model, training=training, checkpointing=checkpointing)
    if device.type == "cpu":
        return cpu_micro_batch_tokens(model, token_bytes)
    held = allocated_memory(device)
    if training:
        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        held = sum(p.nbytes for p in model.parameters()) + _TRAINING_BYTES_PER_PARAMETER * trained
    budget = usable_memory(available_memory(device)) - held - HEAD_BYTES
    # The allocated memory differs a little from run to run. Rounding to a power of two hides that.
    return min(power_of_two(max(budget / token_bytes, _MIN_TOKENS)), MAX_GPU_TOKENS)


def cpu_micro_batch_tokens(model: nn.Module, token_bytes: int, shared_prefix: float = 0) -> int:
    """Returns the number of tokens in a micro-batch that is fastest on a CPU, within a budget for the activations."""
    if shared_prefix >= _CPU_TOKENS / 4 and obstacle_to_tree(model) is None:
        # Each micro-batch computes a shared prefix again, so fewer and longer ones are faster.
        budget = 3 * _HOST_BYTES
        max_tokens = max(2 * _CPU_TOKENS, power_of_two(8 * shared_prefix))
    elif cpu_packed_t5.can_pack(model):
        # A longer micro-batch adds no padding to packed T5, and its decoder has few tokens.
        budget = 2 * _HOST_BYTES
        max_tokens = 2 * _CPU_TOKENS
    else:
        budget = _HOST_BYTES
        max_tokens = _CPU_TOKENS
    return min(max(budget // token_bytes, _CPU_TOKENS // 2), max_tokens)


def activation_bytes(model: nn.Module, *, training: bool, checkpointing: bool) -> int:
    """Returns a rule of thumb for the activation memory of one token under mixed precision."""
    config = introspect.text_config(model)
    hidden_size = getattr(config, "hidden_size", 4096)
    layers = getattr(config, "num_hidden_layers", 32)
    if introspect.has_encoder(model):
        layers *= 2
    bytes_per_feature = 80 if has_cpu_kernels(input_device(model)) else 115
    layer_bytes = bytes_per_feature * hidden_size
    if not training:
        return 2 * layer_bytes
    if checkpointing:
        return 2 * layer_bytes + 4 * hidden_size * layers  # each layer keeps only its input, in fp32
    return layer_bytes * layers


def kv_cache_tokens(model: nn.Module, max_tokens: int) -> int:
    """Returns how many tokens the KV cache of one batch may hold during generation."""
    device = input_device(model)
    config = introspect.text_config(model)
    budget = _HOST_BYTES
    if device.type != "cpu":
        free = usable_memory(available_memory(device)) - allocated_memory(device)
        # The cache gets a third, because reordering beams copies it and the forward pass needs room too.
        budget = power_of_two(max(free / 3, _MIN_KV_CACHE_BYTES))
    heads = getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 4096) // heads
    kv_size = head_size * heads // introspect.query_heads_per_key_head(model)
    value_bytes = 4 if device.type == "cpu" else next(model.parameters()).dtype.itemsize
    token_bytes = 2 * kv_size * getattr(config, "num_hidden_layers", 32) * value_bytes
    return min(32 * max_tokens, budget // token_bytes)


def power_of_two(limit: float) -> int:
    """Rounds down to a power of two."""
    return 2 ** int(math.log2(limit))

"""Hashes a set of examples, and a model's weights."""

import hashlib
import zlib
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import nn

from steelyard.data.scores.stored import TEACHER
from steelyard.data.store.columns import flat
from steelyard.data.store.table import Examples, batches_of, columns_of, entry_names, weights_by_batch
from steelyard.distributed.sharded_loading import first_values
from steelyard.model.loading.lora import has_adapter


def fingerprint_of(examples: Examples, *, with_scores: bool = True) -> str:
    """Hashes the tokens and weights. The bytes and their order are fixed by checkpoint format 1."""
    columns = columns_of(examples)
    hasher = hashlib.sha256()
    for name in ("length", "source_length"):
        hasher.update(columns[name].astype("<i4").tobytes())
    for batch in batches_of(examples):
        source_tokens, _ = flat(batch["source"])
        tokens, _ = flat(batch["tokens"])
        hasher.update(_with_source(batch, source_tokens, tokens).astype("<i4").tobytes())
    for batch, weights in weights_by_batch(examples):
        # A source token has no weight. Its global attention is hashed instead, or -1 if the example has no such mask.
        given, given_lengths = flat(batch["global_attention_mask"])
        _, source_lengths = flat(batch["source"])
        has_mask = np.repeat(given_lengths > 0, source_lengths)
        masks = np.full(len(has_mask), -1.0)
        masks[has_mask] = given
        hasher.update(_with_source(batch, masks, weights).astype("<f8").tobytes())
    if with_scores and TEACHER in entry_names(examples):  # scores that came with the rows
        for field in ("tokens", "logprobs"):
            for batch in batches_of(examples):
                hasher.update(flat(batch[f"{TEACHER}.{field}"])[0].tobytes())
    return hasher.hexdigest()[:16]


def model_fingerprint(weights: Mapping[str, nn.Parameter], dtype: torch.dtype = torch.float32) -> int:
    """Hashes the names and shapes of the weights, and the first values of each frozen one, rounded to `dtype`."""
    checksum = 0
    for name, weight in weights.items():
        start = [] if weight.requires_grad else _rounded_first_values(weight, dtype)
        checksum = zlib.crc32(repr((name, tuple(weight.shape), start)).encode(), checksum)
    return checksum


def trained_weights_fingerprint(model: nn.Module) -> int:
    """Hashes the first values of the trainable weights. In an adapter only `lora_B` counts, as `lora_A` is random."""
    is_adapter = has_adapter(model)
    checksum = 0
    for name, weight in model.named_parameters():
        if weight.requires_grad and (not is_adapter or "lora_B" in name):
            checksum = zlib.crc32(repr(first_values(weight)).encode(), checksum)
    return checksum


def frozen_weights_fingerprint(model: nn.Module, trained: Container[str]) -> int:
    """Hashes the first values of the weights that are not in `trained`. The hash is the same in fp32 and bf16."""
    checksum = 0
    for name, weight in model.named_parameters():
        if name not in trained:
            values = _rounded_first_values(weight, torch.bfloat16)
            checksum = zlib.crc32(repr(values).encode(), checksum)
    return checksum


def _rounded_first_values(weight: nn.Parameter, dtype: torch.dtype) -> list[float]:
    return torch.tensor(first_values(weight), dtype=dtype).tolist()


def _with_source(batch: pa.RecordBatch, source_values: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    """Puts each example's `source_values` in front of its `values`, which are `[tokens]`."""
    _, lengths = flat(batch["tokens"])
    _, source_lengths = flat(batch["source"])
    starts = np.cumsum(lengths) - lengths
    return np.insert(values, np.repeat(starts, source_lengths), source_values)

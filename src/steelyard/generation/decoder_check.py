"""Chooses how a model generates, by holding each way against its plain forward pass."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from steelyard.example import Source
from steelyard.generation.decoders import (
    CausalDecoder,
    Decoder,
    PairDecoder,
    SharingPairDecoder,
    UncachedDecoder,
    plain_logits,
)
from steelyard.logging import warn_once
from steelyard.model import introspect
from steelyard.model.fast_paths import checked_once, fault_of, rounding_tolerance
from steelyard.model.lm_head import score_dtype


class DecoderChoice(NamedTuple):
    decoder: type[Decoder]
    pads: bool  # whether prompts of different lengths may share a batch


@checked_once
def decoder_for(model: nn.Module) -> DecoderChoice:
    """The fastest that gives the model's own logits."""
    name, seq2seq = type(introspect.transformer_of(model)).__name__, introspect.has_encoder(model)
    first, *others = (SharingPairDecoder, PairDecoder) if seq2seq else (CausalDecoder,)
    best, routes = DecoderChoice(first, True), [DecoderChoice(kind, True) for kind in others]
    if not (fault := fault_of(partial(_check, model, best))):
        return best
    for paths in [*routes, *(DecoderChoice(kind, False) for kind in (first, *others))]:
        if not fault_of(partial(_check, model, paths)):
            cost = "each beam copies its source" if paths.pads else "only prompts of one length share a batch"
            warn_once(f"{name}: {fault}, so {cost}.")
            return paths
    warn_once(f"{name}: {fault}, so it generates without a cache, which is much slower.")
    return DecoderChoice(UncachedDecoder, True)


def _check(model: nn.Module, paths: DecoderChoice) -> None:
    vocabulary = min(introspect.text_config(model).vocab_size, 1000)
    tokens = np.random.RandomState(0).randint(vocabulary // 4, vocabulary, size=(3, 40))
    lengths = (40, 24, 33) if introspect.has_encoder(model) else (9, 3, 6)
    prompts = [Source.of(row[: n if paths.pads else lengths[0]]) for row, n in zip(tokens, lengths, strict=True)]
    # Three rows branch into two beams. Then one leaves, the beams of another change places, and one beam dies.
    decoder, first, second, parents = paths.decoder(model, prompts, 1024), tokens[0, -6:], tokens[1, -4:], [3, 2, 4, 4]
    decoder.start()
    decoder.advance(np.arange(3), np.arange(3).repeat(2), first)
    actual = decoder.advance(np.array([1, 2]), np.array(parents), second).to(
        score_dtype(next(model.parameters()).dtype)
    )
    sequences = ((prompts[parent // 2], [first[parent], token]) for parent, token in zip(parents, second, strict=True))
    expected = torch.stack([plain_logits(model, *sequence) for sequence in sequences]).to(actual)
    # The worst sequence counts, since one wrong row among several would vanish in a mean.
    error = (actual.log_softmax(-1) - expected.log_softmax(-1)).abs().mean(dim=-1).max()
    if not error <= rounding_tolerance(model) * (expected.log_softmax(-1).abs().mean() + expected.abs().amax()):
        raise NotImplementedError("its cache changes its results in a batch")

"""Checks drafts with an encoder-decoder, whose sequences then grow at different rates.

Each sequence is padded on the left in the KV cache. Relative positions, as in T5, are then correct without any change.
Absolute positions are looked up for each sequence.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from steelyard.batching.layouts import padded
from steelyard.example import Ints
from steelyard.generation.decoders import DraftDecoder, Seq2SeqDecoder, check_drafts
from steelyard.generation.search import IDLE_SHARE
from steelyard.model import patches
from steelyard.model.forward.first_use import verified_once
from steelyard.model.forward.padding import known_padding
from steelyard.model.forward.verify import verify_model_path


class Seq2SeqDraftDecoder(Seq2SeqDecoder, DraftDecoder):
    cpu_pass_cost = 32  # each pass reads all sources' keys and values
    padding_cost = 0.6  # the rest is the LM head's, which skips the padding

    def start(self) -> Tensor:
        self.slots = np.arange(len(self.prompts))  # each running prompt's place in the cache
        self.lengths = np.zeros(len(self.prompts), dtype=np.int64)  # of each slot, before its last chain
        self.width = 1  # of the last chains
        return super().start()

    def verify(self, kept: Ints, accepted: Ints, chains: Sequence[Sequence[int]]) -> Tensor:
        self.slots = self.slots[kept]
        self._keep(accepted)
        by_slot = [np.zeros(1, dtype=np.int64)] * len(self.lengths)
        for slot, chain in zip(self.slots, chains, strict=True):
            by_slot[slot] = np.array(chain)
        tokens, is_token = padded(by_slot)
        self.width = tokens.shape[1]
        is_token[np.setdiff1d(np.arange(len(tokens)), self.slots)] = 0
        # A chain's padding comes after it, where causal attention hides it.
        longest = self.lengths.max()
        mask = np.arange(longest + self.width) >= (longest - self.lengths)[:, None]
        with (
            self._logits_only_at(np.flatnonzero(is_token)),
            self._at_positions(self.lengths[:, None] + np.arange(self.width)),
            known_padding(self.device, has_padding=True),
        ):
            output = self.model(
                encoder_outputs=BaseModelOutput(last_hidden_state=self.states),
                attention_mask=self.mask,
                decoder_input_ids=self._on_device(tokens),
                decoder_attention_mask=self._on_device(mask),
                **{self.cache_name: self.cache},
                use_cache=True,
                return_dict=True,
            )
        return output.logits[0]

    def _keep(self, accepted: Ints) -> None:
        """Removes the last chains' wrong guesses and padding from the cache, and the idle slots if there are many."""
        unwanted = np.zeros(len(self.lengths), dtype=np.int64)  # at the end of each slot
        unwanted[self.slots] = self.width - 1 - accepted
        total = self.lengths.max() + self.width
        lengths = np.ones_like(self.lengths)  # an idle slot keeps any one token
        lengths[self.slots] = self.lengths[self.slots] + 1 + accepted
        kept = np.arange(len(lengths))
        if len(self.slots) <= (1 - IDLE_SHARE) * len(lengths):
            kept = self.slots
            self.slots = np.arange(len(kept))
            index = self._on_device(kept)
            self.cache.reorder_cache(index)
            self.states = self.states[index]
            self.mask = self.mask[index]
        self.lengths = lengths[kept]
        longest = self.lengths.max()
        if longest == total and not unwanted.any():
            return
        starts = total - unwanted[kept] - longest  # negative where a sequence needs more padding on its left
        columns = (starts[:, None] + np.arange(longest)).clip(min=0)
        index = self._on_device(columns)[:, None, :, None]
        for layer in self.cache.self_attention_cache.layers:
            layer.keys = _gathered(layer.keys, index)
            layer.values = _gathered(layer.values, index)

    def _at_positions(self, positions: Ints) -> AbstractContextManager[Any]:
        """Temporarily gives each sequence its own positions, `[sequences, tokens]`, if the decoder embeds them."""
        table = getattr(self.transformer.get_decoder(), "embed_positions", None)
        if not isinstance(table, nn.Embedding):
            return patches.replaced_forwards({})
        # Padding may lie beyond the last position.
        rows = self._on_device((positions + getattr(table, "offset", 0)).clip(max=table.num_embeddings - 1))
        return patches.replaced_forwards({table: lambda *_, **__: table.weight[rows.to(table.weight.device)]})


def _gathered(states: Tensor, index: Tensor) -> Tensor:
    """Selects each sequence's own tokens from `states`, which is `[sequences, heads, tokens, head size]`."""
    return states.gather(2, index.to(states.device).expand(-1, states.shape[1], -1, states.shape[3]))


@verified_once
def can_check_seq2seq_drafts(model: nn.Module) -> bool:
    check = partial(check_drafts, model, Seq2SeqDraftDecoder)
    return verify_model_path(model, check, otherwise="it generates one token at a time, without drafts")

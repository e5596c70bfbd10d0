"""Decodes with T5 on a CPU, without padding the sources or the drafts.

The new tokens of all sequences are packed into one. Each source's keys and values are computed once, and its beams,
samples and drafts all attend to them in one call.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from steelyard.example import Ints
from steelyard.generation.decoders import DraftDecoder, Seq2SeqDecoder, check_decoder, check_drafts
from steelyard.model.forward.encoder import start_token
from steelyard.model.forward.first_use import verified_once
from steelyard.model.forward.verify import verify_model_path
from steelyard.model.kernels import cpu_packed_t5
from steelyard.settings.fast_paths import is_on

_SPARE_TOKENS = 16  # a full buffer of the KV cache grows by this many tokens more than it needs


class PackedT5Decoder(Seq2SeqDecoder, DraftDecoder):
    cpu_pass_cost = 32  # each pass reads all sources' keys and values

    def start(self) -> Tensor:
        self.states = torch.cat(self._encode())[None]  # [1, source tokens, hidden size]
        self._source_cache: dict[nn.Module, list[Sequence[Tensor]]] = {}  # the keys and the values of each source
        self._target_cache: dict[nn.Module, Tensor] = {}  # [sequences, 2, heads, tokens, head size]
        count = len(self.prompts)
        self.prompt_of_sequence = np.arange(count)
        self.lengths = np.zeros(count, dtype=np.int64)  # of each sequence, before its last chain
        return self._append(np.full((count, 1), start_token(self.model)).tolist())

    def advance(self, kept: Ints, parents: Ints, tokens: Ints) -> Tensor:
        return self.verify(parents, np.zeros_like(parents), tokens[:, None].tolist())

    def verify(self, kept: Ints, accepted: Ints, chains: Sequence[Sequence[int]]) -> Tensor:
        """A wrong guess stays in the cache, beyond its sequence's end, until a later token takes its place."""
        if not np.array_equal(kept, np.arange(len(self.lengths))):
            index = self._on_device(kept)
            for attention, buffer in self._target_cache.items():
                self._target_cache[attention] = buffer[index]
        self.prompt_of_sequence = self.prompt_of_sequence[kept]
        self.lengths = self.lengths[kept] + 1 + accepted
        return self._append(chains)

    def _append(self, chains: Sequence[Sequence[int]]) -> Tensor:
        sizes = np.array([len(chain) for chain in chains])
        sequences, offsets = np.nonzero(np.arange(sizes.max()) < sizes[:, None])  # of each new token
        self._sequences = self._on_device(sequences)
        self._offsets = self._on_device(offsets)
        self._positions = self._on_device(self.lengths[sequences] + offsets)
        self._width = int(sizes.max())
        self._queries_of_prompt = np.bincount(self.prompt_of_sequence[sequences], minlength=len(self.prompts)).tolist()
        with cpu_packed_t5.replaced_attention(self.model, self):
            output = self.model(
                # `attend` has the sources' keys and values already, so the model projects only one token, in vain.
                encoder_outputs=BaseModelOutput(last_hidden_state=self.states[:, :1]),
                decoder_input_ids=self._on_device(np.concatenate(chains)[None]),
                use_cache=False,
                return_dict=True,
            )
        return output.logits[0]

    def position_bias(self, attention: Any) -> Tensor:
        """Returns `[sequences, heads, longest chain, keys]`, with the causal mask."""
        positions = self.lengths[:, None] + np.arange(self._width)
        keys = int(positions.max()) + 1
        by_distance = type(attention).compute_bias(attention, keys, 1)[0, :, :, 0]  # [heads, keys]
        distances = self._on_device(positions[:, :, None] - np.arange(keys))
        return by_distance[:, distances].masked_fill(distances < 0, -torch.inf).transpose(0, 1)

    def attend(self, attention: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, **options: Any) -> Tensor:
        if not attention.is_causal:
            return self._attend_to_sources(attention, query, **options)
        # Self-attention has few keys, so one padded call is faster than a call for each sequence.
        count, heads, width, num_keys = bias.shape
        keys, values = self._extended_cache(attention, torch.cat([key, value]), num_keys).unbind(1)
        queries = query.new_zeros(count, heads, width, query.shape[3])
        queries[self._sequences, :, self._offsets] = query[0].transpose(0, 1)
        output = F.scaled_dot_product_attention(queries, keys, values, bias.to(query.dtype), **options)
        return output[self._sequences, :, self._offsets][None]

    def _extended_cache(self, attention: nn.Module, new: Tensor, length: int) -> Tensor:
        """Adds the new keys and values, `[2, heads, tokens, head size]`, and returns each sequence's first `length`."""
        _, heads, _, head_size = new.shape
        buffer = self._target_cache.get(attention)
        if buffer is None:
            buffer = new.new_zeros(len(self.lengths), 2, heads, 0, head_size)
        if buffer.shape[3] < length:
            buffer = F.pad(buffer, (0, 0, 0, length - buffer.shape[3] + _SPARE_TOKENS))
        buffer[self._sequences, :, :, self._positions] = new.permute(2, 0, 1, 3)
        self._target_cache[attention] = buffer
        return buffer[:, :, :, :length]

    def _attend_to_sources(self, attention: Any, query: Tensor, **options: Any) -> Tensor:
        if attention not in self._source_cache:
            lengths = [len(prompt.tokens) for prompt in self.prompts]
            projected = (layer(self.states).unflatten(2, (query.shape[1], -1)) for layer in (attention.k, attention.v))
            self._source_cache[attention] = [each.transpose(1, 2).split(lengths, dim=2) for each in projected]
        outputs = []
        queries = query.split(self._queries_of_prompt, dim=2)
        for part, keys, values in zip(queries, *self._source_cache[attention], strict=True):
            if part.numel():
                outputs.append(F.scaled_dot_product_attention(part, keys, values, **options).transpose(1, 2))
        return torch.cat(outputs, dim=1)


@verified_once
def can_decode_packed(model: nn.Module) -> bool:
    if not (cpu_packed_t5.can_pack(model) and is_on("shared_source")):
        return False

    def check() -> None:
        check_decoder(model, PackedT5Decoder, can_pad=True)
        check_drafts(model, PackedT5Decoder)

    return verify_model_path(model, check, otherwise="generation pads its sources")

"""Applies transformers' logits processors to a whole batch at once, whatever the lengths of its prompts.

The processors that read the tokens so far get them padded with a token that does not exist. The processors that depend
on the length assume one length for the whole batch, so their rules are implemented here for each sequence.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from numpy.typing import NDArray
from torch import Tensor

from steelyard.batching.layouts import padded
from steelyard.devices import to_device
from steelyard.example import Ints
from steelyard.model.loading.preparation import as_token_list


class History(NamedTuple):
    """The tokens of one sequence so far, and how many tokens may follow its prompt."""

    prompt: Ints
    generated: list[int]
    max_new_tokens: int


class Processors:
    """The processors of some generation settings, in transformers' order. None of them waits for the device."""

    def __init__(self, settings: Mapping[str, Any], eos_tokens: list[int]) -> None:
        self.settings = settings
        self.eos_tokens = eos_tokens
        self._by_history = transformers.LogitsProcessorList(self._history_processors())
        self._warpers = transformers.LogitsProcessorList(self._score_processors())
        self._token_masks: dict[tuple[int, ...], Tensor] = {}

    def __call__(self, scores: Tensor, sequences: Sequence[History]) -> Tensor:
        """Returns the processed `scores`, `[sequences, vocabulary]`."""
        if self._by_history:
            scores = self._apply_by_history(scores, sequences)
        scores = self._apply_by_length(scores, sequences)
        return self._warpers(None, scores) if self._warpers else scores

    def _apply_by_history(self, scores: Tensor, sequences: Sequence[History]) -> Tensor:
        vocabulary = scores.shape[1]
        # Every sequence starts with padding, so that none is treated differently for being the longest of its batch.
        joined = [np.concatenate([[vocabulary], each.prompt, each.generated]) for each in sequences]
        tokens, mask = padded(joined, on_left=True)
        history = to_device(np.where(mask, tokens, vocabulary), scores.device)
        return self._by_history(history, F.pad(scores, (0, 1)))[:, :vocabulary]

    def _apply_by_length(self, scores: Tensor, sequences: Sequence[History]) -> Tensor:
        settings = self.settings
        prompt_length = np.array([len(each.prompt) for each in sequences])
        generated = np.array([len(each.generated) for each in sequences])
        is_last = generated == np.array([each.max_new_tokens - 1 for each in sequences])
        is_too_short = prompt_length + generated < settings["min_length"]
        if settings["min_new_tokens"]:
            is_too_short = generated < settings["min_new_tokens"]
        forced_bos = as_token_list(settings["forced_bos_token_id"])
        has_forced_bos = (prompt_length == 1) & bool(forced_bos)

        scores = self._ban(scores, self.eos_tokens, is_too_short)
        scores = self._force(scores, forced_bos, has_forced_bos & (generated == 0))
        scores = self._force(scores, as_token_list(settings["forced_eos_token_id"]), is_last)
        scores = self._ban(scores, settings["suppress_tokens"], np.full(len(sequences), True))
        first_free_step = np.where(has_forced_bos, 1, 0)
        return self._ban(scores, settings["begin_suppress_tokens"], generated == first_free_step)

    def _ban(self, scores: Tensor, tokens: Sequence[int] | None, applies: NDArray[np.bool_]) -> Tensor:
        if not tokens or not applies.any():
            return scores
        is_banned = to_device(applies[:, None], scores.device) & self._mask_of(tokens, scores)
        return scores.masked_fill(is_banned, -torch.inf)

    def _force(self, scores: Tensor, tokens: Sequence[int], applies: NDArray[np.bool_]) -> Tensor:
        if not tokens or not applies.any():
            return scores
        forced = self._mask_of(tokens, scores).to(scores.dtype).log()  # 0 for these tokens, and -inf for the others
        return torch.where(to_device(applies[:, None], scores.device), forced, scores)

    def _mask_of(self, tokens: Sequence[int], scores: Tensor) -> Tensor:
        """Returns `[vocabulary]`, true at `tokens`."""
        key = tuple(tokens)
        if key not in self._token_masks:
            self._token_masks[key] = to_device(np.isin(np.arange(scores.shape[1]), tokens), scores.device)
        return self._token_masks[key]

    def _history_processors(self) -> Iterator[Any]:
        settings = self.settings
        if settings["sequence_bias"]:
            yield transformers.SequenceBiasLogitsProcessor(settings["sequence_bias"])
        if settings["repetition_penalty"] != 1:
            yield transformers.RepetitionPenaltyLogitsProcessor(float(settings["repetition_penalty"]))
        if settings["no_repeat_ngram_size"]:
            yield transformers.NoRepeatNGramLogitsProcessor(settings["no_repeat_ngram_size"])
        if settings["bad_words_ids"]:
            yield transformers.NoBadWordsLogitsProcessor(settings["bad_words_ids"], self.eos_tokens or None)

    def _score_processors(self) -> Iterator[Any]:
        settings = self.settings
        if settings["do_sample"]:
            yield transformers.TemperatureLogitsWarper(float(settings["temperature"]))
            if settings["top_k"]:
                yield transformers.TopKLogitsWarper(settings["top_k"])
            if settings["top_p"] < 1:
                yield transformers.TopPLogitsWarper(settings["top_p"])
            if settings["min_p"]:
                yield transformers.MinPLogitsWarper(settings["min_p"])
            if settings["typical_p"] < 1:
                yield transformers.TypicalLogitsWarper(settings["typical_p"])
        if settings["renormalize_logits"]:
            yield transformers.LogitNormalization()

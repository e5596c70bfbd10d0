"""Tokenises text examples, carries their pieces' weights over to the tokens, and puts BOS and EOS in place."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from steelyard.data.chat.markers import EscapeTokenizer, has_escapes
from steelyard.data.store.table import Examples, TokenizedExample, batches_of, flat, place_of
from steelyard.data.tokens.alignment import weights_by_offsets, weights_by_prefixes
from steelyard.data.tokens.limits import is_seq2seq
from steelyard.data.weights.pieces import Piece, TextExample, answer_index, as_chosen, end_weight, slice_pieces
from steelyard.errors import counted
from steelyard.example import Example, source_inputs_of
from steelyard.logging import warn

_RARE_CHARACTERS = "\ua66e \U00010300"


class ExampleTokenizer:
    """Tokenises each example's whole text once, as the tokenizer would alone. A source is tokenised apart."""

    def __init__(self, tokenizer: Any, config: Any, *, with_eos: bool = True) -> None:
        self.tokenizer, self._with_eos, self._seq2seq = tokenizer, with_eos, is_seq2seq(config)
        self.bos: int | None = tokenizer.bos_token_id
        self.eos: int | None = tokenizer.eos_token_id
        self._eos_text: str | None = tokenizer.eos_token
        self._has_offsets: bool = getattr(tokenizer, "is_fast", False)
        self._leading = self._leading_tokens()
        self._with_escapes = EscapeTokenizer(tokenizer)
        self._is_blank = cache(lambda token: not tokenizer.decode(token).strip())
        self.last_token = cache(lambda marker: self._token_ids(marker)[-1:])

    def __call__(self, examples: Sequence[TextExample]) -> list[TokenizedExample]:
        if not examples:
            return []
        if self._with_eos:
            examples = [self._stripped_after_eos(example) for example in examples]
        batch, sources = self._encode([example.text for example in examples]), self._sources(examples)
        results = []
        for index, example in enumerate(examples):
            if example.tokenized:
                results.append(from_example(example.tokenized, [] if self.eos is None else [self.eos]))
                results[-1].answer_start = 0 if self._seq2seq else None
                continue
            tokens = batch["input_ids"][index]
            offsets: list[tuple[int, int]] = []
            if example.chat and self._has_offsets and has_escapes(example.text):
                tokens, offsets = self._with_escapes(example.text)
            elif self._has_offsets and len(example.pieces) > 1:
                offsets = batch.encodings[index].offsets
            results.append(self._weighted(example, tokens, offsets, sources.get(example.source)))
            if _is_rejected([piece.weight for piece in example.pieces]):
                as_if_chosen = replace(example, pieces=as_chosen(example.pieces))
                weights = self._weighted(as_if_chosen, tokens, offsets, sources.get(example.source)).weights
                results[-1].unmasked = [-weight or 0.0 for weight in weights]
        return results

    def _weighted(
        self, example: TextExample, tokens: list[int], offsets: list[tuple[int, int]], source: list[int] | None
    ) -> TokenizedExample:
        pieces = [piece for piece in example.pieces if piece.text]
        weights = self._token_weights(pieces, tokens, offsets)
        answer_length = self._answer_length(pieces, tokens, offsets, weights)
        tokens, weights = self._with_bos(tokens, weights, example)
        answer_start = None if answer_length is None else max(len(tokens) - answer_length, 0)
        if self._seq2seq:
            answer_start = len(self._leading)
        eos = [] if self.eos is None else [self.eos]
        if self._with_eos and not example.chat:  # exactly one; a chat has its end markers instead
            while len(tokens) > len(self._leading) and tokens[-1] == self.eos:
                tokens, weights = tokens[:-1], weights[:-1]
            tokens, weights = tokens + eos, weights + [end_weight(pieces)] * len(eos)
        markers = {token for piece in pieces if piece.role == "end" for token in self.last_token(piece.text)}
        return TokenizedExample(tokens, weights, answer_start, [*eos, *markers], source, example.source_inputs)

    def _token_weights(self, pieces: list[Piece], tokens: list[int], offsets: list[tuple[int, int]]) -> list[float]:
        if len({piece.weight for piece in pieces}) <= 1:
            return [pieces[0].weight if pieces else 0.0] * len(tokens)
        if self._has_offsets:
            return weights_by_offsets(pieces, offsets)
        return weights_by_prefixes(pieces, tokens, self._token_ids)

    def _answer_length(
        self, pieces: list[Piece], tokens: list[int], offsets: list[tuple[int, int]], weights: list[float]
    ) -> int | None:
        """Counts the tokens from the answer's start to the end, which a BOS in front does not change."""
        first = answer_index(pieces)
        if any(piece.weight for piece in pieces[:first]) or (first < len(pieces) and not pieces[first].weight):
            answers = [piece._replace(weight=float(index >= first)) for index, piece in enumerate(pieces)]
            weights = self._token_weights(answers, tokens, offsets)
        start = next((index for index, weight in enumerate(weights) if weight), None)
        if start is None:
            return None
        while start and self._is_blank(tokens[start - 1]):  # space at the join may lie on either side of it
            start -= 1
        return len(tokens) - start

    def _with_bos(self, tokens: list[int], weights: list[float], example: TextExample) -> tuple[list[int], list[float]]:
        """Leaves at most one BOS. A chat has the template's; other text gets the tokenizer's."""
        opening = [] if tokens[: len(self._leading)] == self._leading else self._leading
        if self._seq2seq:
            # The decoder has to write its BOS, so that is trained with a good answer. It is no part of a choice.
            weight = end_weight(example.pieces[::-1]) if self._with_eos else 0.0
            return opening + tokens, [weight] * len(opening) + weights
        while tokens[:2] == [self.bos] * 2:
            tokens, weights = tokens[1:], weights[1:]
        if example.chat:
            opening = []
        if not self._with_eos and not opening and weights and weights[0]:  # a scored token needs one before it
            opening = [token for token in (self.bos, self.eos) if token is not None][:1]
        return opening + tokens, [0.0] * len(opening) + weights

    def _sources(self, examples: Sequence[TextExample]) -> dict[str | None, list[int]]:
        """Tokenises each distinct source, with the tokenizer's special tokens."""
        is_chat = {example.source: example.chat for example in examples if example.source is not None}
        if not is_chat:
            return {}
        batch = self.tokenizer(list(is_chat), return_attention_mask=False, verbose=False)["input_ids"]
        sources: dict[str | None, list[int]] = {}
        for text, tokens in zip(is_chat, batch, strict=True):
            if is_chat[text] and self._has_offsets and has_escapes(text):
                tokens, _ = self._with_escapes(text, special=True)
            while tokens[:2] == [self.bos] * 2:  # a text may hold those that the tokenizer adds
                del tokens[0]
            while tokens[-2:] == [self.eos] * 2:
                del tokens[-1]
            sources[text] = tokens
        return sources

    def _stripped_after_eos(self, example: TextExample) -> TextExample:
        """Strips the space after a row's own EOS, which would hide that from the rule of exactly one."""
        text = example.text
        if self._eos_text and not example.chat and text[-1:].isspace() and text.rstrip().endswith(self._eos_text):
            return replace(example, pieces=slice_pieces(example.pieces, 0, len(text.rstrip())))
        return example

    def _encode(self, text: str | list[str], *, special: bool = False) -> Any:
        side = "text_target" if self._seq2seq else "text"
        return self.tokenizer(**{side: text}, add_special_tokens=special, return_attention_mask=False, verbose=False)

    def _token_ids(self, text: str) -> list[int]:
        return self._encode(text)["input_ids"]

    def _leading_tokens(self) -> list[int]:
        """Finds what the tokenizer puts before any text: a BOS, or nothing."""
        bare, full = self._token_ids("a"), self._encode("a", special=True)["input_ids"]
        return next((full[:i] for i in range(len(full)) if full[i : i + len(bare)] == bare), [])


def from_example(example: Example, end_tokens: list[int]) -> TokenizedExample:
    """Takes tokens as they are. Of a rejected answer's masked tokens, only its end marker can be recovered."""
    tokenized = TokenizedExample(
        example.tokens, example.weights, None, end_tokens, example.source, source_inputs_of(example)
    )
    if _is_rejected(weights := tokenized.weights):
        tokenized.unmasked, end = list(weights), int(np.flatnonzero(weights)[-1]) + 1
        if end < len(weights) and example.tokens[end] in end_tokens:
            tokenized.unmasked[end] = weights[end - 1]
    return tokenized


def _is_rejected(weights: Sequence[float]) -> bool:
    return min(weights, default=0) < 0 and max(weights) <= 0


def warn_of_unknown_tokens(examples: Examples, tokenizer: Any) -> None:
    """Counts the text that has no token, as braces, line breaks and Chinese have none in T5."""
    unknown = getattr(tokenizer, "unk_token_id", None)
    # Byte-level tokenizers know every text, and name another special token as their unknown one.
    if unknown is None or unknown not in tokenizer.encode(_RARE_CHARACTERS, add_special_tokens=False):
        return
    found_in, start = [], 0  # the example of each unknown token
    for batch in batches_of(examples):
        for tokens, lengths in (flat(batch["source"]), flat(batch["tokens"])):
            found_in += (start + np.repeat(np.arange(len(batch)), lengths)[tokens == unknown]).tolist()
        start += len(batch)
    if found_in:
        warn(
            f"The tokenizer has no token for some of the text, which makes {counted(len(found_in), 'unknown token')} "
            f"({tokenizer.unk_token}; the first: {place_of(examples, min(found_in))}). The model can neither read nor "
            "write that text. Add its characters with add_tokens, or use another model."
        )

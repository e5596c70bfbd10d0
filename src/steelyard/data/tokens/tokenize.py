"""Tokenises text examples, carries their pieces' weights over to the tokens, and puts BOS and EOS in place."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import compress, count
from typing import Any, NamedTuple

import numpy as np

from steelyard.data.chat.markers import EscapeTokenizer, has_escapes
from steelyard.data.store.columns import flat
from steelyard.data.store.schema import MAX_PARTS, TokenizedExample
from steelyard.data.store.table import Examples, batches_of, place_of
from steelyard.data.tokens.alignment import weights_by_offsets, weights_by_prefixes
from steelyard.data.tokens.limits import is_seq2seq
from steelyard.data.tokens.long_text import PART_CHARACTERS, Offsets, text_parts
from steelyard.data.tokens.quoted_eos import with_eos_as_text
from steelyard.data.tokens.text_example import TextExample
from steelyard.data.weights.pieces import Piece, end_weight, slice_pieces
from steelyard.errors import counted
from steelyard.logging import warn

_RARE_CHARACTERS = "\ua66e \U00010300"


class _Aligned(NamedTuple):
    """A text's tokens, with what its pieces say of each."""

    tokens: list[int]
    weights: list[float]
    syntax: list[bool]  # empty if no weight is negative
    answer_start: int
    parts: list[int]  # empty if no weighted piece has a name


class ExampleTokenizer:
    """Tokenises each example's whole text once, as the tokenizer would alone. A source is tokenised apart."""

    def __init__(self, tokenizer: Any, config: Any, *, with_eos: bool = True, allow_markers: bool = False) -> None:
        self.tokenizer = tokenizer
        self.bos: int | None = tokenizer.bos_token_id
        self.eos: int | None = tokenizer.eos_token_id
        self.last_token = cache(lambda marker: self._token_ids(marker)[-1:])
        self._with_eos = with_eos
        self._seq2seq = is_seq2seq(config)
        self._eos_text: str | None = tokenizer.eos_token
        self._has_offsets: bool = getattr(tokenizer, "is_fast", False)
        self._allow_markers = allow_markers
        self._leading = self._leading_tokens()
        self._with_escapes = EscapeTokenizer(tokenizer)
        self.part_numbers: dict[str, int] = {}  # of the pieces' names, from 1
        self._is_blank = cache(lambda token: not tokenizer.decode(token).strip())

    def __call__(self, examples: Sequence[TextExample]) -> list[TokenizedExample]:
        if not examples:
            return []
        if self._with_eos:
            examples = [self._stripped_after_eos(example) for example in examples]
        examples = [self.with_quotes_escaped(example) for example in examples]
        texts = [example.text for example in examples]
        batch = self._encode(["" if self._is_long(text) else text for text in texts])
        all_tokens = batch["input_ids"]
        sources = self._sources(examples)
        results = []
        for index, (example, text) in enumerate(zip(examples, texts, strict=True)):
            if example.tokenized:
                results.append(example.tokenized)
                continue
            pieces = [piece for piece in example.pieces if piece.text]
            quoted = example.quoted_eos or 0
            is_escaped = quoted > 0 or (example.chat and self._has_offsets and has_escapes(text))
            if is_escaped or self._is_long(text):
                aligned = self._aligned_in_parts(pieces, is_escaped=is_escaped)
            else:
                offsets = batch.encodings[index].offsets if self._has_offsets and len(pieces) > 1 else []
                aligned = self._aligned(pieces, all_tokens[index], offsets)
            result = self._finished(example, pieces, aligned, sources.get(example.source))
            result.quoted_eos = quoted
            result.is_wholly_bad = example.is_wholly_bad
            if example.is_document and self.eos is not None:
                result.inner_eos = result.tokens[1:-1].count(self.eos)
            results.append(result)
        return results

    def with_quotes_escaped(self, example: TextExample) -> TextExample:
        """Keeps a quoted EOS as text. Call it before weight rules make pieces of their own."""
        if example.quoted_eos is not None:
            return example
        example.quoted_eos = 0
        if example.chat or example.is_document or self._allow_markers or not self._eos_text:
            return example
        if self._eos_text in example.text:
            example.pieces, example.quoted_eos = with_eos_as_text(example.pieces, self._eos_text, self._has_offsets)
        return example

    def _is_long(self, text: str) -> bool:
        return self._has_offsets and len(text) > PART_CHARACTERS

    def _aligned_in_parts(self, pieces: list[Piece], *, is_escaped: bool) -> _Aligned:
        tokens: list[int] = []
        weights: list[float] = []
        syntax: list[bool] = []
        parts: list[int] = []
        answer_start = None
        text = "".join(piece.text for piece in pieces)
        for part in text_parts(text, self._with_escapes if is_escaped else self._with_offsets):
            aligned = self._aligned(slice_pieces(pieces, part.start, part.stop), part.tokens, part.offsets)
            kept = range(len(part.tokens))[part.kept]
            if answer_start is None and aligned.answer_start < kept.stop:
                answer_start = len(tokens) + max(aligned.answer_start - kept.start, 0)
            tokens += part.tokens[part.kept]
            weights += aligned.weights[part.kept]
            syntax += aligned.syntax[part.kept] or [False] * len(kept)
            parts += aligned.parts[part.kept] or [0] * len(kept)
        if answer_start is None:
            answer_start = len(tokens)
        return _Aligned(tokens, weights, syntax if any(syntax) else [], answer_start, parts if any(parts) else [])

    def _aligned(self, pieces: list[Piece], tokens: list[int], offsets: Offsets) -> _Aligned:
        own = [piece.weight for piece in pieces]

        def by_token(values: Sequence[float]) -> list[float]:
            if len(set(values)) <= 1:
                return [values[0] if values else 0.0] * len(tokens)
            weighted = pieces
            if values is not own:
                weighted = [Piece(piece.text, value) for piece, value in zip(pieces, values, strict=True)]
            if self._has_offsets:
                return weights_by_offsets(weighted, offsets)
            return weights_by_prefixes(weighted, tokens, self._token_ids)

        weights = by_token(own)
        syntax = []
        if min(own, default=0) < 0 and any(piece.weight < 0 and piece.role != "text" for piece in pieces):
            of_text = by_token([piece.weight if piece.role == "text" else max(piece.weight, 0.0) for piece in pieces])
            syntax = [weight < 0 <= other for weight, other in zip(weights, of_text, strict=True)]

        first = next((index for index, piece in enumerate(pieces) if piece.is_answer), len(pieces))
        in_answer = weights
        if any(own[:first]) or not all(own[first : first + 1]):
            in_answer = by_token([float(index >= first) for index in range(len(pieces))])
        start = next(compress(count(), in_answer), len(tokens))
        # Space at the join may lie on either side of it.
        while 0 < start < len(tokens) and self._is_blank(tokens[start - 1]):
            start -= 1
        return _Aligned(tokens, weights, syntax, start, self._parts(pieces, by_token))

    def number_parts(self, names: Sequence[str]) -> list[int]:
        """Returns the number of each name in this set, which is 0 for no name and for those beyond `MAX_PARTS`."""
        for name in filter(None, names):
            if len(self.part_numbers) <= MAX_PARTS:
                self.part_numbers.setdefault(name, len(self.part_numbers) + 1)
        return [self.part_numbers.get(name, 0) for name in names]

    def _parts(self, pieces: list[Piece], by_token: Callable[[Sequence[float]], list[float]]) -> list[int]:
        """Gives each token the part of the piece that it has its weight from."""
        names = [piece.name if piece.weight else "" for piece in pieces]
        if not any(names):
            return []
        of_pieces = self.number_parts(names)
        by_strength = sorted(range(len(pieces)), key=lambda index: abs(pieces[index].weight))
        numbers: list[Any] = [of_pieces[index] for index in by_strength]
        ranks: list[Any] = by_token(np.argsort(by_strength).tolist())
        return list(map(numbers.__getitem__, ranks))

    def _finished(
        self, example: TextExample, pieces: list[Piece], aligned: _Aligned, source: list[int] | None
    ) -> TokenizedExample:
        """Puts the BOS and the EOS in place."""
        tokens, weights = self._with_bos(aligned.tokens, aligned.weights, example)
        added = len(tokens) - len(aligned.tokens)
        answer_start = 0 if self._seq2seq else max(aligned.answer_start + added, 0)
        end = len(tokens)
        eos = [] if self.eos is None else [self.eos]
        if self._with_eos and not example.chat:  # exactly one; a chat has its end markers instead
            while end > len(self._leading) and tokens[end - 1] == self.eos:
                end -= 1
            last_turn = [piece for piece in pieces if piece.is_answer] or pieces
            tokens = tokens[:end] + eos
            weights = weights[:end] + [0.0 if example.hit_cap else end_weight(last_turn)] * len(eos)
        syntax = []
        if min([piece.weight for piece in pieces], default=0) < 0:
            of_text = aligned.syntax or [False] * len(aligned.tokens)
            syntax = ([True] * added + of_text[max(-added, 0) :])[:end] + [True] * (len(tokens) - end)
            for index in compress(count(), syntax):
                syntax[index] = weights[index] < 0
        markers = {token for piece in pieces if piece.role == "end" for token in self.last_token(piece.text)}
        result = TokenizedExample(
            tokens, weights, answer_start, [*eos, *markers], source, example.source_inputs, syntax
        )
        if aligned.parts:
            result.parts = ([0] * added + aligned.parts[max(-added, 0) :])[:end] + [0] * (len(tokens) - end)
        return result

    def _with_bos(self, tokens: list[int], weights: list[float], example: TextExample) -> tuple[list[int], list[float]]:
        """Leaves at most one BOS. A chat has the template's; other text gets the tokenizer's."""
        opening = [] if tokens[: len(self._leading)] == self._leading else self._leading
        if self._seq2seq:
            # The decoder has to write its BOS, so that is trained with the answer. It is no part of a choice.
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
        texts = ["" if self._is_long(text) else text for text in is_chat]
        batch = self.tokenizer(texts, return_attention_mask=False, verbose=False)["input_ids"]
        sources: dict[str | None, list[int]] = {}
        for text, tokens in zip(is_chat, batch, strict=True):
            is_escaped = is_chat[text] and self._has_offsets and has_escapes(text)
            if self._is_long(text):  # so far it has the special tokens alone
                inner = self._aligned_in_parts([Piece(text, 0.0)], is_escaped=is_escaped).tokens
                tokens[len(self._leading) : len(self._leading)] = inner
            elif is_escaped:
                tokens, _ = self._with_escapes(text, special=True)
            while tokens[:2] == [self.bos] * 2:  # a text may hold those that the tokenizer adds
                del tokens[0]
            while tokens[-2:] == [self.eos] * 2:
                del tokens[-1]
            sources[text] = tokens
        return sources

    def _with_offsets(self, text: str) -> tuple[list[int], Offsets]:
        (encoding,) = self._encode([text]).encodings
        return encoding.ids, encoding.offsets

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

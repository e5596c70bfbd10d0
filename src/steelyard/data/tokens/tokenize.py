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
from steelyard.data.weights.pieces import Piece, end_weight, slice_pieces, text_of
from steelyard.errors import counted
from steelyard.logging import warn

_RARE_CHARACTERS = "\ua66e \U00010300"  # Hardly any vocabulary has these, so they need tokens for bytes.


class _Aligned(NamedTuple):
    """A text's tokens, each with the weight, syntax flag and part that it gets from the pieces."""

    tokens: list[int]
    weights: list[float]
    syntax: list[bool]  # empty if no weight is negative
    answer_start: int
    parts: list[int]  # empty if no weighted piece has a name


class ExampleTokenizer:
    """Tokenises each example's whole text at once, so the tokens are the tokenizer's own. A source is a second text."""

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
                offsets = []
                if self._has_offsets and len(pieces) > 1:
                    offsets = batch.encodings[index].offsets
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
        encode = self._with_escapes if is_escaped else self._with_offsets
        for part in text_parts(text_of(pieces), encode):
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
        if not any(syntax):
            syntax = []
        if not any(parts):
            parts = []
        return _Aligned(tokens, weights, syntax, answer_start, parts)

    def _aligned(self, pieces: list[Piece], tokens: list[int], offsets: Offsets) -> _Aligned:
        piece_weights = [piece.weight for piece in pieces]

        def by_token(values: Sequence[float]) -> list[float]:
            """Turns a value for each piece into a value for each token, by the rule for weights."""
            if len(set(values)) <= 1:
                return [values[0] if values else 0.0] * len(tokens)
            weighted = pieces
            if values is not piece_weights:
                weighted = [Piece(piece.text, value) for piece, value in zip(pieces, values, strict=True)]
            if self._has_offsets:
                return weights_by_offsets(weighted, offsets)
            return weights_by_prefixes(weighted, tokens, self._token_ids)

        weights = by_token(piece_weights)

        # A negative token is syntax if it would not be negative without the template's pieces.
        syntax = []
        if min(piece_weights, default=0) < 0 and any(piece.weight < 0 and piece.role != "text" for piece in pieces):
            of_text = by_token([piece.weight if piece.role == "text" else max(piece.weight, 0.0) for piece in pieces])
            syntax = [weight < 0 <= other for weight, other in zip(weights, of_text, strict=True)]

        # The weights show where the answer starts, unless the context is weighted or the answer's first piece is not.
        first = next((index for index, piece in enumerate(pieces) if piece.is_answer), len(pieces))
        in_answer = weights
        if any(piece_weights[:first]) or not all(piece_weights[first : first + 1]):
            in_answer = by_token([0.0] * first + [1.0] * (len(pieces) - first))
        start = next(compress(count(), in_answer), len(tokens))
        # A space between the prompt and the answer may be in either of them. It always counts as the answer's.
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
        # `by_token` gives a token its largest value. So pass it each piece's rank by strength, and map the ranks back.
        by_strength = sorted(range(len(pieces)), key=lambda index: abs(pieces[index].weight))
        numbers: list[Any] = [of_pieces[index] for index in by_strength]
        ranks: list[Any] = by_token(np.argsort(by_strength).tolist())
        return list(map(numbers.__getitem__, ranks))

    def _finished(
        self, example: TextExample, pieces: list[Piece], aligned: _Aligned, source: list[int] | None
    ) -> TokenizedExample:
        """Puts the BOS and the EOS in place."""
        tokens, weights = self._with_bos(aligned.tokens, aligned.weights, example)
        added = len(tokens) - len(aligned.tokens)  # It is negative if a repeated BOS was removed.
        answer_start = 0 if self._seq2seq else max(aligned.answer_start + added, 0)
        end = len(tokens)
        eos = [] if self.eos is None else [self.eos]
        if self._with_eos and not example.chat:  # Text ends with exactly one EOS. A chat has end markers instead.
            while end > len(self._leading) and tokens[end - 1] == self.eos:
                end -= 1
            last_turn = [piece for piece in pieces if piece.is_answer] or pieces
            eos_weight = 0.0 if example.hit_cap else end_weight(last_turn)
            tokens = tokens[:end] + eos
            weights = weights[:end] + [eos_weight] * len(eos)

        def realigned(values: list[Any], fill: Any) -> list[Any]:
            """Makes values of the aligned tokens match the final ones. An added BOS or EOS gets `fill`."""
            with_bos = [fill] * added + values[max(-added, 0) :]
            return with_bos[:end] + [fill] * (len(tokens) - end)

        syntax = []
        if min([piece.weight for piece in pieces], default=0) < 0:
            syntax = realigned(aligned.syntax or [False] * len(aligned.tokens), True)
            for index in compress(count(), syntax):
                syntax[index] = weights[index] < 0
        markers: set[int] = set()
        for piece in pieces:
            if piece.role == "end":
                markers.update(self.last_token(piece.text))
        result = TokenizedExample(
            tokens, weights, answer_start, [*eos, *markers], source, example.source_inputs, syntax
        )
        if aligned.parts:
            result.parts = realigned(aligned.parts, 0)
        return result

    def _with_bos(self, tokens: list[int], weights: list[float], example: TextExample) -> tuple[list[int], list[float]]:
        """Leaves at most one BOS. A chat has the template's; other text gets the tokenizer's."""
        opening = [] if tokens[: len(self._leading)] == self._leading else self._leading
        if self._seq2seq:
            # The decoder has to write its BOS, so that is trained with the answer. It is not scored with a choice.
            weight = end_weight(example.pieces[::-1]) if self._with_eos else 0.0
            return opening + tokens, [weight] * len(opening) + weights
        while tokens[:2] == [self.bos] * 2:
            tokens = tokens[1:]
            weights = weights[1:]
        if example.chat:
            opening = []
        if not self._with_eos and not opening and weights and weights[0]:  # A scored token needs a token before it.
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
            if self._is_long(text):  # So far, `tokens` holds only the special tokens.
                inner = self._aligned_in_parts([Piece(text, 0.0)], is_escaped=is_escaped).tokens
                tokens[len(self._leading) : len(self._leading)] = inner
            elif is_escaped:
                tokens, _ = self._with_escapes(text, special=True)
            while tokens[:2] == [self.bos] * 2:  # The text may already have the tokens that the tokenizer adds.
                del tokens[0]
            while tokens[-2:] == [self.eos] * 2:
                del tokens[-1]
            sources[text] = tokens
        return sources

    def _with_offsets(self, text: str) -> tuple[list[int], Offsets]:
        (encoding,) = self._encode([text]).encodings
        return encoding.ids, encoding.offsets

    def _stripped_after_eos(self, example: TextExample) -> TextExample:
        """Strips whitespace after a text's own EOS. Otherwise that EOS would go unnoticed, and a second be added."""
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
        bare = self._token_ids("a")
        full = self._encode("a", special=True)["input_ids"]
        for start in range(len(full)):
            if full[start : start + len(bare)] == bare:
                return full[:start]
        return []


def warn_of_unknown_tokens(examples: Examples, tokenizer: Any) -> None:
    """Warns about text that the tokenizer has no token for. T5, for example, has none for braces or for Chinese."""
    unknown = getattr(tokenizer, "unk_token_id", None)
    # Byte-level tokenizers know every text, and name another special token as their unknown one.
    if unknown is None or unknown not in tokenizer.encode(_RARE_CHARACTERS, add_special_tokens=False):
        return
    found_in = []  # the example of each unknown token
    start = 0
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

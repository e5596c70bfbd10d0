"""Drafts to tokens and weights, with the special tokens in place."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from steelyard.data.alignment import weights_by_offsets, weights_by_prefixes
from steelyard.data.chat.markers import EscapeTokenizer, has_escapes
from steelyard.data.pieces import Piece, TextExample, end_weight, part_of_text


@dataclass(slots=True)
class TokenizedExample:
    tokens: list[int]
    weights: list[float]
    answer_start: int | None = None  # the first token after the prompt, where the row has an answer
    end_tokens: list[int] = field(default_factory=list)  # those that end its turns
    source: list[int] | None = None
    global_attention_mask: list[int] | None = None
    exact_weights: bool = False  # the user has set each token's weight and sign, so none is masked


class ExampleTokenizer:
    """Tokenises each draft's whole text once, as the tokenizer would alone."""

    def __init__(self, tokenizer: Any, *, with_eos: bool = True) -> None:
        self.tokenizer, self.with_eos = tokenizer, with_eos
        self.bos: int | None = tokenizer.bos_token_id
        self.eos: int | None = tokenizer.eos_token_id
        self._eos_text: str | None = tokenizer.eos_token
        self.has_offsets: bool = getattr(tokenizer, "is_fast", False)
        self.leading = self._leading_tokens()
        self._with_escapes = EscapeTokenizer(tokenizer)
        self.last_token = cache(lambda marker: self.plain(marker)[-1:])
        self._is_blank = cache(lambda token: not tokenizer.decode(token).strip())

    def __call__(self, drafts: Sequence[TextExample]) -> list[TokenizedExample]:
        drafts = [self._ending_at_its_eos(draft) for draft in drafts] if self.with_eos else drafts
        batch = self._tokenise([draft.text for draft in drafts]) if drafts else None
        return [self._finish(draft, batch, index) for index, draft in enumerate(drafts)]

    def plain(self, text: str) -> list[int]:
        """The tokens of `text` alone, with nothing added."""
        return self._tokenise(text)["input_ids"]

    def _ending_at_its_eos(self, draft: TextExample) -> TextExample:
        """Space after a row's own EOS would hide that from the rule of exactly one."""
        text = draft.text
        if draft.chat or not self._eos_text or not text[-1:].isspace() or not text.rstrip().endswith(self._eos_text):
            return draft
        return replace(draft, pieces=part_of_text(draft.pieces, 0, len(text.rstrip())))

    def _tokenise(self, text: str | list[str], *, special: bool = False) -> Any:
        return self.tokenizer(text, add_special_tokens=special, return_attention_mask=False, verbose=False)

    def _leading_tokens(self) -> list[int]:
        """What the tokenizer puts before any text: a BOS, or nothing."""
        bare, full = self.plain("a"), self._tokenise("a", special=True)["input_ids"]
        return next((full[:i] for i in range(len(full)) if full[i : i + len(bare)] == bare), [])

    def _finish(self, draft: TextExample, batch: Any, index: int) -> TokenizedExample:
        eos = [] if self.eos is None else [self.eos]
        if draft.given:
            return TokenizedExample(draft.given.tokens, draft.given.weights, end_tokens=eos)
        pieces, tokens = [piece for piece in draft.pieces if piece.text], batch["input_ids"][index]
        offsets = batch.encodings[index].offsets if self.has_offsets and len(pieces) > 1 else []
        if draft.chat and self.has_offsets and has_escapes(text := draft.text):
            tokens, offsets = self._with_escapes(text)
        weights = of_answers = self._weights(pieces, tokens, offsets)
        if any(piece.role == "prompt" and piece.weight for piece in pieces):
            answers = [piece._replace(weight=0.0) if piece.role == "prompt" else piece for piece in pieces]
            of_answers = self._weights(answers, tokens, offsets)
        start = next((i for i, weight in enumerate(of_answers) if weight), None)
        # Space at the join may lie on either side of it.
        while start and self._is_blank(tokens[start - 1]):
            start -= 1

        # Counted from the end, the answer's start does not move when tokens come and go in front.
        after_start = None if start is None else len(tokens) - start
        tokens, weights = self._opened(tokens, weights, draft)
        start = None if after_start is None else max(len(tokens) - after_start, 0)
        if self.with_eos and not draft.chat:
            while len(tokens) > len(self.leading) and tokens[-1] == self.eos:
                del tokens[-1], weights[-1]
            tokens, weights = tokens + eos, weights + [end_weight(pieces)] * len(eos)
        if weights and draft.source is None:
            weights[0] = 0.0
        markers = {token for piece in pieces if piece.role == "end" for token in self.last_token(piece.text)}
        return TokenizedExample(tokens, weights, start, [*eos, *markers])

    def _opened(self, tokens: list[int], weights: list[float], draft: TextExample) -> tuple[list[int], list[float]]:
        """With at most one BOS. A chat has the template's; other text gets the tokenizer's."""
        while tokens[:2] == [self.bos] * 2:
            tokens, weights = tokens[1:], weights[1:]
        opening = [] if draft.chat or tokens[: len(self.leading)] == self.leading else self.leading
        if not self.with_eos and not opening and weights and weights[0]:  # a scored token needs one before it
            opening = [token for token in (self.bos, self.eos) if token is not None][:1]
        return opening + tokens, [0.0] * len(opening) + weights

    def _weights(self, pieces: list[Piece], tokens: list[int], offsets: list[tuple[int, int]]) -> list[float]:
        if len({piece.weight for piece in pieces}) <= 1:
            return [pieces[0].weight if pieces else 0.0] * len(tokens)
        if self.has_offsets:
            return weights_by_offsets(pieces, offsets)
        return weights_by_prefixes(pieces, tokens, self.plain)

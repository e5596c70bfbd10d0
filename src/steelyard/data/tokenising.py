"""Drafts to tokens and weights, with the special tokens in place."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from steelyard.data.alignment import weights_by_offsets, weights_by_prefixes
from steelyard.data.pieces import Draft, Piece, end_weight


@dataclass(slots=True)
class Tokenised:
    tokens: list[int]
    weights: list[float]
    answer_start: int | None = None  # the first weighted token after the prompt, where the row has one
    end_tokens: list[int] = field(default_factory=list)  # those that end its turns


class Tokeniser:
    """Tokenises each draft's whole text once, as the tokenizer would alone."""

    def __init__(self, tokenizer: Any, *, with_eos: bool = True) -> None:
        self.tokenizer, self.with_eos = tokenizer, with_eos
        self.bos: int | None = tokenizer.bos_token_id
        self.eos: int | None = tokenizer.eos_token_id
        self.has_offsets: bool = getattr(tokenizer, "is_fast", False)
        self.leading = self._leading_tokens()
        self._last_tokens: dict[str, list[int]] = {}

    def __call__(self, drafts: Sequence[Draft]) -> list[Tokenised]:
        batch = self._tokenise([draft.text for draft in drafts]) if drafts else None
        return [self._finish(draft, batch, index) for index, draft in enumerate(drafts)]

    def plain(self, text: str) -> list[int]:
        """The tokens of `text` alone, with nothing added."""
        return self._tokenise(text)["input_ids"]

    def last_token(self, marker: str) -> list[int]:
        if marker not in self._last_tokens:
            self._last_tokens[marker] = self.plain(marker)[-1:]
        return self._last_tokens[marker]

    def _tokenise(self, text: str | list[str]) -> Any:
        return self.tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False)

    def _leading_tokens(self) -> list[int]:
        """What the tokenizer puts before any text: a BOS, or nothing."""
        bare, full = self.plain("a"), self.tokenizer("a")["input_ids"]
        return next((full[:i] for i in range(len(full)) if full[i : i + len(bare)] == bare), [])

    def _finish(self, draft: Draft, batch: Any, index: int) -> Tokenised:
        eos = [] if self.eos is None else [self.eos]
        if draft.given:
            return Tokenised(draft.given.tokens, draft.given.weights, end_tokens=eos)
        pieces, tokens = [piece for piece in draft.pieces if piece.text], batch["input_ids"][index]
        weights = of_answers = self._weights(pieces, tokens, batch, index)
        if any(piece.role == "prompt" and piece.weight for piece in pieces):
            answers = [piece._replace(weight=0.0) if piece.role == "prompt" else piece for piece in pieces]
            of_answers = self._weights(answers, tokens, batch, index)
        start = next((i for i, weight in enumerate(of_answers) if weight), None)

        repeated = 0
        while tokens[repeated : repeated + 2] == [self.bos] * 2:
            repeated += 1
        tokens, weights, added = tokens[repeated:], weights[repeated:], -repeated
        if not draft.chat:
            if tokens[: len(self.leading)] != self.leading:
                tokens, weights = self.leading + tokens, [0.0] * len(self.leading) + weights
                added += len(self.leading)
        if (
            not self.with_eos
            and weights
            and weights[0]
            and (opener := self.eos if self.bos is None else self.bos) is not None
        ):
            # A scored token needs something before it.
            tokens, weights, added = [opener, *tokens], [0.0, *weights], added + 1
        if self.with_eos and not draft.chat:
            while len(tokens) > len(self.leading) and tokens[-1] == self.eos:
                del tokens[-1], weights[-1]
            tokens, weights = tokens + eos, weights + [end_weight(pieces)] * len(eos)
        if weights:
            weights[0] = 0.0
        markers = {token for piece in pieces if piece.role == "end" for token in self.last_token(piece.text)}
        return Tokenised(tokens, weights, None if start is None else max(start + added, 0), [*eos, *markers])

    def _weights(self, pieces: list[Piece], tokens: list[int], batch: Any, index: int) -> list[float]:
        if len({piece.weight for piece in pieces}) <= 1:
            return [pieces[0].weight if pieces else 0.0] * len(tokens)
        if self.has_offsets:
            return weights_by_offsets(pieces, batch.encodings[index].offsets)
        return weights_by_prefixes(pieces, tokens, self.plain)

"""Drafts to tokens and weights, with the special tokens in place."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from steelyard.data.alignment import weights_by_offsets, weights_by_prefixes
from steelyard.data.pieces import Draft, Piece, end_weight


@dataclass(slots=True)
class Tokenised:
    tokens: list[int]
    weights: list[float]


class Tokeniser:
    """Tokenises each draft's whole text once, as the tokenizer would alone."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.bos: int | None = tokenizer.bos_token_id
        self.eos: int | None = tokenizer.eos_token_id
        self.has_offsets: bool = getattr(tokenizer, "is_fast", False)
        self.leading = self._leading_tokens()

    def __call__(self, drafts: Sequence[Draft]) -> list[Tokenised]:
        if not drafts:
            return []
        batch = self._tokenise([draft.text for draft in drafts])
        results = []
        for index, (draft, tokens) in enumerate(zip(drafts, batch["input_ids"], strict=True)):
            pieces = [piece for piece in draft.pieces if piece.text]
            row = Tokenised(tokens, self._weights(pieces, tokens, batch, index))
            if not draft.chat:
                self._add_special_tokens(row, end_weight(pieces))
            if row.weights:
                row.weights[0] = 0.0
            results.append(row)
        return results

    def plain(self, text: str) -> list[int]:
        """The tokens of `text` alone, with nothing added."""
        return self._tokenise(text)["input_ids"]

    def _tokenise(self, text: str | list[str]) -> Any:
        return self.tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False)

    def _leading_tokens(self) -> list[int]:
        """What the tokenizer puts before any text: a BOS, or nothing."""
        bare, full = self.plain("a"), self.tokenizer("a")["input_ids"]
        return next((full[:i] for i in range(len(full)) if full[i : i + len(bare)] == bare), [])

    def _weights(self, pieces: list[Piece], tokens: list[int], batch: Any, index: int) -> list[float]:
        if len({piece.weight for piece in pieces}) <= 1:
            return [pieces[0].weight if pieces else 0.0] * len(tokens)
        if self.has_offsets:
            return weights_by_offsets(pieces, batch.encodings[index].offsets)
        return weights_by_prefixes(pieces, tokens, self.plain)

    def _add_special_tokens(self, row: Tokenised, eos_weight: float) -> None:
        tokens, weights = row.tokens, row.weights
        while tokens and tokens[-1] == self.eos:
            del tokens[-1], weights[-1]
        while len(tokens) > 1 and tokens[0] == tokens[1] == self.bos:
            del tokens[0], weights[0]
        if tokens[: len(self.leading)] != self.leading:
            tokens[:0], weights[:0] = self.leading, [0.0] * len(self.leading)
        if self.eos is not None:
            tokens.append(self.eos)
            weights.append(eos_weight)

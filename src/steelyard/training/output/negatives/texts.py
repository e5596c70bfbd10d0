"""Turns tokens into short texts for the report and for warnings."""

from collections.abc import Sequence
from typing import Any

from steelyard.generation.search import Output
from steelyard.training.output.negatives.sample import Context

_TOKEN_CHARACTERS = 40
_CONTEXT_CHARACTERS = 120
_OUTPUT_CHARACTERS = 400


class Texts:
    """Decodes tokens, and shortens the texts."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._filler = tokenizer.encode("a", add_special_tokens=False)[-1:]

    def token(self, token: int) -> str:
        """Returns a token's text. One that has none, such as a part of a character, is shown by its id."""
        text = ""
        if token < len(self._tokenizer):  # a model's vocabulary may be padded
            # Some decoders drop the space of a text's first token, so a filler token goes first.
            text = self._decode([*self._filler, token])[len(self._decode(self._filler)) :]
        if not text or "\ufffd" in text:
            return f"<token {token}>"
        return text[:_TOKEN_CHARACTERS]

    def context(self, context: Context) -> str:
        """Returns the end of a context. An arrow stands between an encoder's input and its target."""
        if context.source:
            return f"{self._end(context.source)} → {self._end(context.tokens)}"
        return self._end(context.tokens)

    def output(self, output: Output) -> str:
        if output.hit_cap or len(output.raw) > _OUTPUT_CHARACTERS:
            return output.raw[:_OUTPUT_CHARACTERS] + "…"
        return output.raw

    def _end(self, tokens: Sequence[int]) -> str:
        text = self._decode(tokens[-_CONTEXT_CHARACTERS:])
        if max(len(text), len(tokens)) > _CONTEXT_CHARACTERS:
            return "…" + text[-_CONTEXT_CHARACTERS:]
        return text

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

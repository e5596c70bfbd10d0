"""Reads the `logprobs` of an OpenAI-compatible server, which identifies tokens by their text."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from steelyard.data.rows.fields import RowError, shown
from steelyard.data.rows.values import unpacked
from steelyard.data.scores.columns import LOGPROBS, TOP_LOGPROBS
from steelyard.example import Ints

_TOKEN_ID = re.compile(r"token_id:(\d{1,9})")  # as vLLM writes a token under return_tokens_as_token_ids
_AS_BYTES = re.compile(r"bytes:.*\\x[0-9a-f]{2}")  # as OpenAI's completions write a part of a character
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens
_BROKEN = "\ufffd"  # what an incomplete character decodes to


class ServerToken(NamedTuple):
    text: str | None  # None if the row lists only the log-probabilities
    logprob: float | None  # None for the first token of an echoed prompt
    top: list[tuple[str, float]]


def server_tokens(row: Mapping[str, Any]) -> list[ServerToken]:
    """Reads the `logprobs` of a chat completion or a completion. Its lists may also be separate columns."""
    given = unpacked(row.get(LOGPROBS))
    if isinstance(given, Mapping):
        row = given
        given = unpacked(row.get("content"))
    if given is None:
        given = unpacked(row.get("token_logprobs"))
    if isinstance(given[0], Mapping):
        return [_token(_text(item), item["logprob"], item.get(TOP_LOGPROBS)) for item in given]
    texts = _items(row.get("tokens")) or [None] * len(given)
    tops = _items(row.get(TOP_LOGPROBS)) or [None] * len(given)
    return [_token(*each) for each in zip(texts, given, tops, strict=True)]


def _token(text: str | None, logprob: Any, top: Any) -> ServerToken:
    if logprob is not None:
        logprob = float(logprob)
        if math.isnan(logprob):  # pandas writes NaN for null
            logprob = None
    return ServerToken(text and _readable(text), logprob, _top(top))


def _items(value: Any) -> list[Any]:
    """Reads a list, an array, or a table's cell."""
    return [] if value is None else list(unpacked(value))


def _readable(text: str) -> str:
    return _BROKEN if _AS_BYTES.match(text) else text


def _top(given: Any) -> list[tuple[str, float]]:
    """Reads a position's top tokens.

    Nulls are left out. JSON writes null for minus infinity, and Arrow writes it for a key that only other objects have.
    """
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        pairs = [(_text(item), item.get("logprob")) for item in _items(given)]
    return [(_readable(text), float(logprob)) for text, logprob in pairs if logprob is not None]


def _text(item: Mapping[str, Any]) -> str:
    text = str(item["token"])
    raw = _items(item.get("bytes"))
    if raw and not _TOKEN_ID.fullmatch(text):
        return bytes(raw).decode(errors="replace")
    return text


class TokenTexts:
    """Finds tokens by their decoded text, or else by their name in the vocabulary."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def is_token(self, text: str, token: int) -> bool:
        if match := _TOKEN_ID.fullmatch(text):
            return int(match[1]) == token
        if not text or _BROKEN in text:  # servers leave out special tokens, and those that begin a character
            return _BROKEN in self.text_of(token) or token in self._tokenizer.added_tokens_decoder
        if _BROKEN in self.text_of(token):  # a server may give the whole character as the text of its last token
            return not text.isascii()
        return text in (self.text_of(token), self._tokenizer.convert_ids_to_tokens(token))

    def is_inside_a_character(self, tokens: Ints, index: int) -> bool:
        """Whether the tokens before `index` end with an incomplete character."""
        if not index or _BROKEN not in self.text_of(tokens[index - 1]):
            return False
        return self._tokenizer.decode(tokens[max(index - _LONGEST_CHARACTER, 0) : index].tolist()).endswith(_BROKEN)

    def token_of(self, text: str, *, inside_a_character: bool) -> int:
        """Returns a text's token id, or -1 if it is ambiguous. Its probability then counts as outside the top."""
        if match := _TOKEN_ID.fullmatch(text):
            return int(match[1])
        if not text or _BROKEN in text:
            return -1
        if inside_a_character and not text.isascii():  # it is the whole character, which another token may be too
            return -1
        with suppress(KeyError):
            return self._tokens[text]
        if not text.isascii():  # a character that the token only completes
            return -1
        raise RowError(
            f"its top_logprobs have {shown(text)}, which is no token of this model. Use a teacher with the same "
            "tokenizer."
        )

    def text_of(self, token: int) -> str:
        return self._texts[token] if token < len(self._texts) else ""

    @cached_property
    def _texts(self) -> list[str]:
        # Some decoders drop the space of a text's first token, so each is decoded after another.
        first = self._tokenizer.encode("a", add_special_tokens=False)[-1]
        pairs = [[first], *([first, token] for token in range(len(self._tokenizer)))]
        start, *texts = self._tokenizer.batch_decode(pairs, clean_up_tokenization_spaces=False)
        return [text[len(start) :] for text in texts]

    @cached_property
    def _tokens(self) -> dict[str, int]:
        names = self._tokenizer.convert_ids_to_tokens(range(len(self._texts)))
        by_text: dict[str, int] = {}
        # SentencePiece has a fallback token such as <0x41> for each byte. It is used only if no other token fits.
        fallbacks = {}
        for token, (name, text) in enumerate(zip(names, self._texts, strict=True)):
            if name and re.fullmatch(r"<0x[0-9A-F]{2}>", name):
                fallbacks[text] = token
            else:
                by_text[text] = -1 if text in by_text else token
        return self._tokenizer.get_vocab() | fallbacks | by_text

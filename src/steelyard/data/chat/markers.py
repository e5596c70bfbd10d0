"""Keeps a chat template's turn markers as text where a message quotes them.

Before a chat is rendered, the first character of each quoted marker is swapped for a Unicode noncharacter. That keeps
every offset, and tells the quoted markers from the template's own when the rendering is tokenised.
transformers' own `sanitize_control_tokens` gives no offsets, which the weights need.
"""

import copy
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

_ESCAPES = {"<": "\ufdd0", "[": "\ufdd1"}
_UNESCAPES = str.maketrans({escape: character for character, escape in _ESCAPES.items()})
_FIRST_STAND_IN = 0x100000  # Unicode's last private-use plane


class MarkerEscaper:
    def __init__(self, markers: Iterable[str]) -> None:
        self._pattern = any_of(marker for marker in markers if marker[:1] in _ESCAPES)

    def __call__(self, value: Any) -> Any:
        """Escapes the markers in a string, or in all the strings of a list or a dict."""
        if isinstance(value, str):
            return self._pattern.sub(lambda match: _ESCAPES[match.group()[0]] + match.group()[1:], value)
        if isinstance(value, Mapping):
            return {key: self(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        return value

    def finds_any(self, value: Any) -> bool:
        return self._pattern.search(str(value)) is not None


def has_escapes(text: str) -> bool:
    return any(escape in text for escape in _ESCAPES.values())


def unescaped(text: str) -> str:
    return text.translate(_UNESCAPES) if has_escapes(text) else text


class EscapeTokenizer:
    """Tokenises a rendering that has escaped markers, using a copy of the tokenizer whose added tokens are renamed.

    Tokenising each text between the real markers separately would be wrong: some tokenizers add a space before each.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._real_ids: dict[int, int] = {}
        self._stand_ins: dict[str, str] = {}

    def __call__(self, text: str, *, special: bool = False) -> tuple[list[int], list[tuple[int, int]]]:
        """Returns the tokens and their offsets. With `special`, the tokenizer adds its BOS and EOS."""
        renamed = self._added_pattern.sub(lambda match: self._stand_in(match.group()), text)
        encoding = self._backend.encode(unescaped(renamed), add_special_tokens=special)
        return [self._real_ids.get(token, token) for token in encoding.ids], encoding.offsets

    @cached_property
    def _added(self) -> dict[str, tuple[int, Any]]:
        tokens = self._tokenizer.added_tokens_decoder.items()
        return {token.content: (number, token) for number, token in tokens if token.content[:1] in _ESCAPES}

    @cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        return any_of(self._added)

    @cached_property
    def _backend(self) -> Any:
        backend = copy.deepcopy(self._tokenizer.backend_tokenizer)
        backend.no_truncation()
        backend.no_padding()
        backend.add_special_tokens(list(self._added))
        backend.encode_special_tokens = True  # this means that they are encoded as ordinary text
        return backend

    def _stand_in(self, content: str) -> str:
        """Returns the new name of an added token. It has the same length, and strips the same spaces."""
        if content not in self._stand_ins:
            number, token = self._added[content]
            stand_in = chr(_FIRST_STAND_IN + len(self._stand_ins)) * len(content)
            self._stand_ins[content] = stand_in
            added = type(token)(stand_in, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            self._backend.add_tokens([added])
            self._real_ids[self._backend.token_to_id(stand_in)] = number
        return self._stand_ins[content]


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Compiles a pattern that matches the longest of the texts first, and nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or r"(?!)")

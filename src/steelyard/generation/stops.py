"""Ends an output before its first stop string. In a chat, a match in the reasoning or in template syntax is ignored."""

from collections.abc import Iterator, Sequence
from typing import Any

from steelyard.data.chat.markers import any_of
from steelyard.data.chat.output.parsing import Reply
from steelyard.data.chat.replies import ChatTurn

_PROBE = "Qzprobe"  # a made-up next word for an output, which shows what part of the reply is being written


class Stops:
    """The stop strings of a prompt that is not a chat."""

    def __init__(self, strings: Sequence[str], tokenizer: Any) -> None:
        self._strings = strings
        self._tokenizer = tokenizer
        # A token has at least one byte, so this many tokens hold any stop string that the newest token completes.
        self._tail_tokens = max((len(string.encode()) for string in strings), default=0) + 1

    def is_reached(self, tokens: list[int]) -> bool:
        """Tells whether the newest tokens end the output."""
        if not self._strings:
            return False
        tail = self._tokenizer.decode(tokens[-self._tail_tokens :])
        return any(string in tail for string in self._strings)

    def decode(self, tokens: list[int]) -> tuple[str, str]:
        """Returns the output up to its first stop string, without its special tokens and with them."""
        text = self._tokenizer.decode(tokens, skip_special_tokens=True)
        raw = self._tokenizer.decode(tokens, skip_special_tokens=False)
        text_end = next(self._matches(text), None)
        raw_end = next(self._matches(raw), None)
        return text[:text_end], raw[:raw_end]

    def _matches(self, text: str, start: int = 0) -> Iterator[int]:
        """Yields each position from `start` at which a stop string begins, in order."""
        pattern = any_of(self._strings)
        while match := pattern.search(text, start):
            yield match.start()
            start = match.start() + 1


class ReplyStops(Stops):
    """The stop strings of a chat's turn, which apply from the first word of the reply's content."""

    def __init__(self, strings: Sequence[str], tokenizer: Any, turn: ChatTurn, leads: Sequence[str]) -> None:
        """`leads` is the syntax that the template writes before a reply's content: see `TurnSyntax.leads`."""
        super().__init__(strings, tokenizer)
        self._turn = turn
        self._leads = leads

    def is_reached(self, tokens: list[int]) -> bool:
        # Parsing reads the whole output, so it waits until the newest tokens hold a stop string.
        if not super().is_reached(tokens):
            return False
        raw = self._tokenizer.decode(tokens)
        tail = self._tokenizer.decode(tokens[-self._tail_tokens :])
        return self._first_stop(raw, len(raw) - len(tail)) is not None

    def decode(self, tokens: list[int]) -> tuple[str, str]:
        decode = self._tokenizer.decode
        raw = decode(tokens, skip_special_tokens=False)
        stop = self._first_stop(raw)
        if stop is None:
            return decode(tokens, skip_special_tokens=True), raw
        # The position is in the text with special tokens, and may lie inside a token.
        special = [decode([token]) for token in set(tokens) if not decode([token], skip_special_tokens=True)]
        return any_of(filter(None, special)).sub("", raw[:stop]), raw[:stop]

    def _first_stop(self, raw: str, start: int = 0) -> int | None:
        for position in self._matches(raw, start):
            if self._applies_at(raw, position):
                return position
        return None

    def _applies_at(self, raw: str, position: int) -> bool:
        """Tells whether the reply's content has begun with the character at `position`, or earlier."""
        reply = self._continued(raw[:position])
        if _PROBE in reply.reasoning:
            return False
        if raw[position].isspace() and not _has_content(reply):
            return False
        return not self._is_in_lead(raw, position)

    def _is_in_lead(self, raw: str, position: int) -> bool:
        """Tells whether `position` is in the template's syntax, of which only a part may be written so far.

        The parser would mistake such an unfinished tag for content.
        """
        for lead in self._leads:
            for start in range(max(position - len(lead) + 1, 0), position + 1):
                is_lead = lead.startswith(raw[start : start + len(lead)])
                if is_lead and not _has_content(self._continued(raw[:start])):
                    return True
        return False

    def _continued(self, raw: str) -> Reply:
        return self._turn.parse(raw + _PROBE) or Reply(raw + _PROBE)


def _has_content(reply: Reply) -> bool:
    """Tells whether any content or a call comes before the probe."""
    return bool(reply.tool_calls or reply.content.removesuffix(_PROBE).strip())

"""Separates the assistant's turns from the rest of a rendered chat, for any template.

Text locations say where the messages' own text is. The template's text between two locations is called a gap. A turn
starts in the gap before its first location, where the generation prompt ends. It stops in the gap after its last
location, just past the end marker.

Both points are found by rendering the chat only as far as that turn, and comparing the text beside the location with
the gap. This works even if a template rewrites earlier turns.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any

from steelyard.data.chat.calls import CallFinder
from steelyard.data.chat.messages import Conversation, Message, call_of, message_of
from steelyard.data.chat.rendering import Renderer, Rendering
from steelyard.data.chat.sentinels import SECTION_TAGS, Dialect, TextLocation, plain
from steelyard.data.rows.fields import RowError
from steelyard.data.weights.marks import scaled
from steelyard.data.weights.pieces import Piece, named, syntax_piece, text_of
from steelyard.settings.data import DataSettings

TAG = r"<[^<>\s]+>|\[/?[A-Z_|]+\]"
_TAG_OR_WORD = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
_CLOSING_TAGS = re.compile(rf"(?:\s*(?:{TAG})){{1,4}}\Z")
LAST_TAG = re.compile(rf"(?:{TAG})\Z")
_CACHED_GAPS = 10_000
_LONGEST_MARKER = 200
SHORT_HISTORY = 24  # rendering this many messages costs little more than rendering an excerpt


class TurnFinder:
    """Splits a rendering into weighted pieces. End markers do not have their final weights yet."""

    def __init__(self, render: Renderer, settings: DataSettings) -> None:
        self.render = render
        self.settings = settings
        self._calls = CallFinder(render)
        self._eos: str | None = render.tokenizer.eos_token
        # The same gaps occur in row after row, so the offset at which each is cut is cached.
        self._cuts: dict[tuple[Any, ...], int] = {}

    def pieces(self, rendering: Rendering, chat: Conversation, first: int = 0) -> list[Piece]:
        """Returns prompts and turns alternately, with a prompt at each end. Messages before `first` have no weight."""
        text = rendering.text
        prompt_weight = self.settings.prompt_weight
        # A run is the consecutive locations of one message.
        runs = [list(run) for _, run in groupby(rendering.locations, key=lambda location: location.message)]
        pieces = []
        done = 0  # the number of characters that the pieces cover
        for number, run in enumerate(runs):
            index = run[0].message
            message = chat.messages[index]
            start = run[0].start
            stop = run[-1].stop
            limit = runs[number + 1][0].start if number + 1 < len(runs) else len(text)
            if index == first - 1 and prompt_weight:
                done = stop + self._tail_length(rendering, chat.tools, run[-1], limit)
                pieces.append(Piece(text[:done], 0.0, "prompt"))
            if message.weight is None or index < first:
                continue
            if message.role == "assistant":
                before = runs[number - 1][-1] if number else None
                start = max(done, self._turn_start(rendering, chat.messages, chat.tools, before, run[0]))
                stop += self._tail_length(rendering, chat.tools, run[-1], limit)
            turn = self._turn_pieces(rendering, message, run, start, stop)
            pieces += [Piece(text[done:start], prompt_weight, "prompt"), *message.weighted(turn)]
            done = stop
        return [*pieces, Piece(text[done:], prompt_weight, "prompt")]

    def _turn_pieces(
        self, rendering: Rendering, message: Message, run: list[TextLocation], start: int, stop: int
    ) -> list[Piece]:
        """Splits a turn into pieces. What the template adds takes the weight of the message's text beside it."""
        text = rendering.text
        pieces = []
        weight = run[0].pieces[0].weight
        limits = [*(location.start for location in run[1:]), stop]
        for location, limit in zip(run, limits, strict=True):
            if location.kind == "call":
                own_pieces = named(self._call_pieces(rendering, message, location, limit), "tool_calls")
                weight = 1.0
            else:
                own_pieces = self._text_pieces(text[location.start : location.stop], message, location)
            pieces += [syntax_piece(text[start : location.start], weight), *own_pieces]
            start = location.start + len(text_of(own_pieces))
            weight = location.weight_after
        tail = text[start:stop]
        # An end marker takes the weight of the text before it. A weighted call's closing tags must not, so they are
        # not counted as part of the marker.
        closing_tags = LAST_TAG if message.call_weights else _CLOSING_TAGS
        closing = closing_tags.search(tail, max(len(tail) - _LONGEST_MARKER, 0))
        marker_start = closing.start() if closing else len(tail)
        if run[-1].kind == "content":
            marker_start = 0
        pieces += [syntax_piece(tail[:marker_start], weight), Piece(tail[marker_start:], 0.0, "end")]
        return [piece for piece in pieces if piece.text]

    def _text_pieces(self, rendered: str, message: Message, location: TextLocation) -> list[Piece]:
        pieces = location.pieces
        if rendered != text_of(pieces):
            if len({piece.weight for piece in pieces}) > 1:
                raise RowError("the chat template escapes text that has several weights. Give the message one.")
            pieces = [Piece(rendered, pieces[0].weight)]
        if message.role != "assistant":
            return pieces
        if location.is_reasoning:
            return named(scaled(pieces, self.settings.reasoning_weight), "reasoning")
        return named(pieces, "reply")

    def _call_pieces(self, rendering: Rendering, message: Message, location: TextLocation, limit: int) -> list[Piece]:
        """Splits a call, from its name to its last value, into the call's own text and the template's syntax."""
        text = rendering.text[location.start : limit]
        weight = message.call_weights.get(location.call, 1.0)
        spans = self._calls.spans(message.calls[location.call], rendering.sentinels.dialect, text)
        if spans is None and weight != 1:
            raise RowError(
                f"the arguments of a tool call in message {location.message} cannot be told from the chat template's "
                "syntax. Put the call's weight on the message."
            )
        pieces = []
        done = 0
        for start, stop in spans or [(0, location.stop - location.start)]:
            pieces += [Piece(text[done:start], 1.0, "syntax"), Piece(text[start:stop], weight)]
            done = stop
        return pieces

    @cached_property
    def next_headers(self) -> dict[bool, str]:
        """The headers that follow a turn, for templates without an end marker, such as GLM's.

        The key says whether the turn has tool calls.
        """
        if self.end_marker is not None:
            return {}
        headers = {}
        question = message_of("user", "a")
        calling = Message("assistant", [], 1.0, [call_of("f", {})])
        for reply, following in ((message_of("assistant", "b"), question), (calling, message_of("tool", "c"))):
            chat = Conversation([question, reply, following])
            with suppress(RowError):
                ending = self.pieces(self.render.locate(chat.messages, None), chat)[-2]
                tag = LAST_TAG.search(ending.text)
                if ending.role == "end" and tag:
                    headers[bool(reply.calls)] = tag.group()
        return headers

    def _turn_start(
        self,
        rendering: Rendering,
        messages: Sequence[Message],
        tools: Any,
        before: TextLocation | None,
        first: TextLocation,
    ) -> int:
        """Finds where a turn begins: at the end of the generation prompt, in the gap between `before` and `first`."""
        gap_start = before.stop if before else 0
        gap = rendering.text[gap_start : first.start]
        role_before = messages[before.message].role if before else None
        key = ("start", gap, role_before, first.kind, bool(tools))
        if key not in self._cuts:
            cut = len(gap)
            with suppress(RowError):
                cut = self._header_length(rendering, tools, before, first, gap)
            self._cache_cut(key, cut)
        return gap_start + self._cuts[key]

    def _header_length(
        self, rendering: Rendering, tools: Any, before: TextLocation | None, first: TextLocation, gap: str
    ) -> int:
        """Counts the characters of `gap` that belong to the prompt. That is all of them if nothing shows otherwise."""
        history = rendering.sentinels.messages[: first.message]
        history = self._excerpt_with_header(rendering, history, tools, before, gap) or history
        prompted = self.render(history, tools, prompt=True)
        header = rendering.sentinels.after(before, prompted)
        if header is None:
            return len(gap)
        if first.kind == "call":
            return len(_common_start(header, gap))
        if not gap.startswith(header):
            return len(gap)
        opens_reasoning = SECTION_TAGS.match(gap[len(header) :].lstrip())
        has_prompt = self.generation_prompt and self.settings.chat_branches is not False
        if opens_reasoning or has_prompt or prompted != self.render(history, tools):
            return len(header)
        # The template has no generation prompt, so everything before the reply's text is its header.
        return len(gap)

    def _excerpt_with_header(
        self, rendering: Rendering, earlier: list[dict[str, Any]], tools: Any, before: TextLocation | None, gap: str
    ) -> list[dict[str, Any]] | None:
        """Returns the opening and the last exchanges of a long history, if their generation prompt matches `gap`.

        A gap that holds a call's id or arguments is different at each turn, so the cache does not help. Rendering the
        whole history each time would take quadratic time.
        """
        if len(earlier) <= SHORT_HISTORY or self.render.counts_messages:
            return None
        if before is None or before.message >= len(earlier):  # Gemma 4 writes a turn's text after its calls' results
            return None
        replies = (index for index in reversed(range(before.message)) if earlier[index]["role"] == "assistant")
        start = next(replies, None)
        if start is None:
            return None
        excerpt = [*takewhile(lambda message: message["role"] != "assistant", earlier), *earlier[start:]]
        with suppress(RowError):
            header = rendering.sentinels.after(before, self.render(excerpt, tools, prompt=True))
            if header is not None and gap.startswith(header):
                return excerpt
        return None

    def _tail_length(self, rendering: Rendering, tools: Any, last: TextLocation, limit: int) -> int:
        """Counts the characters from a turn's `last` location through its end marker, up to position `limit`."""
        gap = rendering.text[last.stop : limit]
        key = ("end", gap, last.kind, limit == len(rendering.text))
        if key not in self._cuts:
            ending = self._ending_as_last_turn(rendering, tools, last)
            tail = _common_start(gap if ending is None else ending, gap).rstrip()
            self._cache_cut(key, len(self._through_end_marker(tail, gap)))
        return self._cuts[key]

    def _ending_as_last_turn(self, rendering: Rendering, tools: Any, last: TextLocation) -> str | None:
        """Returns what the template writes after `last` if the chat ends with that turn."""
        chat = rendering.sentinels.messages[: last.message + 1]
        opening = list(takewhile(lambda message: message["role"] != "assistant", chat))
        # How a turn ends seldom depends on the turns between, and rendering them all would take quadratic time.
        for messages in ([*opening, chat[-1]], chat):
            with suppress(RowError):
                ending = rendering.sentinels.after(last, self.render(messages, tools))
                if ending is not None:
                    return ending
        return None

    def _through_end_marker(self, tail: str, gap: str) -> str:
        """Shortens or extends `tail`, which is a prefix of `gap`, so that it ends with the end marker."""
        for marker in (self.end_marker, self._eos):
            if marker and marker in tail:
                return tail[: tail.index(marker) + len(marker)]
        # Either the marker is different when a turn is not the last, or only the next turn's header ends a turn.
        next_tag = re.compile(TAG).match(gap, len(tail))
        if next_tag and (not tail or self.end_marker is None):
            return gap[: next_tag.end()]
        return tail

    @cached_property
    def generation_prompt(self) -> str:
        """The text that the template adds after a question to start the assistant's turn. It may be empty."""
        question = plain([message_of("user", "a")], Dialect())
        with suppress(RowError):
            return self.render(question, None, prompt=True)[len(self.render(question, None)) :]
        return ""

    @cached_property
    def end_marker(self) -> str | None:
        """The text that follows a plain reply, whether or not it is the last turn. None if nothing follows the last."""
        chat = [message_of(role, f"Turn {n}") for n, role in enumerate(("user", "assistant", "user"))]
        try:
            last = self.render.locate(chat[:2], None)
            inner = self.render.locate(chat, None)
            messages = last.sentinels.messages
            always_prompts = self.render(messages, None) == self.render(messages, None, prompt=True)
        except RowError:
            return ""
        tail = last.text.partition("Turn 1")[2]
        marker = _common_start(tail, inner.text.partition("Turn 1")[2]).strip()
        first_tag = re.match(TAG, marker)
        if always_prompts and marker != tail.strip() and first_tag:
            return first_tag.group()  # the rest is the start of the next header
        return marker if tail.strip() else None

    def _cache_cut(self, key: tuple[Any, ...], cut: int) -> None:
        if len(self._cuts) >= _CACHED_GAPS:
            self._cuts.clear()
        self._cuts[key] = cut


def _common_start(first: str, second: str) -> str:
    """Returns the common prefix in whole tags and words, so that `<think>` and `<tool_call>` have none."""
    length = 0
    for one, other in zip(_TAG_OR_WORD.finditer(first), _TAG_OR_WORD.finditer(second), strict=False):
        if one.group() != other.group():
            break
        length = one.end()
    return first[:length]

"""Tells the assistant's turns from the rest of a rendered chat, in any template.

Anchors give the messages' own text. A turn reaches back from its first anchor to where the generation prompt
ends, and on from its last anchor through the end marker. Both are found by rendering the chat only as far as
that turn, and comparing the text beside the anchor, which holds even where a template rewrites earlier turns.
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
from steelyard.data.chat.sentinels import SECTION_TAGS, Anchor, Dialect, plain
from steelyard.data.rows.fields import RowError
from steelyard.data.weights.marks import scaled
from steelyard.data.weights.pieces import Piece, named, syntax_piece, text_of
from steelyard.settings.data import DataSettings

TAG = r"<[^<>\s]+>|\[/?[A-Z_|]+\]"
_UNIT = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
_CLOSING_TAGS = re.compile(rf"(?:\s*(?:{TAG})){{1,4}}\Z")
LAST_TAG = re.compile(rf"(?:{TAG})\Z")
_CACHED_GAPS, _LONGEST_MARKER = 10_000, 200
SHORT_HISTORY = 24  # messages, which cost little more to render than an excerpt of them


class TurnFinder:
    """Splits a rendering into weighted pieces. End markers do not have their final weights yet."""

    def __init__(self, render: Renderer, settings: DataSettings) -> None:
        self.render, self.settings, self._calls = render, settings, CallFinder(render)
        self._eos: str | None = render.tokenizer.eos_token
        # The template's own text between two anchors repeats from row to row, and so does its division.
        self._cuts: dict[tuple[Any, ...], int] = {}

    def pieces(self, rendering: Rendering, chat: Conversation, first: int = 0) -> list[Piece]:
        """Returns prompts and turns alternately, with a prompt at each end. Messages before `first` have no weight."""
        text, messages, prompt_weight = rendering.text, chat.messages, self.settings.prompt_weight
        runs = [list(run) for _, run in groupby(rendering.anchors, key=lambda anchor: anchor.message)]
        pieces, done = [], 0
        for number, run in enumerate(runs):
            index = run[0].message
            message, start, stop = messages[index], run[0].start, run[-1].stop
            limit = runs[number + 1][0].start if number + 1 < len(runs) else len(text)
            if index == first - 1 and prompt_weight:
                done = stop + self._tail_length(rendering, chat.tools, run[-1], limit)
                pieces.append(Piece(text[:done], 0.0, "prompt"))
            if message.weight is None or index < first:
                continue
            if message.role == "assistant":
                before = runs[number - 1][-1] if number else None
                start = max(done, self._turn_start(rendering, messages, chat.tools, before, run[0]))
                stop += self._tail_length(rendering, chat.tools, run[-1], limit)
            turn = self._turn_pieces(rendering, message, run, start, stop)
            pieces += [Piece(text[done:start], prompt_weight, "prompt"), *message.weighted(turn)]
            done = stop
        return [*pieces, Piece(text[done:], prompt_weight, "prompt")]

    def _turn_pieces(
        self, rendering: Rendering, message: Message, run: list[Anchor], start: int, stop: int
    ) -> list[Piece]:
        """Splits a turn into pieces. What the template adds takes the weight of the message's text beside it."""
        text, pieces, weight = rendering.text, [], run[0].pieces[0].weight
        for anchor, limit in zip(run, [*(anchor.start for anchor in run[1:]), stop], strict=True):
            if anchor.kind == "call":
                anchor_pieces = named(self._call_pieces(rendering, message, anchor, limit), "tool_calls")
                weight = 1.0
            else:
                anchor_pieces = self._text_pieces(text[anchor.start : anchor.stop], message, anchor)
            pieces += [syntax_piece(text[start : anchor.start], weight), *anchor_pieces]
            start, weight = anchor.start + len(text_of(anchor_pieces)), anchor.weight_after
        tail = text[start:stop]
        # An end marker takes the weight of what precedes it, which a call's closing tags must not.
        closing_tags = LAST_TAG if message.call_weights else _CLOSING_TAGS
        closing = closing_tags.search(tail, max(len(tail) - _LONGEST_MARKER, 0))
        marker_start = closing.start() if closing else len(tail)
        if run[-1].kind == "content":
            marker_start = 0
        pieces += [syntax_piece(tail[:marker_start], weight), Piece(tail[marker_start:], 0.0, "end")]
        return [piece for piece in pieces if piece.text]

    def _text_pieces(self, rendered: str, message: Message, anchor: Anchor) -> list[Piece]:
        pieces = anchor.pieces
        if rendered != text_of(pieces):
            if len({piece.weight for piece in pieces}) > 1:
                raise RowError("the chat template escapes text that has several weights. Give the message one.")
            pieces = [Piece(rendered, pieces[0].weight)]
        if message.role != "assistant":
            return pieces
        if anchor.is_reasoning:
            return named(scaled(pieces, self.settings.reasoning_weight), "reasoning")
        return named(pieces, "reply")

    def _call_pieces(self, rendering: Rendering, message: Message, anchor: Anchor, limit: int) -> list[Piece]:
        """Splits a call, from its name to its last value."""
        text, weight = rendering.text[anchor.start : limit], message.call_weights.get(anchor.call, 1.0)
        spans = self._calls.spans(message.calls[anchor.call], rendering.sentinels.dialect, text)
        if spans is None and weight != 1:
            raise RowError(
                f"the arguments of a tool call in message {anchor.message} cannot be told from the chat template's "
                "syntax. Put the call's weight on the message."
            )
        pieces, done = [], 0
        for start, stop in spans or [(0, anchor.stop - anchor.start)]:
            pieces += [Piece(text[done:start], 1.0, "syntax"), Piece(text[start:stop], weight)]
            done = stop
        return pieces

    @cached_property
    def next_headers(self) -> dict[bool, str]:
        """Where nothing ends the last turn, as in GLM: the header that ends an earlier one, by whether it calls."""
        if self.end_marker is not None:
            return {}
        headers, question = {}, message_of("user", "a")
        calling = Message("assistant", [], 1.0, [call_of("f", {})])
        for reply, following in ((message_of("assistant", "b"), question), (calling, message_of("tool", "c"))):
            chat = Conversation([question, reply, following])
            with suppress(RowError):
                ending = self.pieces(self.render.anchored(chat.messages, None), chat)[-2]
                if ending.role == "end" and (tag := LAST_TAG.search(ending.text)):
                    headers[bool(reply.calls)] = tag.group()
        return headers

    def _turn_start(
        self, rendering: Rendering, messages: Sequence[Message], tools: Any, before: Anchor | None, first: Anchor
    ) -> int:
        """Finds where a turn begins: at the end of the generation prompt, between the anchors `before` and `first`."""
        origin = before.stop if before else 0
        gap = rendering.text[origin : first.start]
        key = ("start", gap, before and messages[before.message].role, first.kind, bool(tools))
        if key not in self._cuts:
            cut, earlier = len(gap), rendering.sentinels.messages[: first.message]
            with suppress(RowError):
                earlier = self._excerpt_with_header(rendering, earlier, tools, before, gap) or earlier
                prompted = self.render(earlier, tools, prompt=True)
                header = rendering.sentinels.after(before, prompted)
                if header is not None and first.kind == "call":
                    cut = len(_common_start(header, gap))
                elif header is not None and gap.startswith(header):
                    # Without a generation prompt, what precedes a reply is its header, unless it opens a thought.
                    thinks = SECTION_TAGS.match(gap[len(header) :].lstrip())
                    has_prompt = self.generation_prompt and self.settings.chat_branches is not False
                    if thinks or has_prompt or prompted != self.render(earlier, tools):
                        cut = len(header)
            self._cache_cut(key, cut)
        return origin + self._cuts[key]

    def _excerpt_with_header(
        self, rendering: Rendering, earlier: list[dict[str, Any]], tools: Any, before: Anchor | None, gap: str
    ) -> list[dict[str, Any]] | None:
        """Returns the opening and the last exchanges of a long history, if their prompt ends as `gap` begins.

        A gap that holds a call's id or arguments is new at each turn, so the whole history would take quadratic time.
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

    def _tail_length(self, rendering: Rendering, tools: Any, last: Anchor, limit: int) -> int:
        """Counts the characters from a turn's `last` anchor through its end marker, up to position `limit`."""
        gap = rendering.text[last.stop : limit]
        key = ("end", gap, last.kind, limit == len(rendering.text))
        if key not in self._cuts:
            ending, chat = None, rendering.sentinels.messages[: last.message + 1]
            opening = list(takewhile(lambda message: message["role"] != "assistant", chat))
            # How a turn ends seldom depends on the turns between, and rendering them all would take quadratic time.
            for shortened in ([*opening, chat[-1]], chat):
                with suppress(RowError):
                    ending = rendering.sentinels.after(last, self.render(shortened, tools))
                if ending is not None:
                    break
            tail = _common_start(gap if ending is None else ending, gap).rstrip()
            for marker in filter(None, (self.end_marker, self._eos)):
                if marker in tail:
                    tail = tail[: tail.index(marker) + len(marker)]
                    break
            else:
                # The marker differs once a turn is not the last; or the next turn's header is all there is.
                next_tag = re.compile(TAG).match(gap, len(tail))
                if next_tag and (not tail or self.end_marker is None):
                    tail = gap[: next_tag.end()]
            self._cache_cut(key, len(tail))
        return self._cuts[key]

    @cached_property
    def generation_prompt(self) -> str:
        """What the template adds to a question for the assistant to begin. It may be nothing."""
        question = plain([message_of("user", "a")], Dialect())
        with suppress(RowError):
            return self.render(question, None, prompt=True)[len(self.render(question, None)) :]
        return ""

    @cached_property
    def end_marker(self) -> str | None:
        """What follows a plain reply, both when it is the last and when not. None if nothing ends the last."""
        chat = [message_of(role, f"Turn {n}") for n, role in enumerate(("user", "assistant", "user"))]
        try:
            last, inner = (self.render.anchored(chat[:n], None) for n in (2, 3))
            messages = last.sentinels.messages
            always_prompts = self.render(messages, None) == self.render(messages, None, prompt=True)
        except RowError:
            return ""
        tail = last.text.partition("Turn 1")[2]
        marker = _common_start(tail, inner.text.partition("Turn 1")[2]).strip()
        if always_prompts and marker != tail.strip() and (first_tag := re.match(TAG, marker)):
            return first_tag.group()  # the rest opens the next header
        return marker if tail.strip() else None

    def _cache_cut(self, key: tuple[Any, ...], cut: int) -> None:
        if len(self._cuts) >= _CACHED_GAPS:
            self._cuts.clear()
        self._cuts[key] = cut


def _common_start(first: str, second: str) -> str:
    """Returns the common prefix in whole tags and words, so that `<think>` and `<tool_call>` have none."""
    length = 0
    for one, other in zip(_UNIT.finditer(first), _UNIT.finditer(second), strict=False):
        if one.group() != other.group():
            break
        length = one.end()
    return first[:length]

"""Tells the assistant's turns from the rest of a rendered chat, in any template.

Anchors give the messages' own text. A turn reaches back from its first anchor to where the generation prompt
ends, and on from its last anchor through the end marker. Both are found by rendering the chat only as far as
that turn, and comparing the text beside the anchor, which holds even where a template rewrites earlier turns.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any

from steelyard.corrections import note_correction, refuse_in_new_runs
from steelyard.data.chat.anchors import SECTION_TAGS, Anchor, Dialect, plain
from steelyard.data.chat.markers import MarkerEscaper, has_escapes
from steelyard.data.chat.messages import Message, message_of
from steelyard.data.chat.rendering import Renderer, Rendering, template_text
from steelyard.data.rows import RowError, RowWarnings
from steelyard.data.text_example import Piece, slice_pieces
from steelyard.data.weights import scaled
from steelyard.settings.data import DataSettings

_TAG = r"<[^<>\s]+>|\[/?[A-Z_|]+\]"
_UNIT = re.compile(rf"{_TAG}|\w+|.", re.DOTALL)
_CLOSING_TAGS = re.compile(rf"(?:\s*(?:{_TAG})){{1,4}}\Z")
_REMEMBERED_GAPS, _LONGEST_MARKER = 10_000, 200


class ChatTemplate:
    def __init__(self, tokenizer: Any, settings: DataSettings) -> None:
        self.render = Renderer(tokenizer, template_text(settings.chat_template), settings.chat_date)
        self._tokenizer, self._allow_markers = tokenizer, settings.allow_turn_markers
        self.available = self.render.available
        self.final_markers: set[str] = set()  # what has ended the last reply of a chat
        self._eos: str | None = tokenizer.eos_token
        # The template's own text between two anchors repeats from row to row, and so does its division.
        self._cuts: dict[tuple[Any, ...], int] = {}

    def pieces(self, messages: list[Message], tools: Any, prompt_weight: float, warnings: RowWarnings) -> list[Piece]:
        """Renders a chat as weighted pieces. End markers do not have their final weights yet."""
        if not messages:
            raise RowError("the chat has no messages. Add some, or remove the row.")
        messages = [self._without_end_marker(m) if m.role == "assistant" else m for m in messages]
        messages, tools = self._with_markers_as_text(messages, tools, warnings)
        rendering = self.render.anchored(messages, tools, warnings)
        text, anchors = rendering.text, rendering.anchors
        runs = [list(run) for _, run in groupby(anchors, key=lambda anchor: anchor.message)]
        spoken = {anchor.message for anchor in rendering.marks.anchors}
        if any(message.weight and index not in spoken for index, message in enumerate(messages)):
            warnings.add("A weighted turn is empty, so nothing of it is trained.")
        pieces, done = [], 0
        for number, run in enumerate(runs):
            message = messages[run[0].message]
            if message.weight is None:
                continue
            start, stop = run[0].start, run[-1].stop
            if message.role == "assistant":
                before = runs[number - 1][-1] if number else None
                limit = runs[number + 1][0].start if number + 1 < len(runs) else len(text)
                start = max(done, self._turn_start(rendering, messages, tools, before, run[0]))
                stop += self._tail_length(rendering, tools, run[-1], limit)
            turn = _turn_pieces(text, run, start, stop)
            if run[-1].kind == "content" and turn[-1].role == "end" and run[0].message == len(messages) - 1:
                self.final_markers.add(turn[-1].text)
            pieces += [Piece(text[done:start], prompt_weight, "prompt"), *scaled(turn, message.weight)]
            done = stop
        return [*pieces, Piece(text[done:], prompt_weight, "prompt")]

    def prompt(self, messages: list[Message], tools: Any, warnings: RowWarnings) -> str:
        """Renders a chat up to where the assistant's next turn would begin."""
        messages, tools = self._with_markers_as_text(messages, tools, warnings)
        return self.render(plain(messages, Dialect()), tools, prompt=True)

    def reply(self, text: str, warnings: RowWarnings) -> str:
        """Escapes the turn markers in text that follows `prompt`, such as a choice."""
        (message,), _ = self._with_markers_as_text([message_of("assistant", text)], None, warnings)
        return message.text

    def _with_markers_as_text(
        self, messages: list[Message], tools: Any, warnings: RowWarnings
    ) -> tuple[list[Message], Any]:
        if any(has_escapes(message.text) for message in messages):
            refuse_in_new_runs(RowError("a message holds U+FDD0 or U+FDD1, which are no characters. Remove them."))
        if self._allow_markers or not self.available:
            return messages, tools
        escape = self._escaper
        if not escape.finds_any([tools, [(m.text, m.calls, m.reasoning, m.extras) for m in messages]]):
            return messages, tools
        if not getattr(self._tokenizer, "is_fast", False):
            refuse_in_new_runs(
                RowError(
                    "a message holds a turn marker, which this tokenizer cannot keep as text. Remove it, or set "
                    "allow_turn_markers."
                )
            )
            return messages, tools
        warnings.add(
            "A message holds a turn marker of the chat template, which stays text. To make it the special token, "
            "set allow_turn_markers."
        )
        note_correction("markers")
        escaped = []
        for message in messages:
            text, pieces = escape(message.text), []
            for piece in message.pieces:  # a marker may lie across two pieces
                pieces.append(piece._replace(text=text[: len(piece.text)]))
                text = text[len(piece.text) :]
            parts = escape({"calls": message.calls, "reasoning": message.reasoning, "extras": message.extras})
            escaped.append(replace(message, pieces=pieces, **parts))
        return escaped, escape(tools)

    @cached_property
    def _escaper(self) -> MarkerEscaper:
        """Turn markers are the added tokens around plain turns. Others, such as `<think>`, belong in a message."""
        frames = [self._tokenizer.bos_token or "", self._eos or ""]
        for roles in (("user", "assistant"), ("system", "user", "assistant", "user")):
            for prompt in (False, True):
                with suppress(RowError):
                    frames.append(
                        self.render(plain([message_of(r, "a") for r in roles], Dialect()), None, prompt=prompt)
                    )
        frame = "".join(frames)
        added = (token.content for token in self._tokenizer.added_tokens_decoder.values())
        return MarkerEscaper(text for text in added if text in frame and not SECTION_TAGS.fullmatch(text))

    def _without_end_marker(self, reply: Message) -> Message:
        """Strips an end marker from a reply, since the template adds one."""
        text = reply.text.rstrip()
        if not text.endswith((">", "]")) or not self._end_marker:
            return reply
        for marker in filter(None, (self._end_marker, self._eos)):
            if text.endswith(marker):
                return replace(reply, pieces=slice_pieces(reply.pieces, 0, len(text) - len(marker)))
        return reply

    def _turn_start(
        self, rendering: Rendering, messages: Sequence[Message], tools: Any, before: Anchor | None, first: Anchor
    ) -> int:
        origin = before.stop if before else 0
        gap = rendering.text[origin : first.start]
        key = ("start", gap, before and messages[before.message].role, first.kind, bool(tools))
        if key not in self._cuts:
            cut, earlier = len(gap), rendering.marks.marked[: first.message]
            with suppress(RowError):
                prompted = self.render(earlier, tools, prompt=True)
                header = rendering.marks.after(before, prompted)
                if header is not None and first.kind == "call":
                    cut = len(_common_start(header, gap))
                elif header is not None and gap.startswith(header):
                    # Without a generation prompt, what precedes a reply is its header, unless it opens a thought.
                    thinks = SECTION_TAGS.match(gap[len(header) :].lstrip())
                    cut = len(header) if thinks or prompted != self.render(earlier, tools) else cut
            self._remember(key, cut)
        return origin + self._cuts[key]

    def _tail_length(self, rendering: Rendering, tools: Any, last: Anchor, limit: int) -> int:
        gap = rendering.text[last.stop : limit]
        key = ("end", gap, last.kind, limit == len(rendering.text))
        if key not in self._cuts:
            ending, chat = None, rendering.marks.marked[: last.message + 1]
            opening = list(takewhile(lambda message: message["role"] != "assistant", chat))
            # How a turn ends seldom depends on the turns between, and rendering them all would take quadratic time.
            for shortened in ([*opening, chat[-1]], chat):
                with suppress(RowError):
                    ending = rendering.marks.after(last, self.render(shortened, tools))
                if ending is not None:
                    break
            tail = _common_start(gap if ending is None else ending, gap).rstrip()
            for marker in filter(None, (self._end_marker, self._eos)):
                if marker in tail:
                    tail = tail[: tail.index(marker) + len(marker)]
                    break
            else:
                # The marker differs once a turn is not the last; or the next turn's header is all there is.
                next_tag = re.compile(_TAG).match(gap, len(tail))
                if next_tag and (not tail or self._end_marker is None):
                    tail = gap[: next_tag.end()]
            self._remember(key, len(tail))
        return self._cuts[key]

    @cached_property
    def _end_marker(self) -> str | None:
        """What follows a plain reply, both when it is the last and when not. None if nothing ends the last."""
        chat = [message_of(role, f"Turn {n}") for n, role in enumerate(("user", "assistant", "user"))]
        try:
            last, inner = (self.render.anchored(chat[:n], None, RowWarnings()) for n in (2, 3))
            always_prompts = self.render(last.marks.marked, None) == self.render(last.marks.marked, None, prompt=True)
        except RowError:
            return ""
        tail = last.text.partition("Turn 1")[2]
        marker = _common_start(tail, inner.text.partition("Turn 1")[2]).strip()
        if always_prompts and marker != tail.strip() and (first_tag := re.match(_TAG, marker)):
            return first_tag.group()  # the rest opens the next header
        return marker if tail.strip() else None

    def _remember(self, key: tuple[Any, ...], cut: int) -> None:
        if len(self._cuts) >= _REMEMBERED_GAPS:
            self._cuts.clear()
        self._cuts[key] = cut


def _turn_pieces(text: str, run: list[Anchor], start: int, stop: int) -> list[Piece]:
    """Splits a turn into pieces. What the template adds takes the weight of the message's text beside it."""
    pieces, weight = [], run[0].pieces[0].weight
    for anchor in run:
        rendered = text[anchor.start : anchor.stop]
        verbatim = rendered == "".join(piece.text for piece in anchor.pieces)
        if not verbatim and len({piece.weight for piece in anchor.pieces}) > 1:
            raise RowError("the chat template escapes text that has several weights. Give the message one.")
        pieces.append(Piece(text[start : anchor.start], 1.0 if anchor.kind == "call" else weight))
        pieces += anchor.pieces if verbatim else [Piece(rendered, anchor.pieces[0].weight)]
        start, weight = anchor.stop, anchor.weight_after
    tail = text[start:stop]
    closing = _CLOSING_TAGS.search(tail, max(len(tail) - _LONGEST_MARKER, 0))
    body = 0 if run[-1].kind == "content" else closing.start() if closing else len(tail)
    pieces += [Piece(tail[:body], weight), Piece(tail[body:], 0.0, "end")]
    return [piece for piece in pieces if piece.text]


def _common_start(first: str, second: str) -> str:
    """Returns the common prefix in whole tags and words, so that `<think>` and `<tool_call>` have none."""
    length = 0
    for one, other in zip(_UNIT.finditer(first), _UNIT.finditer(second), strict=False):
        if one.group() != other.group():
            break
        length = one.end()
    return first[:length]

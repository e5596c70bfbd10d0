"""Renders a chat so that each turn is trained once, after the context that it has at inference.

A turn is rendered as the chat's last, behind the generation prompt. Where the next turn's context still begins with
all of that, the two are one branch. Where the template has dropped or rewritten some of it, a new branch begins.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import groupby

from steelyard.data.chat.messages import TRIAL_TOOL, Conversation, Message, call_of, in_every_field, message_of
from steelyard.data.chat.rendering import Rendering, lost_weighted_text, warn_of_lost_text
from steelyard.data.chat.sentinels import CLOSES_REASONING, OPENS_REASONING, Anchor, Dialect, plain
from steelyard.data.chat.turn_by_turn import TurnByTurn
from steelyard.data.chat.turns import SHORT_HISTORY, TurnFinder
from steelyard.data.rows.fields import RowError, RowWarnings
from steelyard.data.weights.marks import scaled
from steelyard.data.weights.pieces import Piece, slice_pieces, split_at_answer, syntax_piece, text_of

Branch = list[Piece]

_REASONING_TAGS = rf"(?:\s*(?:{OPENS_REASONING}|{CLOSES_REASONING}))+\s*"
_LEADING_TAGS, _TRAILING_TAGS = re.compile(_REASONING_TAGS), re.compile(rf"{_REASONING_TAGS}\Z")
OPEN_REASONING = re.compile(rf"({OPENS_REASONING})(\s*)\Z")
_LONGEST_HEADER = 200


class Brancher:
    """Renders a chat as weighted branches, under one set of template arguments."""

    def __init__(self, turns: TurnFinder) -> None:
        self.turns, self.render, self.settings = turns, turns.render, turns.settings

    def branches(self, chat: Conversation, warnings: RowWarnings) -> list[Branch]:
        if not chat.trained_turns:
            return [self.single(chat, warnings)]
        if self._keeps_earlier_turns:  # then one rendering will do, in place of three for each turn
            with suppress(RowError):
                rendering = self.render.anchored(chat.messages, chat.tools)
                if not lost_weighted_text(rendering, chat.messages):
                    warn_of_lost_text(rendering, chat, warnings)
                    return [self.turns.pieces(rendering, chat)]
        return self._turn_by_turn(chat, warnings)

    def single(self, chat: Conversation, warnings: RowWarnings, first: int = 0) -> Branch:
        """Renders a chat once, as its template does."""
        rendering = self.render.anchored(chat.messages, chat.tools)
        warn_of_lost_text(rendering, chat, warnings)
        return self.turns.pieces(rendering, chat, first)

    def last_turn(self, chat: Conversation, warnings: RowWarnings, first: int = 0) -> Branch:
        """Renders a chat that ends with a trained turn, and puts that after the generation prompt."""
        rendering = self.render.anchored(chat.messages, chat.tools)
        pieces = self.turns.pieces(rendering, chat, first)
        reply_anchors = [anchor for anchor in rendering.anchors if anchor.message == len(chat.messages) - 1]
        if reply_anchors:
            context, answer = split_at_answer(pieces)
            # A template may have no prompt for a turn, such as a greeting that opens the chat.
            with suppress(RowError):
                context, answer = self._after_prompt(rendering, chat, reply_anchors[0], pieces, warnings)
            if header := self.turns.next_headers.get(bool(chat.messages[-1].calls)):
                answer = [*answer, Piece(header, 0.0, "end", chat.messages[-1].earlier)]
            pieces = [*context, *answer, pieces[-1]]
        warn_of_lost_text(rendering, chat, warnings)
        return pieces

    def last_turns(self, chat: Conversation) -> Iterator[tuple[int, Branch]]:
        """Yields the index and `last_turn` of trained turns. One is left out only if the next begins with its text."""
        return self._builder(chat, RowWarnings()).add_turns()

    def _builder(self, chat: Conversation, warnings: RowWarnings) -> TurnByTurn:
        use_excerpts = len(chat.messages) > SHORT_HISTORY and not self.render.counts_messages
        return TurnByTurn(chat, self.last_turn, warnings, use_excerpts=use_excerpts)

    def _turn_by_turn(self, chat: Conversation, warnings: RowWarnings) -> list[Branch]:
        """Renders the chat as far as each trained turn, and to its end. Each rendering has weight in what is new."""
        builder = self._builder(chat, warnings)
        for _ in builder.add_turns():
            pass
        if builder.first < len(chat.messages):
            rest = builder.as_far_as(len(chat.messages), builder.first)
            try:
                builder.add(self.single(rest, warnings, builder.first))
            except RowError:
                if self.settings.prompt_weight or any(message.weight for message in rest.messages):
                    raise
        return builder.branches

    def _after_prompt(
        self, rendering: Rendering, chat: Conversation, first: Anchor, pieces: Branch, warnings: RowWarnings
    ) -> tuple[Branch, Branch]:
        """Replaces the last turn's context by the generation prompt, and gives the turn its reasoning back."""
        context, answer = split_at_answer(pieces)
        sentinels, reply = rendering.sentinels, chat.messages[-1]
        prompt = self.render(plain(chat.messages[:-1], sentinels.dialect), chat.tools, prompt=True)
        lost = [a for a in rendering.lost if a.message == first.message and a.is_reasoning]
        # A template that does not look for reasoning in the content puts an empty block before it.
        template_opening = rendering.text[len(text_of(context)) : first.start]
        reopens = first.is_reasoning and re.search(CLOSES_REASONING, template_opening) is not None
        if text_of(context) == prompt and not lost and not reopens:
            return context, answer
        # After the previous message's text comes `header` in the prompt, and `gap` in the rendering.
        before = next((a for a in reversed(rendering.anchors) if a.stop <= first.start), None)
        origin = before.stop if before else 0
        header = sentinels.after(before, self.render(sentinels.messages[:-1], chat.tools, prompt=True))
        gap = rendering.text[origin : first.start]
        if header is None or not prompt.endswith(header):
            return context, answer
        body = prompt[: len(prompt) - len(header)]
        tags = _TRAILING_TAGS.search(header, max(len(header) - _LONGEST_HEADER, 0))
        bare_header = header[: tags.start()] if tags else header  # without its reasoning tags
        opened = OPEN_REASONING.search(header[-_LONGEST_HEADER:])
        is_closed = tags is not None and opened is None
        if is_closed and (lost or (first.is_reasoning and not gap.startswith(header))):
            warnings.add(
                "A turn has reasoning, but the chat template's generation prompt leaves no room for any. Set its "
                "switch in chat_template_kwargs, as in enable_thinking=true."
            )
        reasoning = [] if is_closed else self._reasoning_pieces(lost, opened)
        fits_as_it_is = gap.startswith(header) and not reasoning and not (reopens and opened)
        may_rewrite = gap.startswith(bare_header) and (tags or reasoning) and not (is_closed and first.is_reasoning)
        if fits_as_it_is or not may_rewrite:
            return _with_text(context, body + text_of(context)[origin:]), answer

        opening = gap[len(bare_header) :]
        leading = _LEADING_TAGS.match(opening)
        template_tags = leading[0] if leading else ""
        opening = opening[len(template_tags) :]
        if opened and first.is_reasoning:
            opening = ""
        elif opened and not reasoning:  # the turn has to close what the prompt opens
            written = re.search(rf"(?:{CLOSES_REASONING})\s*", template_tags)
            closer = written[0] if written else _closer_of(opened[1], opened[2])
            opening = closer + _after_closer(closer, opening)
        if reasoning:
            opening = _after_closer(reasoning[-1].text, opening)
            rendering.lost = [anchor for anchor in rendering.lost if anchor not in lost]
        added = [*reasoning, syntax_piece(opening, 1.0 if first.kind == "call" else first.pieces[0].weight)]
        rest = slice_pieces(answer, first.start - len(text_of(context)), len(rendering.text))
        return _with_text(context, prompt), [*reply.weighted([piece for piece in added if piece.text]), *rest]

    def _reasoning_pieces(self, lost: list[Anchor], opened: re.Match[str] | None) -> Branch:
        """Writes the reasoning that a template drops even from the last turn, if the model has tags for it."""
        if not lost:
            return []
        if opened:
            opener, closer = "", self._reasoning_tags[1] or _closer_of(opened[1], opened[2])
        elif all(self._reasoning_tags):
            opener, closer = self._reasoning_tags
        elif lost[0].kind == "content":  # it had tags in the message
            opener, closer = "<think>\n", _closer_of("<think>", "\n")
        else:
            return []
        text = [piece for anchor in lost for piece in (Piece("\n", anchor.pieces[0].weight), *anchor.pieces)][1:]
        return [syntax_piece(opener, 1.0), *scaled(text, self.settings.reasoning_weight), syntax_piece(closer, 1.0)]

    @cached_property
    def trims(self) -> tuple[bool, bool]:
        """Whether the template strips the space at a reply's start, and that at its end."""
        with suppress(RowError):
            padded, bare = (
                self.render.anchored([message_of("user", "a"), message_of("assistant", text)], None)
                for text in (" b ", "b")
            )
            start, bare_start = padded.anchors[-1].start, bare.anchors[-1].start
            return start == bare_start, len(padded.text) - start == len(bare.text) - bare_start
        return False, False

    @cached_property
    def _reasoning_tags(self) -> tuple[str, str]:
        """What the template writes around reasoning. Gemma 4's shows some only before a tool call."""
        reply = replace(message_of("assistant", ""), calls=[call_of("f", {})], reasoning=in_every_field("Thought"))
        with suppress(RowError):
            text = self.render(plain([message_of("user", "a"), reply], Dialect()), None)
            if match := re.search(rf"((?:{OPENS_REASONING})\s*)Thought(\s*(?:{CLOSES_REASONING})\s*)", text):
                return match[1], match[2]
        return "", ""

    @cached_property
    def _keeps_earlier_turns(self) -> bool:
        """Whether one rendering of each kind of chat is what rendering it turn by turn gives."""
        for chat in _probe_chats():
            try:
                whole = self.single(chat, RowWarnings())
            except RowError:  # it takes no such chat
                continue
            try:
                if list(map(_runs, self._turn_by_turn(chat, RowWarnings()))) != [_runs(whole)]:
                    return False
            except RowError:
                return False
        return True


def _probe_chats() -> list[Conversation]:
    question, reply = message_of("user", "a"), message_of("assistant", "b")
    thinking = replace(reply, reasoning=in_every_field("c"))
    inline = message_of("assistant", "<think>\nc\n</think>\n\nb")
    calling = Message("assistant", [], 1.0, [call_of("f", {"x": "y"})])
    result = replace(message_of("tool", "d"), extras={"name": "f", "tool_call_id": calling.calls[0]["id"]})
    return [
        *(Conversation([question, turn] * 2) for turn in (reply, thinking, inline)),
        Conversation([message_of("system", "s"), question, reply, question, reply]),
        Conversation([question, calling, result, reply, question, calling], [TRIAL_TOOL]),
    ]


def _runs(pieces: Branch) -> list[tuple[str, bool]]:
    """Joins the pieces of each prompt, and those of each turn."""
    runs = groupby((piece for piece in pieces if piece.text), key=lambda piece: piece.role == "prompt")
    return [(text_of(list(run)), is_prompt) for is_prompt, run in runs]


def _closer_of(opener: str, space: str) -> str:
    """Returns the tag that ends reasoning. It gets lines of its own if the opening tag is followed by space."""
    tag = "<channel|>" if opener == "<|channel>thought" else f"{opener[0]}/{opener[1:]}"
    return f"\n{tag}\n\n" if space else tag


def _after_closer(closer: str, opening: str) -> str:
    """Drops the line breaks that a message has after its reasoning, if the closing tag brings its own."""
    return opening.lstrip("\r\n") if closer.endswith("\n") else opening


def _with_text(context: Branch, text: str) -> Branch:
    """Gives `text` the weights of `context` for as far as the two begin and end alike."""
    old = text_of(context)
    start = len(os.path.commonprefix([old, text]))
    end = len(os.path.commonprefix([old[start:][::-1], text[start:][::-1]]))
    middle = context[-1]._replace(text=text[start : len(text) - end])
    ending = slice_pieces(context, len(old) - end, len(old))
    return [*slice_pieces(context, 0, start), middle, *ending, context[-1]._replace(text="")]

"""Renders a chat so that each turn is trained once, after the context that it has at inference.

Each turn is rendered as the chat's last turn, after the generation prompt. If the next turn's context still begins
with that whole text, the two turns share a branch. If the template has dropped or rewritten some of it, a new branch
begins.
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
from steelyard.data.chat.sentinels import CLOSES_REASONING, OPENS_REASONING, Dialect, TextLocation, plain
from steelyard.data.chat.turn_by_turn import TurnByTurn
from steelyard.data.chat.turns import SHORT_HISTORY, TurnFinder
from steelyard.data.rows.fields import RowError, RowWarnings
from steelyard.data.weights.marks import scaled
from steelyard.data.weights.pieces import Piece, slice_pieces, split_at_answer, syntax_piece, text_of

Branch = list[Piece]

_REASONING_TAGS = rf"(?:\s*(?:{OPENS_REASONING}|{CLOSES_REASONING}))+\s*"
_LEADING_TAGS = re.compile(_REASONING_TAGS)
_TRAILING_TAGS = re.compile(rf"{_REASONING_TAGS}\Z")
OPEN_REASONING = re.compile(rf"({OPENS_REASONING})(\s*)\Z")
_LONGEST_HEADER = 200


class Brancher:
    """Renders a chat as weighted branches, under one set of template arguments."""

    def __init__(self, turns: TurnFinder) -> None:
        self.turns = turns
        self.render = turns.render
        self.settings = turns.settings

    def branches(self, chat: Conversation, warnings: RowWarnings) -> list[Branch]:
        if not chat.trained_turns:
            return [self.single(chat, warnings)]
        if self._keeps_earlier_turns:  # then one rendering is enough, instead of three for each turn
            with suppress(RowError):
                rendering = self.render.locate(chat.messages, chat.tools)
                if not lost_weighted_text(rendering, chat.messages):
                    warn_of_lost_text(rendering, chat, warnings)
                    return [self.turns.pieces(rendering, chat)]
        return self._turn_by_turn(chat, warnings)

    def single(self, chat: Conversation, warnings: RowWarnings, first: int = 0) -> Branch:
        """Renders a chat once, as its template does."""
        rendering = self.render.locate(chat.messages, chat.tools)
        warn_of_lost_text(rendering, chat, warnings)
        return self.turns.pieces(rendering, chat, first)

    def last_turn(self, chat: Conversation, warnings: RowWarnings, first: int = 0) -> Branch:
        """Renders a chat that ends with a trained turn, and puts that turn after the generation prompt."""
        rendering = self.render.locate(chat.messages, chat.tools)
        pieces = self.turns.pieces(rendering, chat, first)
        reply_locations = [location for location in rendering.locations if location.message == len(chat.messages) - 1]
        if reply_locations:
            context, answer = split_at_answer(pieces)
            # A template may have no prompt for a turn, such as a greeting that opens the chat.
            with suppress(RowError):
                context, answer = self._after_prompt(rendering, chat, reply_locations[0], pieces, warnings)
            if header := self.turns.next_headers.get(bool(chat.messages[-1].calls)):
                answer = [*answer, Piece(header, 0.0, "end", chat.messages[-1].earlier)]
            pieces = [*context, *answer, pieces[-1]]
        warn_of_lost_text(rendering, chat, warnings)
        return pieces

    def last_turns(self, chat: Conversation) -> Iterator[tuple[int, Branch]]:
        """Yields the index and the `last_turn` of trained turns. It may skip a turn that is a prefix of the next."""
        return self._builder(chat, RowWarnings()).add_turns()

    def _builder(self, chat: Conversation, warnings: RowWarnings) -> TurnByTurn:
        use_excerpts = len(chat.messages) > SHORT_HISTORY and not self.render.counts_messages
        return TurnByTurn(chat, self.last_turn, warnings, use_excerpts=use_excerpts)

    def _turn_by_turn(self, chat: Conversation, warnings: RowWarnings) -> list[Branch]:
        """Renders the chat up to each trained turn, and then to its end. Each rendering weights only the new text."""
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
        self, rendering: Rendering, chat: Conversation, first: TextLocation, pieces: Branch, warnings: RowWarnings
    ) -> tuple[Branch, Branch]:
        """Replaces the last turn's context by the generation prompt, and restores reasoning that the template dropped.

        `first` is the turn's first location. Returns the context and the answer.
        """
        context, answer = split_at_answer(pieces)
        context_text = text_of(context)
        sentinels = rendering.sentinels
        prompt = self.render(plain(chat.messages[:-1], sentinels.dialect), chat.tools, prompt=True)
        lost = [location for location in rendering.lost if location.message == first.message and location.is_reasoning]
        # A template that does not look for reasoning in the content puts an empty reasoning block before it.
        template_opening = rendering.text[len(context_text) : first.start]
        reopens = first.is_reasoning and re.search(CLOSES_REASONING, template_opening) is not None
        if context_text == prompt and not lost and not reopens:
            return context, answer

        # The previous message's text is followed by `header` in the prompt, and by `gap` in the rendering.
        before = next((location for location in reversed(rendering.locations) if location.stop <= first.start), None)
        gap_start = before.stop if before else 0
        header = sentinels.after(before, self.render(sentinels.messages[:-1], chat.tools, prompt=True))
        gap = rendering.text[gap_start : first.start]
        if header is None or not prompt.endswith(header):
            return context, answer

        # The header may end with reasoning tags, which either open a block or close an empty one.
        tags = _TRAILING_TAGS.search(header, max(len(header) - _LONGEST_HEADER, 0))
        bare_header = header[: tags.start()] if tags else header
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
            history = prompt.removesuffix(header)
            return _with_text(context, history + context_text[gap_start:]), answer

        # Rewrite the start of the turn, so that it continues the prompt.
        opening = _turn_opening(gap[len(bare_header) :], opened, first, reasoning)
        opening_weight = 1.0 if first.kind == "call" else first.pieces[0].weight
        added = [piece for piece in (*reasoning, syntax_piece(opening, opening_weight)) if piece.text]
        if reasoning:
            rendering.lost = [location for location in rendering.lost if location not in lost]
        rest = slice_pieces(answer, first.start - len(context_text), len(rendering.text))
        return _with_text(context, prompt), [*chat.messages[-1].weighted(added), *rest]

    def _reasoning_pieces(self, lost: list[TextLocation], opened: re.Match[str] | None) -> Branch:
        """Writes the reasoning that a template drops even from the last turn, if the model has tags for it."""
        if not lost:
            return []
        if opened:
            opener = ""
            closer = self._reasoning_tags[1] or _closer_of(opened[1], opened[2])
        elif all(self._reasoning_tags):
            opener, closer = self._reasoning_tags
        elif lost[0].kind == "content":  # it had tags in the message
            opener = "<think>\n"
            closer = _closer_of("<think>", "\n")
        else:
            return []
        text = list(lost[0].pieces)
        for location in lost[1:]:
            text += [Piece("\n", location.pieces[0].weight), *location.pieces]
        return [syntax_piece(opener, 1.0), *scaled(text, self.settings.reasoning_weight), syntax_piece(closer, 1.0)]

    @cached_property
    def trims(self) -> tuple[bool, bool]:
        """Whether the template strips spaces from the start of a reply, and whether it strips them from the end."""
        question = message_of("user", "a")
        with suppress(RowError):
            padded = self.render.locate([question, message_of("assistant", " b ")], None)
            bare = self.render.locate([question, message_of("assistant", "b")], None)
            padded_start = padded.locations[-1].start
            bare_start = bare.locations[-1].start
            return padded_start == bare_start, len(padded.text) - padded_start == len(bare.text) - bare_start
        return False, False

    @cached_property
    def _reasoning_tags(self) -> tuple[str, str]:
        """The tags that the template writes around reasoning. Gemma 4 shows reasoning only before a tool call."""
        reply = replace(message_of("assistant", ""), calls=[call_of("f", {})], reasoning=in_every_field("Thought"))
        with suppress(RowError):
            text = self.render(plain([message_of("user", "a"), reply], Dialect()), None)
            if match := re.search(rf"((?:{OPENS_REASONING})\s*)Thought(\s*(?:{CLOSES_REASONING})\s*)", text):
                return match[1], match[2]
        return "", ""

    @cached_property
    def _keeps_earlier_turns(self) -> bool:
        """Whether rendering a chat once gives the same result as rendering it turn by turn, for several test chats."""
        for chat in _probe_chats():
            try:
                whole = self.single(chat, RowWarnings())
            except RowError:  # the template refuses this kind of chat
                continue
            try:
                if list(map(_runs, self._turn_by_turn(chat, RowWarnings()))) != [_runs(whole)]:
                    return False
            except RowError:
                return False
        return True


def _probe_chats() -> list[Conversation]:
    question = message_of("user", "a")
    reply = message_of("assistant", "b")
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


def _turn_opening(rendered: str, opened: re.Match[str] | None, first: TextLocation, reasoning: Branch) -> str:
    """Returns the syntax to put just before a turn's first text.

    Args:
        rendered: What the template wrote there, including any reasoning tags.
        opened: The match of `OPEN_REASONING`, if the generation prompt opens a reasoning block.
        reasoning: The restored reasoning with its tags, which goes before this syntax.
    """
    if opened and first.is_reasoning:
        return ""
    leading = _LEADING_TAGS.match(rendered)
    template_tags = leading[0] if leading else ""
    opening = rendered.removeprefix(template_tags)
    if reasoning:
        return _after_closer(reasoning[-1].text, opening)
    if opened:  # the turn has to close the block that the prompt opens
        written = re.search(rf"(?:{CLOSES_REASONING})\s*", template_tags)
        closer = written[0] if written else _closer_of(opened[1], opened[2])
        return closer + _after_closer(closer, opening)
    return opening


def _closer_of(opener: str, space: str) -> str:
    """Returns the tag that ends reasoning. It gets its own line if the opening tag is followed by whitespace."""
    tag = "<channel|>" if opener == "<|channel>thought" else f"{opener[0]}/{opener[1:]}"
    return f"\n{tag}\n\n" if space else tag


def _after_closer(closer: str, opening: str) -> str:
    """Drops the line breaks that a message has after its reasoning, if the closing tag brings its own."""
    return opening.lstrip("\r\n") if closer.endswith("\n") else opening


def _with_text(context: Branch, text: str) -> Branch:
    """Returns `text` in pieces. The prefix and the suffix that it shares with `context` keep their weights."""
    old = text_of(context)
    start = len(os.path.commonprefix([old, text]))
    end = len(os.path.commonprefix([old[start:][::-1], text[start:][::-1]]))
    middle = context[-1]._replace(text=text[start : len(text) - end])
    ending = slice_pieces(context, len(old) - end, len(old))
    return [*slice_pieces(context, 0, start), middle, *ending, context[-1]._replace(text="")]

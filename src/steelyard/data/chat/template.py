"""`ChatTemplate`: the one place where a conversation becomes text, for training, scoring and generation."""

import inspect
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

from steelyard.data.chat.branches import Branch, Brancher
from steelyard.data.chat.long_chats import cut_into_segments, has_borders
from steelyard.data.chat.markers import MarkerEscaper, has_escapes
from steelyard.data.chat.messages import Conversation, Message, as_context, call_of, in_every_field, message_of
from steelyard.data.chat.output.parsing import ResponseParser
from steelyard.data.chat.rendering import Renderer, template_text
from steelyard.data.chat.sentinels import INLINE_REASONING, SECTION_TAGS, Dialect, plain
from steelyard.data.chat.turns import LAST_TAG, TurnFinder
from steelyard.data.rows.fields import RowError, RowWarnings
from steelyard.data.tokens.limits import is_seq2seq
from steelyard.data.tokens.text_example import TextExample
from steelyard.data.tokens.tokenize import ExampleTokenizer
from steelyard.data.weights.pieces import ANY_ANSWER, Piece, slice_pieces, split_at_answer, text_of
from steelyard.errors import SteelyardError, did_you_mean
from steelyard.logging import refuse_unless_resuming, warn
from steelyard.settings.data import DataSettings

_CACHED_KWARGS = 64
_FIRST_CALL = "qzfirst"
_SECOND_CALL = "qzsecond"
_SPARE_TOKENS = 8  # a text has at most one token for each byte, plus a few that the tokenizer adds


class ChatTemplate:
    """A tokenizer's chat template, or the one that the settings supply.

    Attributes:
        end_markers: The end markers of all the turns that have been rendered so far.
    """

    def __init__(self, tokenizer: Any, config: Any, settings: DataSettings, warnings: RowWarnings) -> None:
        self._tokenizer = tokenizer
        self._config = config
        self._settings = settings
        self._warnings = warnings
        self._template = template_text(settings.chat_template)
        self._render = Renderer(tokenizer, self._template, settings.chat_date, {})
        self._branching = settings.chat_branches is not False and not is_seq2seq(config)
        self._branchers = lru_cache(_CACHED_KWARGS)(self._new_brancher)
        self._parsers = lru_cache(_CACHED_KWARGS)(lambda brancher: ResponseParser(brancher, self._template is None))
        self.available = self._render.available
        self.end_markers: set[str] = set()
        self._has_rendered = False
        self._has_seen_reasoning = False

    def example(self, chat: Conversation, limit: int | None) -> TextExample:
        """Renders a chat as weighted branches, which are cut at turn borders if they are over `limit` tokens."""
        if not chat.messages:
            raise RowError("the chat has no messages. Add some, or remove the row.")
        brancher, prepared = self._prepared(chat)
        if any(message.weight and _is_empty(message) for message in prepared.messages):
            self._warnings.add("A weighted turn is empty, so nothing of it is trained.")
        if not self._branching:
            pieces = brancher.single(prepared, self._warnings)
            last = chat.messages[-1]
            if last.weight is not None and not last.calls and len(pieces) > 1 and pieces[-2].role == "end":
                self.end_markers.add(pieces[-2].text)
            return TextExample(pieces, chat=True)

        branches = brancher.branches(prepared, self._warnings)
        segments = []
        if limit and self._may_be_cut(prepared) and any(self._is_over(limit, branch) for branch in branches):
            segments = self._segments(brancher, prepared, limit, lambda pieces: pieces)
            if len(segments) > 1 and self._settings.long_rows == "cut_prompt":
                segments = []
        if segments:
            branches = []
            for segment in segments:
                branches += brancher.branches(segment, self._warnings)
        for branch in branches:
            for piece, following in pairwise(branch):
                if piece.role == "end" and following.role == "prompt":
                    self.end_markers.add(piece.text)
        *earlier, pieces = branches
        return TextExample(pieces, chat=True, earlier_branches=earlier, cut_at_turns=bool(segments))

    def prompt(
        self, chat: Conversation, limit: int | None, *, with_opening: bool = False, whole_up_to: int | None = None
    ) -> str:
        """Returns the context that training puts before the assistant's next turn, cut to `limit` tokens if possible.

        Args:
            with_opening: Also include what comes before a reply's content, such as an empty reasoning block.
            whole_up_to: A length above `limit`. The context is cut only if it is longer than this.
        """

        def context_of(pieces: Branch) -> Branch:
            context, answer = split_at_answer(pieces)
            if not with_opening:
                return context
            content_index = [piece.text for piece in answer].index(ANY_ANSWER)
            return context + answer[:content_index]

        reply = message_of("assistant", ANY_ANSWER)
        brancher, chat = self._prepared(chat.with_messages([*as_context(chat.messages), reply]))
        render = brancher.last_turn if self._branching else brancher.single
        try:
            context = context_of(render(chat, self._warnings))
        except ValueError:  # the template may still accept the chat without a reply
            return brancher.render(plain(chat.messages[:-1], Dialect()), chat.tools, prompt=True)
        if self._branching and limit and self._may_be_cut(chat) and self._is_over(whole_up_to or limit, context):
            (segment,) = self._segments(brancher, chat, limit, context_of)
            context = context_of(render(segment, self._warnings))
            self._warnings.add(
                f"A chat over {whole_up_to or limit:,} tokens is cut at turn borders, and keeps its system prompt."
            )
        return text_of(context)

    def reply(self, text: str, chat: Conversation) -> str:
        """Returns text that follows `prompt`, such as a choice, as training would write it."""
        brancher, chat = self._prepared(chat.with_messages([message_of("user", "a"), message_of("assistant", text)]))
        text = chat.messages[-1].text
        trims_start, trims_end = brancher.trims
        if trims_start:
            text = text.lstrip()
        return text.rstrip() if trims_end else text

    def parser(self, chat: Conversation) -> ResponseParser:
        """Returns the parser for what a model writes after `prompt`."""
        return self._parsers(self._brancher(chat))

    def ends_each_call(self, marker: str) -> bool:
        """Whether an end marker's last tag also appears between a turn's calls. Generation must then not stop at it.

        Some of DeepSeek's templates end a turn that has one call with only that call's closing tag.
        """
        tag = LAST_TAG.search(marker.strip())
        return (tag[0] if tag else marker.strip()) in self._between_calls

    @cached_property
    def _between_calls(self) -> str:
        """What the template writes between two calls, without the end marker of a plain reply."""
        calls = [call_of(name, {}) for name in (_FIRST_CALL, _SECOND_CALL)]
        chat = Conversation([message_of("user", "a"), Message("assistant", [], 1.0, calls)])
        try:
            brancher = self._brancher(chat)
            text = text_of(brancher.single(chat, RowWarnings()))
        except SteelyardError:  # some templates refuse a second call
            return ""
        if _SECOND_CALL not in text:
            return ""
        between = text.partition(_SECOND_CALL)[0].partition(_FIRST_CALL)[2]
        return between.replace(brancher.turns.end_marker or "", "")

    def warn_of_unused_settings(self, *, is_training: bool = True) -> None:
        if self._settings.chat_template_kwargs and not self._has_rendered:
            warn("chat_template_kwargs has no effect, since no row is a chat. To make a prompt one, set chat.")
        if self._settings.reasoning_weight != 1 and is_training and not self._has_seen_reasoning:
            warn("reasoning_weight has no effect, since no trained turn of a chat has reasoning.")

    def _brancher(self, chat: Conversation) -> Brancher:
        kwargs = self._settings.chat_template_kwargs | chat.template_kwargs
        if self.available:
            for name in kwargs:
                if warning := _warning_if_unused(name, self._render.jinja):
                    self._warnings.add(warning)
        return self._branchers(json.dumps(kwargs, default=str))

    def _new_brancher(self, kwargs_as_json: str) -> Brancher:
        kwargs = json.loads(kwargs_as_json)
        reserved = {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages"} - {"documents"}
        if clashing := sorted(reserved.intersection(kwargs)):
            raise RowError(f"chat_template_kwargs has {clashing[0]!r}, which is not a template variable. Remove it.")
        render = Renderer(self._tokenizer, self._template, self._settings.chat_date, kwargs)
        return Brancher(TurnFinder(render, self._settings))

    def _prepared(self, chat: Conversation) -> tuple[Brancher, Conversation]:
        """Strips end markers from the replies, puts their reasoning under every field name, and escapes markers."""
        brancher = self._brancher(chat)
        messages = []
        self._has_rendered = True
        for message in chat.messages:
            if message.role == "assistant":
                message = self._without_end_marker(message, brancher.turns)
                reasoning = set(filter(None, message.reasoning.values()))
                if message.weight and not self._has_seen_reasoning:
                    self._has_seen_reasoning = bool(reasoning or INLINE_REASONING.match(message.text))
                if len(reasoning) == 1 and self._branching:
                    message = replace(message, reasoning=in_every_field(reasoning.pop()))
            messages.append(message)
        return brancher, self._with_markers_as_text(chat.with_messages(messages))

    def _may_be_cut(self, chat: Conversation) -> bool:
        """Whether the chat may be cut at turn borders. Cutting would lose weighted text outside the replies."""
        weighted = [message for message in chat.messages if message.weight]
        only_replies = bool(weighted) and all(message.role == "assistant" for message in weighted)
        wanted = self._settings.long_rows in ("auto", "cut_prompt", "split")
        return wanted and only_replies and not self._settings.prompt_weight and has_borders(chat)

    def _segments(
        self, brancher: Brancher, chat: Conversation, limit: int, counted: Callable[[Branch], Branch]
    ) -> list[Conversation]:
        """Cuts a chat at turn borders. `counted` picks the pieces of a rendering that have to fit in `limit`."""

        def length_of(segment: Conversation) -> int:
            return self._length(counted(brancher.last_turn(segment, RowWarnings())))

        def lengths_of(segment: Conversation) -> Iterator[tuple[int, int]]:
            for index, pieces in brancher.last_turns(segment):
                yield index, self._length(counted(pieces))

        return cut_into_segments(chat, length_of, limit, self._warnings, lengths_of)

    def _is_over(self, limit: int, pieces: Branch) -> bool:
        most_tokens = len(text_of(pieces).encode()) + _SPARE_TOKENS  # saves tokenising a short text
        return most_tokens > limit and self._length(pieces) > limit

    def _length(self, pieces: Branch) -> int:
        return len(self._tokenize([TextExample([Piece(text_of(pieces), 0.0)], chat=True)])[0].tokens)

    @cached_property
    def _tokenize(self) -> ExampleTokenizer:
        return ExampleTokenizer(self._tokenizer, self._config)

    def _with_markers_as_text(self, chat: Conversation) -> Conversation:
        """Escapes the turn markers that the messages and the tools quote, so that they are tokenised as text."""
        messages = chat.messages
        if any(has_escapes(message.text) for message in messages):
            problem = "a message holds U+FDD0 or U+FDD1, which are not Unicode characters."
            refuse_unless_resuming(RowError(f"{problem} Remove them."))
        if self._settings.allow_turn_markers or not self.available:
            return chat
        escape = self._escaper
        if not escape.finds_any([chat.tools, [(m.text, m.calls, m.reasoning, m.extras) for m in messages]]):
            return chat
        if not getattr(self._tokenizer, "is_fast", False):
            problem = "a message holds a turn marker, which this tokenizer cannot keep as text."
            refuse_unless_resuming(RowError(f"{problem} Remove it, or set allow_turn_markers."))
            return chat
        self._warnings.add(
            "A message holds a turn marker of the chat template, which stays text. To make it the special token, "
            "set allow_turn_markers."
        )
        escaped = []
        for message in messages:
            text = escape(message.text)  # the whole text is escaped, because a marker may span two pieces
            pieces = []
            for piece in message.pieces:
                pieces.append(piece._replace(text=text[: len(piece.text)]))
                text = text[len(piece.text) :]
            parts = escape({"calls": message.calls, "reasoning": message.reasoning, "extras": message.extras})
            escaped.append(replace(message, pieces=pieces, **parts))
        return replace(chat, messages=escaped, tools=escape(chat.tools))

    @cached_property
    def _escaper(self) -> MarkerEscaper:
        """Escapes the added tokens that appear around plain turns. Others, such as `<think>`, belong in a message."""
        syntax = (self._tokenizer.bos_token or "") + (self._tokenizer.eos_token or "")
        for roles in (("user", "assistant"), ("system", "user", "assistant", "user")):
            messages = plain([message_of(role, "a") for role in roles], Dialect())
            for prompt in (False, True):
                with suppress(RowError):
                    syntax += self._render(messages, None, prompt=prompt)
        added = (token.content for token in self._tokenizer.added_tokens_decoder.values())
        return MarkerEscaper(text for text in added if text in syntax and not SECTION_TAGS.fullmatch(text))

    def _without_end_marker(self, reply: Message, turns: TurnFinder) -> Message:
        """Strips an end marker from a reply, since the template adds one."""
        text = reply.text.rstrip()
        if not text.endswith((">", "]")) or not turns.end_marker:
            return reply
        for marker in (turns.end_marker, self._tokenizer.eos_token):
            if marker and text.endswith(marker):
                return replace(reply, pieces=slice_pieces(reply.pieces, 0, len(text) - len(marker)))
        return reply


def _is_empty(message: Message) -> bool:
    return not (message.text.strip() or message.calls or any(message.reasoning.values()))


@lru_cache(_CACHED_KWARGS)
def _warning_if_unused(name: str, template: str) -> str | None:
    if re.search(rf"\b{re.escape(name)}\b", template):
        return None
    hint = did_you_mean(name, set(re.findall(r"\w+", template)))
    return f"chat_template_kwargs has {name!r}, which the chat template never reads.{hint}"

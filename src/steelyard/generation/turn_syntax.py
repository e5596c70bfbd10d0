"""Finds what a chat template writes around a reply, by having it render sample replies as training would."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from steelyard.data.chat.messages import Conversation, Message, call_of, in_every_field, message_of
from steelyard.data.chat.template import ChatTemplate
from steelyard.data.chat.turns import LAST_TAG
from steelyard.data.rows.fields import RowWarnings
from steelyard.errors import SteelyardError
from steelyard.settings.data import DataSettings

_REASONING = "Qzreasoning"
_CONTENT = "Qzcontent"


class TurnSyntax:
    """The syntax of the assistant's turns. A tokenizer without a chat template has none.

    Attributes:
        end_tokens: The tokens that end a turn.
        end_texts: The tags that end a turn, but for which the tokenizer has no token.
    """

    def __init__(self, tokenizer: Any, settings: DataSettings) -> None:
        chat_settings = DataSettings.model_construct(
            chat_template=settings.chat_template,
            chat_template_kwargs=settings.chat_template_kwargs,
            chat_date=settings.chat_date,
        )
        self._template = ChatTemplate(tokenizer, None, chat_settings, RowWarnings())
        self._question = Conversation([message_of("user", "a")])
        self._plain = self._render(message_of("assistant", _CONTENT))
        # Rendering teaches the template its end markers, which may differ after one tool call and after several.
        for names in (["qzfirst"], ["qzfirst", "qzsecond"]):
            self._render(Message("assistant", [], 1.0, [call_of(name, {}) for name in names]))

        self.end_tokens: list[int] = []
        self.end_texts: list[str] = []
        for text, token in dict(self._last_markers(tokenizer)).items():
            if self._template.ends_each_call(text):
                continue
            if token is None:
                self.end_texts.append(text)
            else:
                self.end_tokens.append(token)

    @cached_property
    def leads(self) -> list[str]:
        """The texts that a model writes to open its reasoning, to go from there to its content, or to open that."""
        reply = replace(message_of("assistant", _CONTENT), reasoning=in_every_field(_REASONING))
        prompt = ""
        with suppress(SteelyardError):  # a template may insist on something that the user's chats have
            prompt = self._template.prompt(self._question, None)
        leads: set[str] = set()
        for sample in (self._plain, self._render(reply)):
            before_content = sample.removeprefix(prompt).partition(_CONTENT)[0]
            leads.update(part.strip() for part in before_content.split(_REASONING))
        return sorted(leads - {""})

    def _render(self, reply: Message) -> str:
        """Returns the text of a chat that ends with `reply`, or nothing if the template does not take it."""
        if self._template.available:
            chat = self._question.with_messages([*self._question.messages, reply])
            with suppress(SteelyardError):  # plain prompts must work even if the template is broken
                return self._template.example(chat, None).text
        return ""

    def _last_markers(self, tokenizer: Any) -> Iterator[tuple[str, int | None]]:
        """Yields the last tag of each end marker, with its token if it has one.

        The earlier tags of a marker cannot end generation, since they also occur inside a turn.
        """
        for marker in sorted({marker.strip() for marker in self._template.end_markers}):
            added = tokenizer.get_added_vocab()
            if endings := [text for text in added if marker.endswith(text)]:
                longest = max(endings, key=len)
                yield longest, added[longest]
            elif tag := LAST_TAG.search(marker):
                yield tag[0], None

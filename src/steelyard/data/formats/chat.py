"""Conversations: OpenAI's or Anthropic's `messages`, or ShareGPT's `conversations`."""

from typing import ClassVar

from steelyard.data.chat.messages import Conversation, Message, parse_messages, with_loss_mask
from steelyard.data.formats.base import Format, Prompt
from steelyard.data.meaning import Meaning
from steelyard.data.rows.fields import Fields
from steelyard.data.rows.values import is_blank


class Chat(Format):
    order = 40
    fields: ClassVar[tuple[str, ...]] = ("messages", "conversations")

    def matches(self, fields: Fields) -> bool:
        return fields.has(*self.fields) and not fields.has("completion")

    def messages(self, fields: Fields) -> list[Message]:
        name = fields.first(*self.fields) or "messages"
        return parse_messages(fields.take(name), name, self.warnings)

    def meanings(self, fields: Fields) -> list[Meaning]:
        return [Meaning.of_chat(self._conversation(fields))]

    def prompt(self, fields: Fields) -> Prompt:
        return Prompt.of_chat(self._conversation(fields))

    def _conversation(self, fields: Fields) -> Conversation:
        messages = self.messages(fields)
        if not is_blank(fields.get("loss_mask")):
            messages = with_loss_mask(messages, fields.take("loss_mask"), "loss_mask")
        return self.formatter.conversation(messages, fields)


FORMAT = Chat

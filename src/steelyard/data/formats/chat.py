"""Conversations: OpenAI's `messages` or ShareGPT's `conversations`."""

from dataclasses import replace

from steelyard.data.chat.messages import Message, parse_messages, with_loss_mask
from steelyard.data.format import Format, Prompt
from steelyard.data.rows import Fields
from steelyard.data.text_example import TextExample
from steelyard.data.values import is_blank


class Chat(Format):
    order, fields = 40, ("messages", "conversations")

    def matches(self, fields: Fields) -> bool:
        return fields.has(*self.fields) and not fields.has("completion")

    def examples(self, fields: Fields) -> list[TextExample]:
        messages = self._messages(fields)
        if not is_blank(fields.get("loss_mask")):
            messages = with_loss_mask(messages, fields.take("loss_mask"), "loss_mask")
        example = self.formatter.chat_example(*self.formatter.in_context(messages, fields))
        return [replace(example, has_earlier_replies=True)]

    def prompt(self, fields: Fields) -> Prompt:
        messages, references = self._messages(fields), []
        if messages and messages[-1].role == "assistant":
            reply = messages.pop()
            if (reply.weight or 0) >= 0:
                references.append(reply.text)
        return Prompt(self.formatter.chat_prompt(messages, fields), references)

    def _messages(self, fields: Fields) -> list[Message]:
        name = fields.first(*self.fields) or "messages"
        return parse_messages(fields.take(name), name, self.warnings)


FORMAT = Chat

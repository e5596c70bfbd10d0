"""Gemini's conversations: `contents`, whose messages have `parts`, and a `systemInstruction`."""

from steelyard.data.chat.messages import Message, parse_messages
from steelyard.data.formats.chat import Chat
from steelyard.data.rows.fields import Fields
from steelyard.data.rows.values import holds_objects


class Gemini(Chat):
    order = 42
    fields = ()  # A column named `contents` is usually plain text, so the name alone says nothing.

    def matches(self, fields: Fields) -> bool:
        return holds_objects(fields.get("contents")) and not fields.has("completion")

    def messages(self, fields: Fields) -> list[Message]:
        if system := fields.first("systeminstruction", "system_instruction"):
            fields.alias("system", system)
        return parse_messages(fields.take("contents"), "contents", self.warnings)


FORMAT = Gemini

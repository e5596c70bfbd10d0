"""OpenAI's Responses API: the items of an `input`, those of its `output`, and `instructions`."""

from steelyard.data.chat.messages import Message, message_of, parse_messages
from steelyard.data.formats.chat import Chat
from steelyard.data.rows.fields import Fields
from steelyard.data.rows.values import as_text, holds_objects, unpacked


class Responses(Chat):
    order = 75
    fields = ()  # Any table may have columns named `input` and `output`, so the names alone say nothing.

    def matches(self, fields: Fields) -> bool:
        items = [unpacked(fields.get(name)) for name in ("input", "output")]
        if not fields.has("input"):
            return False
        return any(holds_objects(each) and not {"role", "type"}.isdisjoint(each[0]) for each in items)

    def messages(self, fields: Fields) -> list[Message]:
        """If the row has an `output`, the replies in its `input` are context."""
        if fields.has("instructions"):
            fields.alias("system", "instructions")
        given = fields.take("input")
        output = fields.take("output")
        if holds_objects(given):
            messages = parse_messages(given, "input", self.warnings, trained=not output)
        else:
            messages = [message_of("user", as_text(given, "input"))]
        if holds_objects(output):
            return messages + parse_messages(output, "output", self.warnings)
        if output:
            return [*messages, message_of("assistant", as_text(output, "output"))]
        return messages


FORMAT = Responses

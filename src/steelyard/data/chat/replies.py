"""The turns of a chat that a model is asked to write, and what its output is compared with."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from steelyard.data.chat.messages import Conversation, Message
from steelyard.data.chat.output.parsing import Reply, ResponseParser
from steelyard.data.chat.sentinels import INLINE_REASONING


@dataclass(frozen=True)
class ChatTurn:
    """One turn to generate."""

    index: int  # among the chat's messages
    calls: list[dict[str, Any]]  # the reference's; empty unless all have a positive weight
    parser: ResponseParser
    prompt: str
    tools: list[dict[str, Any]] | None
    calls_are_text: bool = False  # the reference has them in its content, so the output's stay there too

    def parse(self, raw: str) -> Reply | None:
        """Parses generated text with its special tokens. Returns None if it is nothing but content."""
        return self.parser(raw, self.prompt, self.tools, set(self._string_arguments()), keep_calls=self.calls_are_text)

    def _string_arguments(self) -> Iterator[tuple[str, str]]:
        """Yields (function, argument) where the reference or the schema has a string. Templates write "2" as 2."""
        for function in (call["function"] for call in self.calls):
            yield from ((function["name"], k) for k, value in function["arguments"].items() if isinstance(value, str))
        if self.calls:
            return
        for function in (tool["function"] for tool in self.tools or ()):
            parameters = function.get("parameters")
            properties = parameters.get("properties") if isinstance(parameters, Mapping) else None
            for key, schema in properties.items() if isinstance(properties, Mapping) else ():
                if isinstance(schema, Mapping) and schema.get("type") == "string":
                    yield function.get("name"), key


def last_turn(chat: Conversation) -> int:
    """Returns the index of the reply that ends a chat, or else that of the reply to come."""
    last = chat.messages[-1] if chat.messages else None
    ends_with_reply = last is not None and last.role == "assistant" and last.weight is not None
    return len(chat.messages) - 1 if ends_with_reply else len(chat.messages)


def reference_calls(message: Message, parser: ResponseParser) -> list[dict[str, Any]]:
    """Returns a turn's calls, also those written out in its content, unless any of them is not to be learnt."""
    if message.role != "assistant" or min([message.weight or 0, *message.call_weights.values()]) <= 0:
        return []
    return message.calls or written_calls(message.text, parser)


def written_calls(text: str, parser: ResponseParser) -> list[dict[str, Any]]:
    reply = parser(text, "")
    return reply.tool_calls if reply else []


def without_reasoning(reference: str) -> str:
    match = INLINE_REASONING.match(reference)
    return reference[match.end() :].strip() if match else reference

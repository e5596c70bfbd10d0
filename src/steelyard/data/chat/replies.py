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
    calls: list[dict[str, Any]]  # the expected tool calls; empty unless all have a positive weight
    parser: ResponseParser
    prompt: str
    tools: list[dict[str, Any]] | None
    calls_are_text: bool = False  # the reference text has the calls in its content, so the output's stay there too

    def parse(self, raw: str) -> Reply | None:
        """Parses generated text with its special tokens. Returns None if it is nothing but content."""
        return self.parser(raw, self.prompt, self.tools, set(self._string_arguments()), keep_calls=self.calls_are_text)

    def _string_arguments(self) -> Iterator[tuple[str, str]]:
        """Yields (function, argument) for each argument that is a string in the expected calls, or else in the schema.

        The parser needs this because some templates write the string "2" and the number 2 in the same way.
        """
        for call in self.calls:
            function = call["function"]
            for key, value in function["arguments"].items():
                if isinstance(value, str):
                    yield function["name"], key
        if self.calls:
            return
        for tool in self.tools or ():
            function = tool["function"]
            parameters = function.get("parameters")
            properties = parameters.get("properties") if isinstance(parameters, Mapping) else None
            if not isinstance(properties, Mapping):
                continue
            for key, schema in properties.items():
                if isinstance(schema, Mapping) and schema.get("type") == "string":
                    yield function.get("name"), key


def last_turn(chat: Conversation) -> int:
    """Returns the index of the reply that ends a chat. If there is none, returns the index of the next message."""
    last = chat.messages[-1] if chat.messages else None
    ends_with_reply = last is not None and last.role == "assistant" and last.weight is not None
    return len(chat.messages) - 1 if ends_with_reply else len(chat.messages)


def reference_calls(message: Message, parser: ResponseParser) -> list[dict[str, Any]]:
    """Returns a turn's calls, or those written out in its content. The list is empty if any weight is not positive."""
    if message.role != "assistant" or min([message.weight or 0, *message.call_weights.values()]) <= 0:
        return []
    return message.calls or written_calls(message.text, parser)


def written_calls(text: str, parser: ResponseParser) -> list[dict[str, Any]]:
    reply = parser(text, "")
    return reply.tool_calls if reply else []


def without_reasoning(text: str) -> str:
    match = INLINE_REASONING.match(text)
    return text[match.end() :].strip() if match else text

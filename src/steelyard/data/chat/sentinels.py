"""Finds each message's text in a rendered chat, by rendering the chat again with sentinel strings around that text.

Searching for the text itself would go wrong whenever a user quotes the reply.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from steelyard.data.chat.messages import Message
from steelyard.data.weights.pieces import Piece, slice_pieces, text_of

# Templates trim content and split it at tags like these. So sentinels go around the trimmed text between the tags.
SECTION_TAGS = re.compile(
    r"(<\|channel>thought|<[^<>\s]{0,12}(?:think|thought|reasoning|channel|tool_response)[^<>\s]{0,12}>|\[/?THINK\])"
)
OPENS_REASONING = r"<(?:\w+:)?(?:think|thinking|thought|reasoning)>|\[THINK\]|<\|channel>thought"
CLOSES_REASONING = r"</(?:\w+:)?(?:think|thinking|thought|reasoning)>|\[/THINK\]|<channel\|>"
# The opening tag may be missing, since some generation prompts end with it.
INLINE_REASONING = re.compile(
    rf"\s*(?P<opener>{OPENS_REASONING})?(?P<text>(?:(?!{OPENS_REASONING}).)*?)(?:{CLOSES_REASONING})", re.DOTALL
)


class Dialect(NamedTuple):
    """One of the forms in which templates expect messages."""

    content_as_parts: bool = False
    arguments_as_json: bool = False
    empty_as_null: bool = False
    content_in_reasoning: bool = False  # beside a tool call, gpt-oss accepts content or reasoning, but not both
    calls_as_python: bool = False  # OLMo 3's `function_calls`, `functions` and `environment`


DIALECTS = (
    Dialect(),
    Dialect(arguments_as_json=True),
    Dialect(empty_as_null=True),
    Dialect(arguments_as_json=True, empty_as_null=True),
    Dialect(content_as_parts=True),
    Dialect(content_in_reasoning=True),
    Dialect(calls_as_python=True),
)

LocationKind = Literal["content", "reasoning", "call"]


@dataclass(slots=True)
class TextLocation:
    """A part of a message that a template copies verbatim or leaves out, and where it is in the rendered chat."""

    number: int  # its index in `SentinelChat.locations`
    message: int  # the message's index in the chat
    kind: LocationKind  # for a call, the text is the function's name
    pieces: list[Piece]
    weight_after: float  # the weight of the space or tag that follows it in the message
    is_reasoning: bool = False  # it is in a reasoning field, or between reasoning tags in the content
    call: int = 0  # for a call, its index among the message's calls
    start: int = -1  # the offset in the rendered text, or -1 if the template left it out
    stop: int = -1


class SentinelChat:
    """A chat's messages, with sentinels around each part of their text.

    The sentinels of location 3 are `qzjx3o`, which opens it, and `qzjx3c`, which closes it. They have only letters and
    digits, so Jinja's `tojson` does not change them.
    """

    def __init__(self, messages: Sequence[Message], dialect: Dialect, avoiding: str = "") -> None:
        self.dialect = dialect
        self.prefix = "qzjx"
        while self.prefix in avoiding:
            self.prefix += "q"
        self.locations: list[TextLocation] = []
        self._pattern = re.compile(rf"{self.prefix}(\d+)([oc])")
        self.messages = [self._message(message, index) for index, message in enumerate(messages)]

    def locate(self, rendered: str) -> str:
        """Sets each location's offsets from its first sentinels in `rendered`. Returns the text without sentinels."""
        removed = 0
        for match in self._pattern.finditer(rendered):
            location = self.locations[int(match.group(1))]
            position = match.start() - removed
            removed += len(match.group())
            if match.group(2) == "o" and location.stop < 0:
                location.start = position
            elif location.start >= 0 and location.stop < 0:
                location.stop = position
        return self._pattern.sub("", rendered)

    def frame(self, text: str) -> list[str] | None:
        """Returns the template's text between the locations, or None if any location is missing or out of order."""
        borders = [0]
        for location in self.locations:
            borders += [location.start, location.stop]
        borders.append(len(text))
        if borders != sorted(borders):
            return None
        return [text[start:stop] for start, stop in zip(borders[::2], borders[1::2], strict=True)]

    def locate_by_frame(self, frame: list[str] | None, text: str) -> bool:
        """Sets the offsets from another chat's `frame`. Returns False unless `text` has exactly that frame."""
        if frame is None:
            return False
        contents = [text_of(location.pieces) for location in self.locations]
        if "".join(gap + content for gap, content in zip(frame, [*contents, ""], strict=True)) != text:
            return False
        position = 0
        for location, gap, content in zip(self.locations, frame, contents, strict=False):
            location.start = position + len(gap)
            location.stop = location.start + len(content)
            position = location.stop
        return True

    def after(self, location: TextLocation | None, rendered: str) -> str | None:
        """Returns the text after a location, without sentinels. Returns None if `rendered` lacks the location."""
        if location is not None:
            _, found, rendered = rendered.partition(f"{self.prefix}{location.number}c")
            if not found:
                return None
        return self._pattern.sub("", rendered)

    def _message(self, message: Message, index: int) -> dict[str, Any]:
        texts = dict.fromkeys(message.reasoning.values())  # several fields may hold one text
        wrapped = {text: self._wrap([Piece(text, 1.0)], index, "reasoning") for text in texts}
        reasoning = {key: wrapped[text] for key, text in message.reasoning.items()}
        content = self._wrap(message.pieces, index, "content", may_reason=not any(texts))
        names = [self._wrap([Piece(name, 1.0)], index, "call", call) for call, name in enumerate(message.call_names)]
        return for_template(message, self.dialect, content, reasoning, names)

    def _wrap(
        self, pieces: list[Piece], message: int, kind: LocationKind, call: int = 0, *, may_reason: bool = False
    ) -> str:
        """Returns the pieces' text with sentinels around each section between tags, and adds a location for each."""
        text = text_of(pieces)
        sections = SECTION_TAGS.split(text)  # text at the even indices, tags at the odd ones
        inline = None
        if may_reason and len(sections) > 1:
            inline = INLINE_REASONING.match(text)
        offset = 0
        for index, section in enumerate(sections):
            core = section.strip()
            if index % 2 == 0 and core:
                indent = section.index(core)
                start = offset + indent
                stop = start + len(core)
                inside = slice_pieces(pieces, start, stop)
                following = slice_pieces(pieces, stop, stop + 1)
                weight_after = (following or inside)[-1].weight
                is_reasoning = kind == "reasoning" or (inline is not None and stop <= inline.end())
                number = len(self.locations)
                self.locations.append(TextLocation(number, message, kind, inside, weight_after, is_reasoning, call))
                wrapped = f"{self.prefix}{number}o{core}{self.prefix}{number}c"
                sections[index] = section[:indent] + wrapped + section[indent + len(core) :]
            offset += len(section)
        return "".join(sections)


def plain(messages: Sequence[Message], dialect: Dialect) -> list[dict[str, Any]]:
    """Returns the messages as a template takes them, without sentinels."""
    return [for_template(m, dialect, m.text, m.reasoning, m.call_names) for m in messages]


def for_template(
    message: Message, dialect: Dialect, content: str, reasoning: dict[str, str], call_names: list[str]
) -> dict[str, Any]:
    result: dict[str, Any] = {**message.extras, "role": message.role, "content": content, **reasoning}
    if dialect.content_as_parts:
        result["content"] = [{"type": "text", "text": content}]
    elif dialect.empty_as_null and message.calls and not content:
        result["content"] = None
    elif dialect.content_in_reasoning and message.calls and content and reasoning:
        result |= {"content": ""} | {key: f"{text}\n\n{content}" for key, text in reasoning.items()}
    elif dialect.calls_as_python:
        return _in_olmo_form(result, message, call_names)
    for call, name in zip(message.calls, call_names, strict=True):
        arguments = call["function"]["arguments"]
        if dialect.arguments_as_json:
            arguments = json.dumps(arguments, ensure_ascii=False)
        result.setdefault("tool_calls", []).append(call | {"function": {"name": name, "arguments": arguments}})
    return result


def _in_olmo_form(result: dict[str, Any], message: Message, call_names: list[str]) -> dict[str, Any]:
    lines = []
    for call, name in zip(message.calls, call_names, strict=True):
        arguments = call["function"]["arguments"]
        listed = ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())
        lines.append(f"{name}({listed})")
    if lines:
        result["function_calls"] = "\n".join(lines)
    return result | {"role": "environment"} if message.role == "tool" else result

"""Finds each message's text in a rendered chat, by rendering it again between sentinel strings.

Searching for the text itself would go wrong wherever a user quotes the reply.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from steelyard.data.chat.messages import Message
from steelyard.data.weights.pieces import Piece, slice_pieces, text_of

# Templates trim content and cut it at tags like these, so sentinels go inside both.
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
    content_in_reasoning: bool = False  # beside a tool call, gpt-oss takes one of the two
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


@dataclass(slots=True)
class Anchor:
    """A span of one message that a template copies verbatim, if at all."""

    number: int
    message: int
    kind: Literal["content", "reasoning", "call"]
    pieces: list[Piece]
    weight_after: float  # of the space or tag that follows it in the message
    is_reasoning: bool = False  # in a field of its own, or between tags in the content
    call: int = 0  # the index of the call whose name it is
    start: int = -1  # in the rendered text; -1 if the template left it out
    stop: int = -1


class SentinelChat:
    """A chat's messages with sentinels around each anchor. Those are letters and digits, which survive `tojson`."""

    def __init__(self, messages: Sequence[Message], dialect: Dialect, avoiding: str = "") -> None:
        self.dialect, self.prefix = dialect, "qzjx"
        while self.prefix in avoiding:
            self.prefix += "q"
        self.anchors: list[Anchor] = []
        self._pattern = re.compile(rf"{self.prefix}(\d+)([oc])")
        self.messages = [self._message(message, index) for index, message in enumerate(messages)]

    def locate(self, rendered: str) -> str:
        """Notes where each anchor first stands in a rendering with sentinels, and returns that without them."""
        removed = 0
        for match in self._pattern.finditer(rendered):
            anchor, position = self.anchors[int(match.group(1))], match.start() - removed
            removed += len(match.group())
            if match.group(2) == "o" and anchor.stop < 0:
                anchor.start = position
            elif anchor.start >= 0 and anchor.stop < 0:
                anchor.stop = position
        return self._pattern.sub("", rendered)

    def frame(self, text: str) -> list[str] | None:
        """Returns the text around the located anchors, or None unless all are there and in order."""
        borders = [0, *(border for anchor in self.anchors for border in (anchor.start, anchor.stop)), len(text)]
        if borders != sorted(borders):
            return None
        return [text[start:stop] for start, stop in zip(borders[::2], borders[1::2], strict=True)]

    def fit(self, frame: list[str] | None, text: str) -> bool:
        """Locates the anchors by another chat's frame, if `text` is exactly that frame around them."""
        if frame is None:
            return False
        contents = [text_of(anchor.pieces) for anchor in self.anchors]
        if "".join(gap + content for gap, content in zip(frame, [*contents, ""], strict=True)) != text:
            return False
        position = 0
        for anchor, gap, content in zip(self.anchors, frame, contents, strict=False):
            anchor.start = position + len(gap)
            anchor.stop = position = anchor.start + len(content)
        return True

    def after(self, anchor: Anchor | None, rendered: str) -> str | None:
        """Returns what follows an anchor in a rendering with sentinels, without them."""
        if anchor is not None:
            _, found, rendered = rendered.partition(f"{self.prefix}{anchor.number}c")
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

    def _wrap(self, pieces: list[Piece], message: int, kind: Any, call: int = 0, *, may_reason: bool = False) -> str:
        text = text_of(pieces)
        sections, offset = SECTION_TAGS.split(text), 0
        inline = INLINE_REASONING.match(text) if may_reason and len(sections) > 1 else None
        for index, section in enumerate(sections):
            if index % 2 == 0 and (core := section.strip()):
                lead = section.index(core)
                start, stop, number = offset + lead, offset + lead + len(core), len(self.anchors)
                inside, following = slice_pieces(pieces, start, stop), slice_pieces(pieces, stop, stop + 1)
                is_reasoning = kind == "reasoning" or (inline is not None and stop <= inline.end())
                weight_after = (following or inside)[-1].weight
                self.anchors.append(Anchor(number, message, kind, inside, weight_after, is_reasoning, call))
                wrapped = f"{self.prefix}{number}o{core}{self.prefix}{number}c"
                sections[index] = section[:lead] + wrapped + section[lead + len(core) :]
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
        arguments = json.dumps(arguments, ensure_ascii=False) if dialect.arguments_as_json else arguments
        result.setdefault("tool_calls", []).append(call | {"function": {"name": name, "arguments": arguments}})
    return result


def _in_olmo_form(result: dict[str, Any], message: Message, call_names: list[str]) -> dict[str, Any]:
    lines = []
    for call, name in zip(message.calls, call_names, strict=True):
        arguments = call["function"]["arguments"].items()
        lines.append(f"{name}({', '.join(f'{k}={json.dumps(v, ensure_ascii=False)}' for k, v in arguments)})")
    if lines:
        result["function_calls"] = "\n".join(lines)
    return result | {"role": "environment"} if message.role == "tool" else result

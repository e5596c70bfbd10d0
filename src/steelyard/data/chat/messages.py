"""Reads a conversation's messages, tool calls and tools into one standard form."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from steelyard.data.chat.blocks import as_openai_messages
from steelyard.data.chat.results import call_order
from steelyard.data.rows.fields import Fields, RowError, RowWarnings, shown
from steelyard.data.rows.unused import check_media, warn_of_unused_keys
from steelyard.data.rows.values import as_answer, as_list, as_text, as_weight, unpacked
from steelyard.data.weights.marks import UNTRAINED_NEGATIVE, parse_pieces, scaled, scaled_weights, take_marks
from steelyard.data.weights.pieces import Piece, text_of
from steelyard.data.weights.spans import with_spans, with_train_detail

SYSTEM_ROLES = ("system", "developer")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
    **{role: role for role in SYSTEM_ROLES},
}
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_ARGUMENT_FIELDS = ("arguments", "input", "args", "parameters")
_DETAIL_FIELDS = ("train_detail", "training_detail")
# A made-up tool, for testing how a template renders tools.
TRIAL_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "e", "parameters": {"type": "object", "properties": {}, "required": []}},
}


@dataclass(slots=True)
class Message:
    role: str
    pieces: list[Piece]  # the content, before the message's own weight
    weight: float | None  # None for a part of the prompt
    calls: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's form, with parsed arguments
    reasoning: dict[str, str] = field(default_factory=dict)  # keyed by the name of the field that held it
    extras: dict[str, Any] = field(default_factory=dict)  # passed to the template unchanged
    call_weights: dict[int, float] = field(default_factory=dict)  # keyed by the call's index; weights of 1 are omitted
    earlier: bool = False  # the message is trained, but comes before the row's answer

    @property
    def text(self) -> str:
        return text_of(self.pieces)

    def weighted(self, pieces: list[Piece]) -> list[Piece]:
        """Applies the message's weight and its `earlier` flag to the pieces of its rendered turn."""
        pieces = scaled(pieces, self.weight or 0.0)
        return [piece._replace(earlier=True) for piece in pieces] if self.earlier else pieces

    @property
    def call_names(self) -> list[str]:
        return [call["function"]["name"] for call in self.calls]


@dataclass(frozen=True, slots=True)
class Conversation:
    """Everything that is passed to a chat template.

    Tool results are sorted into the order of their calls here, not when they are read. A row may have the calls and
    the results in different columns, and its `loss_mask` counts messages in the file's order.
    """

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "messages", _with_results_in_order(self.messages))

    def with_messages(self, messages: list[Message]) -> "Conversation":
        return Conversation(messages, self.tools, self.template_kwargs)

    @property
    def trained_turns(self) -> list[int]:
        """The indices of the assistant's turns that have a weight."""
        return [index for index, m in enumerate(self.messages) if m.role == "assistant" and m.weight]


def as_context(messages: list[Message]) -> list[Message]:
    """Returns the messages without their weights, so that none of them is trained."""
    return [message if message.weight is None else replace(message, weight=None) for message in messages]


def call_of(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Makes a tool call for testing a template. Mistral's templates require an id of nine letters."""
    return {"type": "function", "function": {"name": name, "arguments": arguments}, "id": "abcdefghi"}


def in_every_field(reasoning: str) -> dict[str, str]:
    """Puts reasoning under all of its field names, because different templates read different ones."""
    return dict.fromkeys(REASONING_FIELDS, reasoning)


def message_of(role: str, text: str) -> Message:
    return Message(role, [Piece(text, 1.0)], 1.0 if role == "assistant" else None)


def is_chat(value: Any) -> bool:
    """Whether a prompt or an answer is given as messages. A table may hold them as text."""
    if isinstance(value, str):
        items = unpacked(value) if value.startswith("[") else None
        return bool(items) and isinstance(items, list) and all(_is_message(item) for item in items)
    return isinstance(value, Mapping | list | tuple) and len(value) > 0


def parse_messages(value: Any, name: str, warnings: RowWarnings, *, trained: bool = True) -> list[Message]:
    """Reads messages. By default an assistant's turn has weight 1. If `trained` is false, it is context."""
    items = as_list(value, name, '[{"role": "user", "content": "..."}]')
    return [_parse_message(item, place, warnings, trained) for place, item in as_openai_messages(items, name, warnings)]


def parse_history(value: Any, warnings: RowWarnings) -> list[Message] | None:
    """Reads earlier turns from pairs of question and answer, or from messages. Returns None for other values."""
    items = unpacked(value)
    if not isinstance(items, list | tuple):
        return None
    if all(isinstance(item, list | tuple) and len(item) == 2 for item in items):
        pairs = items
        items = []
        for question, answer in pairs:
            items += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    if not all(map(_is_message, items)):
        return None
    return parse_messages(items, "history", warnings, trained=False)


def with_loss_mask(messages: list[Message], value: Any, name: str) -> list[Message]:
    """Applies a row's mask that has a number for each message."""
    mask = as_list(value, name, "[0, 1]")
    if len(mask) != len(messages):
        raise RowError(
            f"{name} has {len(mask):,} items for {len(messages):,} messages. Give one for each, counting a tool's "
            "result as one and a reply with its reasoning and calls as one; or give each message a weight."
        )
    masked = []
    for index, (message, item) in enumerate(zip(messages, mask, strict=True)):
        factor = as_weight(item, f"{name}[{index}]")
        if message.weight is not None:
            message = replace(message, weight=scaled_weights([message.weight], factor)[0])
        elif factor:
            message = replace(message, pieces=[Piece(message.text, 1.0)], weight=factor)
        masked.append(message)
    return masked


def parse_tools(value: Any) -> list[dict[str, Any]] | None:
    """Returns tool schemas in OpenAI's form."""
    if isinstance(value, str) and not value.strip():
        return None
    tools = [unpacked(tool) for tool in as_list(value, "tools", '[{"name": "...", "parameters": {}}]')]
    if not all(isinstance(tool, Mapping) and isinstance(tool.get("function", {}), Mapping) for tool in tools):
        raise RowError(f"tools is {shown(value)}. Give a list of JSON schemas.")
    return [schema for tool in tools for schema in _tool_schemas(tool)] or None


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    """Sorts consecutive tool results into the order of the tool calls just before them."""
    if [message.role for message in messages].count("tool") < 2:
        return messages
    ordered: list[Message] = []
    calls: list[dict[str, Any]] = []
    for role, group in groupby(messages, key=lambda message: message.role):
        run = list(group)
        if role == "tool" and len(run) > 1:
            run = [run[index] for index in call_order(calls, [message.extras for message in run])]
        calls = [call for message in run for call in message.calls]
        ordered += run
    return ordered


def _tool_schemas(tool: Mapping[str, Any]) -> list[dict[str, Any]]:
    if "function" in tool:
        return [dict(tool)]
    declared = tool.get("functionDeclarations") or tool.get("function_declarations")  # Gemini's
    if declared:
        return parse_tools(declared) or []
    function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
    if function.get("type") == "function":  # the Responses API's
        del function["type"]
    return [{"type": "function", "function": function}]


def _is_message(item: Any) -> bool:
    if not isinstance(item, Mapping):
        return False
    return {"role", "content"} <= item.keys() or {"from", "value"} <= item.keys()


def _parse_message(item: Any, name: str, warnings: RowWarnings, trained: bool) -> Message:
    if not isinstance(item, Mapping):
        raise RowError(f'{name} is {shown(item)}. Give an object such as {{"role": "user", "content": "..."}}.')
    rest = {key: value for key, value in item.items() if value is not None}
    role_key = "role" if "role" in rest else "from"
    speaker = as_text(rest.pop(role_key, None), f"{name}.role").strip().lower()
    if speaker not in _ROLES:
        raise RowError(f"{name} has the role {shown(speaker)}. Use system, user, assistant or tool.")
    role = _ROLES[speaker]

    content = next((rest.pop(key) for key in ("content", "value", "pieces") if key in rest), None)
    given_calls = rest.pop("tool_calls", None) or rest.pop("function_call", None) or []
    if speaker == "function_call":  # ShareGPT puts the call where the content would be
        given_calls = content
        content = None
    calls = _call_list(given_calls, f"{name}.tool_calls")
    reasoning = {key: as_text(rest.pop(key), f"{name}.{key}") for key in REASONING_FIELDS if key in rest}
    if content is None and not calls and not reasoning:
        raise RowError(f"{name} has no content. Give it content or tool_calls.")

    fields = Fields(rest)
    marks = take_marks(fields, "message", f"{name}.")
    # Outside the assistant's turns, only text that is given a weight is trained.
    is_trained = marks.weight is not None or fields.has(*_DETAIL_FIELDS) or (trained and role == "assistant")
    pieces = _content(content, f"{name}.content", role, warnings, default_weight=float(is_trained))
    if is_trained:
        pieces = with_spans(pieces, fields.take("spans"), f"{name}.spans")
    if detail := fields.first(*_DETAIL_FIELDS):
        pieces = with_train_detail(pieces, fields.take(detail), f"{name}.{detail}")
    weight = None
    if is_trained or any(piece.weight for piece in pieces):
        weight = marks.signed_weight(1.0)
    if weight is None and marks.negative:
        warnings.add(UNTRAINED_NEGATIVE)
    check_media(fields, warnings, refuse=True)
    warn_of_unused_keys(fields.rest, "message", warnings)

    parsed = [_parse_call(call, f"{name}.tool_calls[{index}]", warnings) for index, call in enumerate(calls)]
    call_weights = {index: call_weight for index, (_, call_weight) in enumerate(parsed) if call_weight != 1}
    if weight is None and any(call_weights.values()):
        warnings.add("A tool call has a weight, but its turn is context. Give the message a weight too.")
    return Message(role, pieces, weight, [call for call, _ in parsed], reasoning, fields.rest, call_weights)


def _call_list(value: Any, name: str) -> list[Any]:
    """Reads one tool call or a list of them. Either may be given as JSON text."""
    calls = unpacked(value)
    if not calls:
        return []
    if isinstance(calls, Mapping):
        return [calls]
    return as_list(calls, name, "[{}]")


def _content(content: Any, name: str, role: str, warnings: RowWarnings, default_weight: float) -> list[Piece]:
    if content is None:
        return []
    is_list = isinstance(content, list | tuple)
    is_text_parts = is_list and content and all(isinstance(part, Mapping) and "text" in part for part in content)
    if role == "tool" and not isinstance(content, str) and not is_text_parts:
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif is_list:
        return parse_pieces(content, name, warnings, default_weight)
    return [Piece(as_answer(content, name), default_weight)]


def _parse_call(call: Any, name: str, warnings: RowWarnings) -> tuple[dict[str, Any], float]:
    """Returns a call in OpenAI's form, and its weight."""
    function = unpacked(call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise RowError(f"{name} is {shown(call)}. Give an object with name and arguments.")
    fields = Fields({key: value for key, value in {**call, **function}.items() if key != "function"})
    key = fields.first(*_ARGUMENT_FIELDS) or "arguments"
    arguments = unpacked(fields.take(key) or {})
    if not isinstance(arguments, Mapping):
        raise RowError(f"{name} has the arguments {shown(arguments)}. Give an object, or its JSON.")
    parsed = {"name": as_text(fields.take("name"), f"{name}.name"), "arguments": dict(arguments)}
    weight = take_marks(fields, "message", f"{name}.").signed_weight(1.0)
    warn_of_unused_keys(fields.rest, "tool call", warnings)
    result = {"type": "function", "function": parsed}
    if call_id := call.get("call_id") or call.get("id"):  # if a call has both, its result refers to `call_id`
        result["id"] = call_id
    return result, weight

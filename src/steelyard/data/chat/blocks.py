"""Rewrites content blocks and response items as OpenAI's chat messages.

"Blocks" means Anthropic's content blocks, Gemini's parts, and LLaMA-Factory's `{"type", "value"}` objects. "Items"
means the input and output items of OpenAI's Responses API.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from steelyard.data.chat.results import RESULT_ID_KEYS
from steelyard.data.rows.fields import RowError, RowWarnings, shown
from steelyard.data.rows.unused import warn_of_unused_keys
from steelyard.data.rows.values import as_text, unpacked

_TEXT_TYPES = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_REASONING_TYPES = ("thinking", "reasoning", "redacted_thinking")
_CALL_TYPES = ("tool_use", "tool_call", "function_call")
_RESULT_TYPES = ("tool_result", "function_call_output")
_TEXT_KEYS = ("text", "value", "thinking", "reasoning", "refusal")
_GEMINI_TYPES = {
    **dict.fromkeys(("functionCall", "function_call"), "tool_use"),
    **dict.fromkeys(("functionResponse", "function_response"), "tool_result"),
    **{key: key for key in ("inlineData", "inline_data", "fileData", "file_data")},
}

PlacedMessage = tuple[str, Any]  # a message's place in the row, and the message


def as_openai_messages(items: Sequence[Any], name: str, warnings: RowWarnings) -> Iterator[PlacedMessage]:
    """Yields each message with its place, such as `messages[2]`. One in OpenAI's form is yielded as it is."""
    for place, item in _with_items_joined(items, name):
        if not isinstance(item, Mapping):
            yield place, item
            continue
        has_parts = item.get("content") is None and item.get("parts") is not None
        key = "parts" if has_parts else "content"
        blocks = item.get(key)
        if not isinstance(blocks, list | tuple) or (item.get("role") == "tool" and not _are_blocks(blocks)):
            yield place, item
            continue
        for message in _from_blocks(_without(item, key), map(_typed, blocks), f"{place}.{key}", warnings):
            yield place, message


def text_in(value: Any, name: str) -> str:
    """Reads text that may come as blocks or as an object of parts, as a system prompt does."""
    if isinstance(value, Mapping) and "parts" in value:
        value = value["parts"]
    if not isinstance(value, list | tuple):
        return as_text(value, name)
    return "\n\n".join(as_text(_text_of(block) if isinstance(block, Mapping) else block, name) for block in value)


def _with_items_joined(items: Sequence[Any], name: str) -> list[PlacedMessage]:
    """Joins the items of one response (its reasoning, its message and its calls) into one message."""
    messages: list[PlacedMessage] = []
    reply: dict[str, Any] | None = None  # the message that the next item may belong to
    for index, item in enumerate(items):
        place = f"{name}[{index}]"
        kind = item.get("type") if isinstance(item, Mapping) else None
        if kind in (*_REASONING_TYPES, *_CALL_TYPES) and item.get("role") is None:
            if reply is None:
                reply = {"role": "assistant", "content": []}
                messages.append((place, reply))
            reply["content"].append(item)
        elif kind in _RESULT_TYPES and item.get("role") is None:
            messages.append((place, {"role": "user", "content": [item]}))
            reply = None
        elif kind not in (None, "message") and item.get("role") is None and item.get("from") is None:
            raise RowError(f"{place} has the type {shown(kind)}, which no chat template can show. Remove the item.")
        elif isinstance(item, Mapping) and item.get("role") == "assistant":
            content = item.get("content")
            if content is None:
                content = []
            blocks = list(content) if isinstance(content, list | tuple) else [content]
            is_before_call = index + 1 < len(items) and _type_of(items[index + 1]) in _CALL_TYPES
            if reply is not None and all(_type_of(block) in _REASONING_TYPES for block in reply["content"]):
                reply |= {**item, "content": reply["content"] + blocks}
            elif is_before_call:
                reply = {**item, "content": blocks}
                messages.append((place, reply))
            else:
                messages.append((place, item))
                reply = None
        else:
            messages.append((place, item))
            reply = None
    return messages


def _from_blocks(rest: dict[str, Any], blocks: Iterable[Any], name: str, warnings: RowWarnings) -> list[dict[str, Any]]:
    """Sorts a message's blocks into its content, reasoning and calls. Each tool result becomes a message."""
    content = []
    reasoning = []
    calls = []
    results = []
    for index, block in enumerate(blocks):
        kind = _type_of(block)
        place = f"{name}[{index}]"
        if kind in _TEXT_TYPES:
            content.append(_without(block, "type", *_TEXT_KEYS) | {"text": _text_of(block)})
        elif kind in _REASONING_TYPES:
            reasoning.append(_reasoning_text(block, place, warnings))
        elif kind in _CALL_TYPES:
            calls += _calls(block, place)
        elif kind in _RESULT_TYPES:
            results.append(_result(block, warnings))
        else:
            content.append(block)  # a piece, or something that `parse_pieces` refuses
    if results and not (content or reasoning or calls):
        return [_without(rest, "role") | result for result in results]
    message = rest | {"content": content}
    if any(reasoning):
        message["reasoning_content"] = "\n\n".join(filter(None, reasoning))
    if calls:
        message["tool_calls"] = [*(unpacked(rest.get("tool_calls")) or ()), *calls]
    return [*results, message]


def _reasoning_text(block: Mapping[str, Any], name: str, warnings: RowWarnings) -> str:
    text = text_in(_text_of(block) or block.get("content") or block.get("summary") or "", name)
    if not text and (block.get("data") or block.get("encrypted_content")):
        warnings.add("A turn's reasoning is encrypted, so it is left out.")
    warn_of_unused_keys(_without(block, *_TEXT_KEYS, "content", "summary"), "reasoning block", warnings)
    return text


def _calls(block: Mapping[str, Any], name: str) -> list[dict[str, Any]]:
    given = unpacked(block["value"]) if block.get("value") is not None else {}
    calls = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(call, Mapping) for call in calls):
        raise RowError(f"{name} is {shown(block['value'])}. Give an object with name and arguments, or its JSON.")
    identity = {"id": block["call_id"]} if block.get("call_id") else {}
    return [_without(block, "type", "value", "call_id") | dict(call) | identity for call in calls]


def _result(block: Mapping[str, Any], warnings: RowWarnings) -> dict[str, Any]:
    content_keys = ("content", "output", "response", "value")
    content = next((block[key] for key in content_keys if block.get(key) is not None), "")
    if isinstance(content, list | tuple) and any(_type_of(part) in ("image", "input_image") for part in content):
        raise RowError("a tool's result holds an image, and Steelyard takes text only. Remove the image.")
    if isinstance(content, list | tuple) and _are_blocks(content):
        content = text_in(content, "a tool's result")
    message = _without(block, "type", *content_keys, *RESULT_ID_KEYS) | {"role": "tool", "content": content}
    if message.pop("is_error", None):
        warnings.add("A tool result's is_error does not reach the model, which sees only the result's text.")
    call_id = next((block[key] for key in RESULT_ID_KEYS if block.get(key)), None)
    if call_id:
        message["tool_call_id"] = call_id
    return message


def _typed(part: Any) -> Any:
    """Adds a `type` to one of Gemini's parts, whose kind otherwise shows only in its keys."""
    if not isinstance(part, Mapping) or part.get("type") is not None:
        return part
    for key, kind in _GEMINI_TYPES.items():
        if isinstance(part.get(key), Mapping):
            return {**_without(part, key), **part[key], "type": kind}
    if "thought" in part:
        return _without(part, "thought") | {"type": "thinking" if part["thought"] else "text"}
    return part


def _are_blocks(parts: Iterable[Any]) -> bool:
    """Whether a list holds blocks, and is not simply a list that a tool returned."""
    typed = list(map(_typed, parts))
    return bool(typed) and all(
        _type_of(part) in _RESULT_TYPES or (_type_of(part) in _TEXT_TYPES and isinstance(_text_of(part), str))
        for part in typed
    )


def _type_of(block: Any) -> Any:
    return block.get("type") if isinstance(block, Mapping) and block.get("role") is None else None


def _text_of(block: Mapping[str, Any]) -> Any:
    return next((block[key] for key in _TEXT_KEYS if block.get(key) is not None), None)


def _without(fields: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in keys}

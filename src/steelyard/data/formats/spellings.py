"""Maps other tools' names for a row's fields to Steelyard's, and drops the empty cells of a mixed table."""

from itertools import product
from numbers import Real
from typing import Any

from steelyard.data.chat.messages import is_chat
from steelyard.data.rows.fields import Fields, RowWarnings, is_message_list
from steelyard.data.rows.values import as_list, holds_objects, is_blank, unpacked

# The fields that hold what is trained, for each format.
_ANSWER_FIELDS = (
    ("input_ids",),
    ("pieces",),
    ("chosen", "rejected"),
    ("messages",),
    ("conversations",),
    ("output", "instances"),
    ("completion",),
    ("text",),
)
# A row with one of these needs no other name for its answer.
_DECISIVE_FIELDS = ("input_ids", "pieces", "chosen", "messages", "conversations", "instances", "completion", "text")
_ANSWER_NAMES = ("response", "answer", "output", "reply", "target")
_PAIR_ADJECTIVES = (
    ("chosen", "rejected"),
    ("accepted", "rejected"),
    ("preferred", "rejected"),
    ("preferred", "dispreferred"),
    ("preferred", "non_preferred"),
    ("good", "bad"),
    ("winner", "loser"),
    ("winning", "losing"),
)
_PAIR_NOUNS = ("response", "answer", "completion", "output", "reply", "text", "messages", "summary")
_PAIR_PATTERNS = ["{}", *("{}_" + noun for noun in _PAIR_NOUNS), *(noun + "_{}" for noun in _PAIR_NOUNS)]
_PAIR_NAMES = [
    (pattern.format(good), pattern.format(bad)) for (good, bad), pattern in product(_PAIR_ADJECTIVES, _PAIR_PATTERNS)
]
# ms-swift puts a rejected answer beside an ordinary row.
_REJECTED_NAMES = ("rejected_response", "rejected_messages")


def resolve_spellings(fields: Fields, warnings: RowWarnings, *, find_answers: bool = True) -> None:
    """Gives `fields` Steelyard's names. Set `find_answers` to False if a template gives the answer."""
    _drop_empty_formats(fields)
    if fields.has("functions") and is_blank(fields.get("tools")) and holds_objects(fields.get("functions")):
        fields.take("tools")
        fields.alias("tools", "functions")
    if not find_answers:
        return
    if not fields.has(*_DECISIVE_FIELDS):
        _find_answers(fields, warnings)
    if not fields.has("chosen", "rejected") and fields.has(*_REJECTED_NAMES):
        _pair_with_rejected(fields)


def _drop_empty_formats(fields: Fields) -> None:
    if not any(map(is_blank, fields.rest.values())):
        return
    present = [names for names in _ANSWER_FIELDS if fields.has(*names)]
    empty = [names for names in present if all(is_blank(fields.get(name)) for name in names)]
    if empty and len(empty) < len(present):
        for names in empty:
            fields.drop(*names)


def _find_answers(fields: Fields, warnings: RowWarnings) -> None:
    if fields.has("instruction") and fields.has("output"):
        return
    answers = [name for name in _ANSWER_NAMES if _is_answer(fields.get(name), numbers=True)]
    for good, bad in _PAIR_NAMES:
        if answers and (good, bad) in _PAIR_ADJECTIVES:  # Beside an answer, a `winner` is more likely a model's name.
            continue
        if _is_answer(fields.get(good), numbers=False) and _is_answer(fields.get(bad), numbers=False):
            fields.alias("chosen", good)
            fields.alias("rejected", bad)
            return
    if holds_objects(fields.get("segments")):
        fields.put("pieces", [_as_piece(segment) for segment in as_list(fields.take("segments"), "segments", "[]")])
        return
    if holds_objects(fields.get("conversation")):
        fields.put("messages", _conversation_messages(fields.take("conversation")))
        return
    has_other_text = answers or fields.has("prompt", "query", "question", "instruction")
    if is_message_list(unpacked(fields.get("history"))) and not has_other_text:
        fields.put("messages", fields.take("history"))
        return
    if len(answers) != 1:
        return
    if fields.has("query") and not fields.has("prompt") and answers == ["response"]:
        fields.alias("prompt", "query")
    if fields.has("prompt"):
        fields.alias("completion", answers[0])
        for name in ("input", "context"):
            if not is_blank(fields.get(name)):
                template = "{" + fields.key(name) + "} {" + fields.key("prompt") + "}"
                warnings.add(f"The column {name!r} is only kept as meta. To use it, set prompt, as in {template!r}.")
    elif fields.has("instruction"):
        fields.alias("output", answers[0])
        if not fields.has("input") and isinstance(fields.get("context"), str):
            fields.alias("input", "context")


def _as_piece(segment: Any) -> dict[str, Any]:
    """In Axolotl's segments, a false `label` means context and not bad text, so it becomes `train`."""
    return {"train" if key == "label" else key: segment[key] for key in segment}


def _conversation_messages(conversation: Any) -> list[Any]:
    """Reads `conversation`, whose items are messages or, as in xtuner, exchanges of `input` and `output`."""
    messages = []
    for item in as_list(conversation, "conversation", "[]"):
        if "output" not in item:
            messages.append(item)
            continue
        reply = dict(item)
        for key, role in (("system", "system"), ("input", "user")):
            text = reply.pop(key, None)
            if not is_blank(text):
                messages.append({"role": role, "content": text})
        messages.append({"role": "assistant", "content": reply.pop("output"), **reply})
    return messages


def _pair_with_rejected(fields: Fields) -> None:
    name = fields.first(*_REJECTED_NAMES) or ""
    chosen = fields.first("completion", "messages")
    rejected = fields.get(name)
    if chosen is None or not _is_answer(rejected, numbers=False):
        return
    fields.take(name)
    answer = fields.take(chosen)
    if chosen == "messages" and not is_chat(rejected):
        rejected = [*as_list(answer, chosen, "[]")[:-1], {"role": "assistant", "content": rejected}]
    fields.put("chosen", answer)
    fields.put("rejected", rejected)


def _is_answer(value: Any, *, numbers: bool) -> bool:
    if isinstance(value, str):
        return not is_blank(value)
    return (numbers and isinstance(value, Real)) or holds_objects(value)

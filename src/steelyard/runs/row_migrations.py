"""Makes excerpts for the evaluated rows of earlier releases, which stored none.

Which columns the model saw is inferred from the run's templates and from the names of the common formats. Any other
column is left out.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from steelyard.data.chat.messages import is_chat, parse_messages
from steelyard.data.formats.questions import QUERY_FIELDS, choices_in
from steelyard.data.rows.fields import Fields, RowWarnings
from steelyard.data.rows.templates import Template
from steelyard.data.weights.marks import parse_pieces
from steelyard.data.weights.pieces import text_of
from steelyard.errors import SteelyardError
from steelyard.evals.excerpts import Excerpt, reply_text, shortened

_PROMPT_FIELDS = ("pieces", "messages", "conversations", "instruction", "prompt", "query", "question", "text")


def inferred_excerpt(row: Mapping[str, Any], setting: Callable[[str], Any]) -> Excerpt:
    """Infers what the model saw and wrote for a row. `setting` looks up a setting of the row's evaluation set."""
    fields = Fields(row)
    has_choices = "choice_logliks" in row
    generates = "output_tokens" in row and "hit_cap" in row
    if "place" in row and not has_choices and not generates:  # held out, and stored without the columns of its format
        fields = Fields({})
    prompt_fields = QUERY_FIELDS if has_choices else _PROMPT_FIELDS
    prompt = _rendered(setting("prompt"), row) or _prompt_from_columns(row, fields, prompt_fields)
    excerpt: Excerpt = {"prompt": shortened(prompt)}
    if has_choices:
        excerpt["output"] = shortened(_choice(row, setting("choices_column")))
    elif generates:
        calls = row.get("tool_calls") if "reasoning" in row else None  # outside a chat, that column is the user's own
        excerpt["output"] = reply_text([row.get("prediction") or ""], calls or [])
        reference_texts = row.get("references") or []
        if not isinstance(reference_texts, list):
            reference_texts = [reference_texts]
        excerpt["answer"] = reply_text(reference_texts, row.get("reference_tool_calls") or [])
    else:
        answer = _rendered(setting("completion"), row) or _answer_from_columns(fields)
        if "negative_loss" in row and "positive_loss" not in row:
            excerpt["bad_answer"] = shortened(answer)
        else:
            excerpt["answer"] = shortened(answer)
        if fields.has("chosen") and fields.has("rejected"):
            excerpt["bad_answer"] = shortened(_text(fields.get("rejected"), "rejected"))
    return excerpt


def _prompt_from_columns(row: Mapping[str, Any], fields: Fields, names: Iterable[str]) -> str:
    name = fields.first(*names)
    if not name:
        return ""
    turn = None
    if "reference_tool_calls" in row:
        turn = row["turn"]
        if row.get("system"):  # the turn's index counts the system prompt, which is not among the row's messages
            turn -= 1
    return _text(fields.get(name), name, turn)


def _answer_from_columns(fields: Fields) -> str:
    name = fields.first("completion", "chosen")
    return _text(fields.get(name), name) if name else ""


def _rendered(template: Any, row: Mapping[str, Any]) -> str:
    with suppress(SteelyardError):  # a set that lacks the template's columns has not used it
        if isinstance(template, str):
            return Template(template, "prompt", {}).render(row)
    return ""


def _text(value: Any, name: str, turn: int | None = None) -> str:
    """Returns the text of a string, of pieces, or of the last two messages before `turn`."""
    with suppress(SteelyardError):
        if name == "pieces":
            return text_of(parse_pieces(value, name, RowWarnings()))
        if is_chat(value):
            messages = parse_messages(value, name, RowWarnings())[:turn]
            return " | ".join(message.text for message in messages[-2:])
    return value if isinstance(value, str) else ""


def _choice(row: Mapping[str, Any], column: str | None) -> str:
    chosen = row.get("prediction")
    if isinstance(chosen, str):
        return chosen
    with suppress(SteelyardError, IndexError):
        if isinstance(chosen, int):
            return choices_in(row, column)[0][chosen]
    return f"choice {chosen}"

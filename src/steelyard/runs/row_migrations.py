"""Makes excerpts for the evaluated rows of earlier releases, which stored none.

Which columns the model saw is inferred from the run's templates and from the names of the common formats. Any other
column is left out.
"""

from collections.abc import Callable, Mapping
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
    """`setting` looks up a setting of the row's evaluation set."""
    fields = Fields(row)
    has_choices = "choice_logliks" in row
    generates = "output_tokens" in row and "hit_cap" in row
    if "place" in row and not has_choices and not generates:  # held out, and stored without the columns of its format
        fields = Fields({})
    prompt = _rendered(setting("prompt"), row)
    if not prompt and (name := fields.first(*(QUERY_FIELDS if has_choices else _PROMPT_FIELDS))):
        # A turn's index counts a system prompt that the row has in a column of its own.
        turn = row["turn"] - bool(row.get("system")) if "reference_tool_calls" in row else None
        prompt = _text(fields.get(name), name, turn)
    excerpt: Excerpt = {"prompt": shortened(prompt)}
    if has_choices:
        excerpt["output"] = shortened(_choice(row, setting("choices_column")))
    elif generates:
        calls = row.get("tool_calls") if "reasoning" in row else None  # only a chat's are results
        excerpt["output"] = reply_text([row.get("prediction") or ""], calls or [])
        references = row.get("references") or []
        if not isinstance(references, list):
            references = [references]
        excerpt["answer"] = reply_text(references, row.get("reference_tool_calls") or [])
    else:
        answer = _rendered(setting("completion"), row)
        if not answer and (name := fields.first("completion", "chosen")):
            answer = _text(fields.get(name), name)
        if "negative_loss" in row and "positive_loss" not in row:
            excerpt["bad_answer"] = shortened(answer)
        else:
            excerpt["answer"] = shortened(answer)
        if fields.has("chosen") and fields.has("rejected"):
            excerpt["bad_answer"] = shortened(_text(fields.get("rejected"), "rejected"))
    return excerpt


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

"""Preference pairs: a `chosen` and a `rejected` answer, with a prompt or each beginning with it."""

import os
import re
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from steelyard.data.chat.messages import is_chat
from steelyard.data.formats.base import Format
from steelyard.data.meaning import Meaning
from steelyard.data.rows.fields import Fields, RowError, is_message_list, shown
from steelyard.data.rows.values import as_answer, as_list, as_text, is_blank, unpacked
from steelyard.settings.hints import spelled

_PROMPT_COLUMNS = ("prompt", "conversations", "messages", "question", "instruction")
_OTHER_PROMPT_COLUMNS = ("input", "query", "problem", "context")
_SPEAKER = re.compile(r"(?im)^\W*(human|user):|<\|\w+\|>|\[INST\]")  # It shows that the answers are whole transcripts.


class Preference(Format):
    order = 30
    fields = ("chosen", "rejected")

    def matches(self, fields: Fields) -> bool:
        return fields.has(*self.fields) and not fields.has("completion")

    def matches_prompt(self, fields: Fields) -> bool:
        return fields.has("chosen") and self.matches(fields)

    def meanings(self, fields: Fields, prompt: Any = None) -> list[Meaning]:
        """Reads the pair. `prompt` is given if a template has made it."""
        chosen = _unwrapped(fields.take("chosen"), fields)
        rejected = _unwrapped(fields.take("rejected"), fields)
        for name, answer in (("chosen", chosen), ("rejected", rejected)):
            if answer is None:
                raise RowError(f"{name} is missing or null. Give both chosen and rejected.")
        if all(is_chat(answer) and not isinstance(answer, Mapping) for answer in (chosen, rejected)):
            chosen = as_list(chosen, "chosen", "[]")
            rejected = as_list(rejected, "rejected", "[]")
        if prompt is None:
            prompt, chosen, rejected = self._with_prompt(chosen, rejected, fields)
        return [self.formatter.answered(prompt, {"chosen": chosen, "rejected": rejected}, fields)]

    def _with_prompt(self, chosen: Any, rejected: Any, fields: Fields) -> tuple[Any, Any, Any]:
        """Finds the prompt in a column, or else as the start that the two answers share."""
        num_shared = _shared_start(chosen, rejected)
        answers_hold_prompt = num_shared and isinstance(chosen, list) and not is_chat(fields.get("prompt"))
        shared_text = ""
        if num_shared and isinstance(chosen, str):
            shared_text = os.path.commonprefix([chosen, rejected])
        column = fields.first(*_PROMPT_COLUMNS)
        if not column and not _SPEAKER.search(shared_text):
            column = _other_prompt_column(fields, shared_text)
        if column and not answers_hold_prompt:
            return self._take_prompt(column, fields), chosen, rejected

        sentences = [name for name, value in fields.rest.items() if _is_sentence_outside(value, chosen)]
        if sentences:
            template = "{" + str(sentences[0]) + "}"
            self.warnings.add(
                f"chosen and rejected have no prompt column, and {sentences[0]!r} is not shown to the model. If that "
                f"is the prompt, set {spelled(prompt=template)}."
            )
        elif not num_shared:
            self.warnings.add("chosen and rejected have no prompt. If a column holds it, name that in prompt.")
        if not num_shared:
            return "", chosen, rejected
        return chosen[:num_shared], chosen[num_shared:], rejected[num_shared:]

    def _take_prompt(self, column: str, fields: Fields) -> Any:
        prompt = fields.take(column)
        if column == "instruction":
            input_text = fields.take("input")
            if not is_blank(input_text):
                prompt = f"{as_text(prompt, column)}\n\n{as_answer(input_text, 'input').strip()}"
        if other := _other_prompt_column(fields, prompt):
            self.warnings.add(f"The column {other!r} is not shown to the model. To show it, use it in prompt.")
        return prompt


def _unwrapped(answer: Any, fields: Fields) -> Any:
    """Takes the messages out of `{"messages": [...]}`. Its other fields, such as `tools`, become the row's."""
    if isinstance(answer, str) and not answer.startswith('{"messages"'):
        return answer
    chat = unpacked(answer)
    if not isinstance(chat, Mapping) or "messages" not in chat:
        return answer
    for name, value in chat.items():
        if name != "messages" and value is not None:
            if fields.has(name) and fields.get(name) != value:
                raise RowError(f"chosen and rejected differ in {shown(name)}. Give them the same, or leave it out.")
            fields.put(name, value)
    return chat["messages"]


def _other_prompt_column(fields: Fields, text: Any) -> str | None:
    """Finds a column that is often a prompt, unless `text` holds it already."""
    for name in _OTHER_PROMPT_COLUMNS:
        value = fields.get(name)
        is_text = isinstance(value, str) and not is_blank(value)
        is_held = is_text and isinstance(text, str) and value.strip() in text
        if (is_text and not is_held) or is_message_list(value):
            return name
    return None


def _is_sentence_outside(value: Any, answer: Any) -> bool:
    return isinstance(value, str) and isinstance(answer, str) and len(value.split()) > 1 and value.strip() not in answer


def _shared_start(chosen: Any, rejected: Any) -> int:
    """Measures the start that two answers share, in messages or in the characters of whole words.

    It always leaves something of each answer.
    """
    if type(chosen) is not type(rejected) or not isinstance(chosen, str | list):
        return 0
    if isinstance(chosen, list):
        pairs = zip(chosen[:-1], rejected[:-1], strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    shared = os.path.commonprefix([chosen, rejected])
    return max(shared.rfind(" "), shared.rfind("\n"), 0)


FORMAT = Preference

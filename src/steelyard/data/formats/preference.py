"""Preference pairs: a `chosen` and a `rejected` answer, with a prompt or each beginning with it."""

import os
from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

from steelyard.data.chat.messages import is_chat
from steelyard.data.formats.base import Format
from steelyard.data.rows.fields import Fields, RowError
from steelyard.data.rows.values import as_answer, as_list, as_text, is_blank
from steelyard.data.weights.pieces import TextExample


class Preference(Format):
    order, fields = 30, ("chosen", "rejected")

    def matches(self, fields: Fields) -> bool:
        return fields.has(*self.fields) and not fields.has("completion")

    def matches_prompt(self, fields: Fields) -> bool:
        return fields.has("chosen") and self.matches(fields)

    def examples(self, fields: Fields, prompt: Any = None) -> list[TextExample]:
        """Makes the chosen and the rejected example. `prompt` is given where a template has made it."""
        chosen, rejected = fields.take("chosen"), fields.take("rejected")
        for name, answer in (("chosen", chosen), ("rejected", rejected)):
            if answer is None:
                raise RowError(f"{name} is missing or null. Give both chosen and rejected.")
        if all(is_chat(answer) and not isinstance(answer, Mapping) for answer in (chosen, rejected)):
            chosen, rejected = as_list(chosen, "chosen", "[]"), as_list(rejected, "rejected", "[]")
        if prompt is None:
            prompt, chosen, rejected = self._with_prompt(chosen, rejected, fields)
        chosen, rejected = self.formatter.answered(prompt, {"chosen": chosen, "rejected": rejected}, fields)
        return [chosen, replace(rejected, rejected=True)]

    def _with_prompt(self, chosen: Any, rejected: Any, fields: Fields) -> tuple[Any, Any, Any]:
        """Finds the prompt in a column, or else as the start that the two answers share."""
        shared = _shared_start(chosen, rejected)
        answers_hold_it = shared and isinstance(chosen, list) and not is_chat(fields.get("prompt"))
        column = fields.first("prompt", "conversations", "messages", "question", "instruction")
        if column and not answers_hold_it:
            prompt = fields.take(column)
            if column == "instruction" and not is_blank(given := fields.take("input")):
                prompt = f"{as_text(prompt, column)}\n\n{as_answer(given, 'input').strip()}"
            return prompt, chosen, rejected
        if shared:
            return chosen[:shared], chosen[shared:], rejected[shared:]
        self.warnings.add("chosen and rejected have no prompt. If a column holds it, name that in prompt.")
        return "", chosen, rejected


def _shared_start(chosen: Any, rejected: Any) -> int:
    """Measures what two answers share, in whole messages or whole words. Some of each is left."""
    if type(chosen) is not type(rejected) or not isinstance(chosen, str | list):
        return 0
    if isinstance(chosen, list):
        pairs = zip(chosen[:-1], rejected[:-1], strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    shared = os.path.commonprefix([chosen, rejected])
    return max(shared.rfind(" "), shared.rfind("\n"), 0)


FORMAT = Preference

"""A `prompt` and its `completion`, each a string or messages."""

from steelyard.data.formats.base import Format, Prompt
from steelyard.data.formats.hints import template_hint
from steelyard.data.meaning import Meaning
from steelyard.data.rows.fields import Fields, RowError
from steelyard.data.weights.pieces import ANY_ANSWER


class Completion(Format):
    order = 60
    fields = ("prompt", "completion")

    def matches(self, fields: Fields) -> bool:
        return fields.has("completion") or (fields.has("prompt") and not fields.has("text"))

    def matches_prompt(self, fields: Fields) -> bool:
        return fields.has("completion", "prompt", "query")

    def meanings(self, fields: Fields) -> list[Meaning]:
        if not fields.knows("completion"):
            raise RowError(f"completion is missing or null. {template_hint(fields.rest)}")
        prompt = fields.take(fields.first("prompt", "messages", "conversations") or "prompt")
        return [self.formatter.answered(prompt, {"completion": fields.take("completion")}, fields)]

    def prompt(self, fields: Fields) -> Prompt:
        answer = fields.get("completion")
        if answer is None:
            return self.formatter.unanswered(fields.get(fields.first("prompt") or "query"), fields)
        if isinstance(answer, list | tuple) and all(isinstance(item, str) for item in answer):
            # These are several reference texts, which cannot be read as one answer.
            fields.put("completion", ANY_ANSWER)
        return super().prompt(fields)


FORMAT = Completion

"""OpenAI's preference pairs: an `input` with `messages` and `tools`, a `preferred_output` and a non-preferred one."""

from collections.abc import Mapping
from typing import Any

from steelyard.data.formats.preference import Preference
from steelyard.data.meaning import Meaning
from steelyard.data.rows.fields import Fields
from steelyard.data.rows.values import unpacked


class OpenAIPreference(Preference):
    order = 25  # `resolve_spellings` has named the outputs chosen and rejected

    def matches(self, fields: Fields) -> bool:
        request = unpacked(fields.get("input")) if super().matches(fields) else None
        return isinstance(request, Mapping) and "messages" in request

    def meanings(self, fields: Fields, prompt: Any = None) -> list[Meaning]:
        request = dict(unpacked(fields.take("input")))
        fields.put("prompt", request.pop("messages"))
        for name, value in request.items():
            fields.put(name, value)
        return super().meanings(fields)


FORMAT = OpenAIPreference

"""OpenAI's preference pairs: an `input` with `messages` and `tools`, a `preferred_output` and a non-preferred one."""

from collections.abc import Mapping
from typing import Any

from steelyard.data.formats.preference import Preference
from steelyard.data.meaning import Meaning
from steelyard.data.rows.fields import Fields
from steelyard.data.rows.values import unpacked


class OpenAIPreference(Preference):
    order = 25  # By now, `resolve_spellings` has renamed the two outputs to chosen and rejected.

    def matches(self, fields: Fields) -> bool:
        if not super().matches(fields):
            return False
        request = unpacked(fields.get("input"))
        return isinstance(request, Mapping) and "messages" in request

    def meanings(self, fields: Fields, prompt: Any = None) -> list[Meaning]:
        request = dict(unpacked(fields.take("input")))
        fields.put("prompt", request.pop("messages"))
        for name, value in request.items():
            fields.put(name, value)
        return super().meanings(fields)


FORMAT = OpenAIPreference

"""A row's fields, found by their plain names."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from steelyard.data.rows import plain_name

SHAPE_FIELDS = (
    *("input_ids", "pieces", "chosen", "rejected", "messages", "conversations"),
    *("prompt", "completion", "instruction", "output", "text"),
)


class Fields:
    """The fields of a row, a message or a piece. Whoever uses one takes it, so `rest` holds those that nothing used."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.rest = dict(fields)
        self._keys = _keys_by_name(tuple(fields))

    def key(self, name: str) -> str:
        """The field's name as the user spelt it."""
        return self._keys.get(name, name)

    def get(self, name: str) -> Any:
        return self.rest.get(self._keys.get(name, name))

    def take(self, name: str) -> Any:
        return self.rest.pop(self._keys.get(name, name), None)

    def put(self, name: str, value: Any) -> None:
        self._keys = self._keys | {name: self.key(name)}
        self.rest[self._keys[name]] = value

    def alias(self, name: str, other: str) -> None:
        """Makes `name` find the field `other`."""
        self._keys = self._keys | {name: self.key(other)}

    def knows(self, name: str) -> bool:
        return name in self._keys

    def has(self, *names: str) -> bool:
        """Whether any of them is there and not null."""
        return self.first(*names) is not None

    def first(self, *names: str) -> str | None:
        for name in names:
            if name in self._keys and self.rest.get(self._keys[name]) is not None:
                return name
        return None


@lru_cache(maxsize=256)
def _keys_by_name(keys: tuple[str, ...]) -> dict[str, str]:
    return {plain_name(key): key for key in keys} | {key: key for key in keys}

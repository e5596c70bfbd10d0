"""Lines of JSON that any parser reads."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any


def json_line(record: Mapping[str, Any]) -> str:
    """JSON has no infinity and no NaN, so they become null. Objects that it does not know become text."""
    line = json.dumps(_plain(record), ensure_ascii=False)
    return line.encode(errors="backslashreplace").decode() + "\n"


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The whole lines of a file that Steelyard wrote, if it is there. A kill may have left half of one."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for text in file:
            try:
                line = json.loads(text)
            except (ValueError, RecursionError):
                continue
            if isinstance(line, dict):
                yield line


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return _plain(value.tolist()) if hasattr(value, "tolist") else str(value)

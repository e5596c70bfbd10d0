"""Compares generated tool calls with the calls that the row's own turn makes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

TOOL_CALL_NAMES = ("tool_name_acc", "tool_call_acc")

Calls = Sequence[Mapping[str, Any]]  # in OpenAI's form


def row_tool_calls(predicted: Calls, gold: Calls) -> dict[str, float]:
    """Scores whether exactly the right functions were called, and whether also with the right arguments.

    The order of the calls does not count.
    """
    actual = sorted(map(_comparable, predicted))
    expected = sorted(map(_comparable, gold))
    same_names = [name for name, _ in actual] == [name for name, _ in expected]
    return {"tool_name_acc": float(same_names), "tool_call_acc": float(actual == expected)}


def _comparable(call: Mapping[str, Any]) -> tuple[str, str]:
    """Returns the name, and the arguments as JSON in which the keys are sorted and 2.0 is 2."""
    function = call.get("function") or call
    arguments = json.loads(json.dumps(function.get("arguments") or {}, default=str), parse_float=_number)
    return str(function.get("name")), json.dumps(arguments, sort_keys=True)


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number

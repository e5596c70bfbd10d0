"""Puts tool results in the order of their calls.

Most templates print no ids, so only a result's position tells the model which call it answers.
"""

from collections.abc import Mapping, Sequence
from typing import Any

RESULT_ID_KEYS = ("tool_call_id", "tool_use_id", "call_id", "id")


def call_order(calls: Sequence[Mapping[str, Any]], results: Sequence[Mapping[str, Any]]) -> list[int]:
    """Returns the indices of the results, in the order of the calls that they answer.

    A result answers the first unanswered call with its id. Failing that, it answers the first unanswered call of the
    function that it names, and failing that, any unanswered call. Results that are left over go last.
    """
    places: dict[int, int] = {}  # maps a result's index to its call's index
    free = list(range(len(calls)))

    def take(result: int, candidates: list[int]) -> None:
        call = next((call for call in candidates if call in free), None)
        if call is not None and result not in places:
            places[result] = call
            free.remove(call)

    call_ids = [_id_in(call) for call in calls]
    for index, result in enumerate(results):
        result_id = _id_in(result)
        with_id = [call for call, call_id in enumerate(call_ids) if call_id == result_id]
        if result_id is not None and with_id:
            take(index, with_id)
            places.setdefault(index, with_id[-1])  # a call may have several results
    for index, result in enumerate(results):
        take(index, [call for call in free if calls[call]["function"]["name"] == result.get("name")])
    for index in range(len(results)):
        take(index, free)
    return sorted(range(len(results)), key=lambda index: places.get(index, len(calls)))


def _id_in(fields: Mapping[str, Any]) -> str | None:
    return next((str(fields[key]) for key in RESULT_ID_KEYS if fields.get(key)), None)

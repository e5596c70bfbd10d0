"""Cuts a chat that is too long at the borders of its turns. Each window keeps the system prompt and the tools."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from itertools import takewhile

from steelyard.data.chat.messages import SYSTEM_ROLES, Conversation, Message, as_context
from steelyard.data.rows.fields import RowWarnings
from steelyard.data.weights.pieces import slice_pieces

_MOST_CHARACTERS_PER_TOKEN, _LENGTHS_TRIED = 32, 128


def has_borders(chat: Conversation) -> bool:
    """Whether there is more to a chat than one question and its answer."""
    return len(chat.messages) > 2 or bool(chat.tools)


def windows(
    chat: Conversation,
    length_of: Callable[[Conversation], int],
    limit: int,
    warnings: RowWarnings,
    lengths_of: Callable[[Conversation], Iterable[tuple[int, int]]] | None = None,
) -> list[Conversation]:
    """Returns chats that together train each turn once. One is still too long if its turn cannot be made to fit.

    Args:
        length_of: Counts the tokens of a chat's last turn and its context.
        lengths_of: Yields the index and that count for a chat's trained turns. It may leave out a turn that is no
            longer than the next one that it yields, which spares a rendering of the window for each turn.
    """
    messages, turns = chat.messages, chat.trained_turns
    system = list(takewhile(lambda message: message.role in SYSTEM_ROLES, messages))

    def window(start: int, first_trained: int, last: int) -> Conversation:
        # An agent's steps make no sense without the request that they serve.
        requests = [i for i in range(start) if messages[i].role == "user" and messages[start].role != "user"]
        kept = [m for i, m in enumerate(messages[:start]) if m.role in SYSTEM_ROLES or i in requests[-1:]]
        context = as_context([*kept, *messages[start:first_trained]])
        return chat.with_messages(context + messages[first_trained : last + 1])

    @cache
    def length(start: int, turn: int) -> int:
        return length_of(window(start, turn, turn))

    def starts_before(turn: int) -> list[int]:
        later = (index for index in range(len(system) + 1, turn) if messages[index].role in ("user", "assistant"))
        return [len(system), *later]

    def earliest(starts: list[int], turn: int, room: float) -> int | None:
        found = bisect_left(starts, True, key=lambda start: length(start, turn) <= room)
        return starts[found] if found < len(starts) else None

    def start_for(turn: int) -> int | None:
        """Keeps as much context as leaves room for the turns to come: for all of them, or else for half a window."""
        starts = starts_before(turn)
        if (least := length(starts[-1], turn)) > limit:
            return None
        start = earliest(starts, turns[-1], limit) if length(starts[-1], turns[-1]) <= limit else None
        if start is None or length(start, turn) > limit:
            start = earliest(starts, turn, (least + limit) / 2 if result else limit)
        return start

    def lengths_after(start: int, first: int) -> Iterable[tuple[int, int]]:
        if lengths_of is None:
            return ((turn, length(start, turn)) for turn in turns if turn > first)
        rest = window(start, first, turns[-1])
        shift = turns[-1] + 1 - len(rest.messages)
        return ((index + shift, tokens) for index, tokens in lengths_of(rest))

    def last_that_fits(start: int, first: int) -> int:
        """Returns the turn before the first that is too long for the window."""
        last = first
        if first == turns[-1]:
            return last
        for measured, tokens in lengths_after(start, first):
            if tokens > limit:
                skipped = [turn for turn in turns if last < turn < measured]
                fitting = bisect_left(skipped, True, key=lambda turn: length(start, turn) > limit)
                return [last, *skipped][fitting]
            last = measured
        return last

    result: list[Conversation] = []
    done = -1
    for turn in turns:
        if turn <= done:
            continue
        if (start := start_for(turn)) is not None:
            done = last_that_fits(start, turn)
            result.append(window(start, turn, done))
        else:
            least = window(starts_before(turn)[-1], turn, turn)
            candidates = (_shortened(each, length_of, limit, warnings) for each in (least, window(turn, turn, turn)))
            result.append(next(filter(None, candidates), least))
    return result


def _shortened(
    chat: Conversation, length_of: Callable[[Conversation], int], limit: int, warnings: RowWarnings
) -> Conversation | None:
    """Shortens the longest messages before the last, about as little as makes the chat fit. None if nothing does."""
    *context, reply = chat.messages

    def capped(characters: int) -> Conversation:
        return chat.with_messages([*(_capped(message, characters) for message in context), reply])

    longest = min(max(len(message.text) for message in chat.messages), _MOST_CHARACTERS_PER_TOKEN * limit)
    caps = [*range(1, longest, longest // _LENGTHS_TRIED + 1), longest]
    fitting = bisect_left(caps, True, key=lambda cap: length_of(capped(cap)) > limit)
    if not fitting:
        return None
    warnings.add(
        "A turn is too long for max_length with just the messages before it, so those are shortened. A tool's loses "
        "its end, and others their start."
    )
    return capped(caps[fitting - 1])


def _capped(message: Message, characters: int) -> Message:
    length = len(message.text)
    if message.role in SYSTEM_ROLES or length <= characters:
        return message
    start = 0 if message.role == "tool" else length - characters  # a question tends to stand at the end
    return replace(message, pieces=slice_pieces(message.pieces, start, start + characters))

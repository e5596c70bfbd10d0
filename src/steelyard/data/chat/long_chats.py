"""Cuts a long chat into segments at the borders of its turns. Each segment keeps the system prompt and the tools."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import takewhile

from steelyard.data.chat.messages import SYSTEM_ROLES, Conversation, Message, as_context
from steelyard.data.rows.fields import RowWarnings
from steelyard.data.weights.pieces import slice_pieces

# These limit the search for the length to which messages are shortened.
_MOST_CHARACTERS_PER_TOKEN = 32
_LENGTHS_TRIED = 128

LengthOf = Callable[[Conversation], int]
LengthsOf = Callable[[Conversation], Iterable[tuple[int, int]]]


def has_borders(chat: Conversation) -> bool:
    """Whether there is more to a chat than one question and its answer."""
    return len(chat.messages) > 2 or bool(chat.tools)


def cut_into_segments(
    chat: Conversation, length_of: LengthOf, limit: int, warnings: RowWarnings, lengths_of: LengthsOf | None = None
) -> list[Conversation]:
    """Returns shorter chats that together train each turn once.

    A segment is still over `limit` if its turn cannot be made to fit.

    Args:
        length_of: Counts the tokens of a chat's last turn and its context.
        lengths_of: Yields the index and that count for a chat's trained turns. It may skip a turn that is no longer
            than the next one that it yields. This saves rendering the segment again for every turn.
    """
    cutter = _Cutter(chat, length_of, lengths_of, limit)
    segments: list[Conversation] = []
    last_covered = -1
    for turn in chat.trained_turns:
        if turn <= last_covered:
            continue
        start = cutter.start_for(turn, is_first_segment=not segments)
        if start is None:
            segments.append(cutter.with_shortened_context(turn, warnings))
        else:
            last_covered = cutter.last_that_fits(start, turn)
            segments.append(cutter.segment(start, turn, last_covered))
    return segments


class _Cutter:
    """Builds and measures the possible segments of one chat. Starts and turns are indices of its messages."""

    def __init__(self, chat: Conversation, length_of: LengthOf, lengths_of: LengthsOf | None, limit: int) -> None:
        self._chat = chat
        self._turns = chat.trained_turns
        self._length_of = length_of
        self._lengths_of = lengths_of
        self._limit = limit
        self._lengths: dict[tuple[int, int], int] = {}
        self._num_system = len(list(takewhile(lambda message: message.role in SYSTEM_ROLES, chat.messages)))

    def segment(self, start: int, first_trained: int, last: int) -> Conversation:
        """Returns the messages from `start` through `last`, after the earlier messages that every segment needs."""
        messages = self._chat.messages
        request = None
        if messages[start].role != "user":  # an agent's steps make no sense without the request that they serve
            request = next((index for index in reversed(range(start)) if messages[index].role == "user"), None)
        kept = [messages[index] for index in range(start) if messages[index].role in SYSTEM_ROLES or index == request]
        context = as_context([*kept, *messages[start:first_trained]])
        return self._chat.with_messages(context + messages[first_trained : last + 1])

    def start_for(self, turn: int, *, is_first_segment: bool) -> int | None:
        """Chooses where the segment that trains `turn` starts. Returns None if even the least context is too long.

        It keeps as much context as still leaves room for all the remaining turns. If they cannot all fit, context
        fills half of the spare room, or all of it in the first segment.
        """
        starts = self._starts_before(turn)
        shortest = self._length(starts[-1], turn)
        if shortest > self._limit:
            return None
        final_turn = self._turns[-1]
        if self._length(starts[-1], final_turn) <= self._limit:
            start = self._earliest_start(starts, final_turn, self._limit)
            if start is not None and self._length(start, turn) <= self._limit:
                return start
        room = self._limit if is_first_segment else (shortest + self._limit) / 2
        return self._earliest_start(starts, turn, room)

    def last_that_fits(self, start: int, first: int) -> int:
        """Returns the last trained turn before the first one that is too long for the segment."""
        last = first
        if first == self._turns[-1]:
            return last
        for measured, num_tokens in self._lengths_after(start, first):
            if num_tokens > self._limit:
                skipped = [turn for turn in self._turns if last < turn < measured]
                num_fitting = bisect_left(skipped, True, key=lambda turn: self._length(start, turn) > self._limit)
                return [last, *skipped][num_fitting]
            last = measured
        return last

    def with_shortened_context(self, turn: int, warnings: RowWarnings) -> Conversation:
        """Makes a segment for one turn, by shortening the messages just before it or else by dropping them."""
        with_exchange = self.segment(self._starts_before(turn)[-1], turn, turn)
        without_exchange = self.segment(turn, turn, turn)
        for segment in (with_exchange, without_exchange):
            if shortened := _shortened(segment, self._length_of, self._limit, warnings):
                return shortened
        return with_exchange

    def _length(self, start: int, turn: int) -> int:
        if (start, turn) not in self._lengths:
            self._lengths[start, turn] = self._length_of(self.segment(start, turn, turn))
        return self._lengths[start, turn]

    def _starts_before(self, turn: int) -> list[int]:
        messages = self._chat.messages
        later = [index for index in range(self._num_system + 1, turn) if messages[index].role in ("user", "assistant")]
        return [self._num_system, *later]

    def _earliest_start(self, starts: list[int], turn: int, room: float) -> int | None:
        found = bisect_left(starts, True, key=lambda start: self._length(start, turn) <= room)
        return starts[found] if found < len(starts) else None

    def _lengths_after(self, start: int, first: int) -> Iterable[tuple[int, int]]:
        if self._lengths_of is None:
            return ((turn, self._length(start, turn)) for turn in self._turns if turn > first)
        rest = self.segment(start, first, self._turns[-1])
        num_dropped = self._turns[-1] + 1 - len(rest.messages)
        return ((index + num_dropped, num_tokens) for index, num_tokens in self._lengths_of(rest))


def _shortened(chat: Conversation, length_of: LengthOf, limit: int, warnings: RowWarnings) -> Conversation | None:
    """Shortens the longest messages before the last one until the chat fits. Returns None if it never does."""
    *context, reply = chat.messages

    def capped(characters: int) -> Conversation:
        return chat.with_messages([*(_capped(message, characters) for message in context), reply])

    longest = min(max(len(message.text) for message in chat.messages), _MOST_CHARACTERS_PER_TOKEN * limit)
    caps = [*range(1, longest, longest // _LENGTHS_TRIED + 1), longest]
    num_fitting = bisect_left(caps, True, key=lambda cap: length_of(capped(cap)) > limit)
    if not num_fitting:
        return None
    warnings.add(
        "A turn does not fit max_length even with only the messages just before it, so those are shortened. A tool's "
        "result is cut at its end, and any other message at its start."
    )
    return capped(caps[num_fitting - 1])


def _capped(message: Message, characters: int) -> Message:
    length = len(message.text)
    if message.role in SYSTEM_ROLES or length <= characters:
        return message
    start = 0 if message.role == "tool" else length - characters  # a question usually comes at a message's end
    return replace(message, pieces=slice_pieces(message.pieces, start, start + characters))

"""Joins the renderings of a chat's turns into branches, in time that is proportional to the branches' length.

Rendering the whole history for each turn would take quadratic time. So once a branch has several turns, the next turns
are rendered in excerpts. An excerpt is a short chat: the system prompt, the user's latest message and a few turns.

Consecutive turns that were rendered in this way are called a stretch. To check a stretch, its last turn is also
rendered after the whole history. The stretch is kept only if that rendering has the same text in the same place.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from steelyard.data.chat.messages import SYSTEM_ROLES, Conversation, Message, as_context
from steelyard.data.chat.sentinels import INLINE_REASONING
from steelyard.data.chat.turns import SHORT_HISTORY
from steelyard.data.rows.fields import RowError, RowWarnings
from steelyard.data.weights.pieces import Piece, slice_pieces, text_of

# Renders a chat that ends with a trained turn. Messages before the given index have no weight.
LastTurn = Callable[[Conversation, RowWarnings, int], list[Piece]]

_TURNS_IN_EXCERPT = 4


class _HeldWarnings(RowWarnings):
    """Holds back an excerpt's warnings until the excerpt is known to be right."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def add(self, message: str) -> None:
        self.messages.append(message)


class _Step(NamedTuple):
    """What one turn adds to its branch, according to an excerpt."""

    pieces: list[Piece]
    warnings: list[str]


class TurnByTurn:
    """Builds the branches of one chat.

    Attributes:
        branches: The branches so far. The last piece of each is what the template writes after its last turn.
        first: The index of the first message that is in no branch yet.
    """

    def __init__(self, chat: Conversation, last_turn: LastTurn, warnings: RowWarnings, *, use_excerpts: bool) -> None:
        self.branches: list[list[Piece]] = []
        self.first = 0
        self._chat = chat
        self._turns = chat.trained_turns
        self._last_turn = last_turn
        self._warnings = warnings
        self._use_excerpts = use_excerpts
        self._branch_text = ""  # the text of the last branch, without its last piece
        # This doubles with each stretch that passes its check, so that all the checks together take linear time.
        self._max_stretch = 0
        self._checked_shapes: set[tuple[object, ...]] = set()  # of this branch's turns; see `_shape`

    def add_turns(self) -> Iterator[tuple[int, list[Piece]]]:
        """Adds the trained turns. Yields the index and rendering of each turn that is rendered after its whole history.

        Any other turn, with its context, is a prefix of the next rendering that is yielded.
        """
        number = 0
        while number < len(self._turns):
            steps = self._stretch(number)
            if len(steps) > 1:
                pieces = self._add_stretch(number, steps)
                if pieces is None:
                    self._max_stretch = len(steps) // 2
                    continue
                number += len(steps)
            else:
                pieces = self._add_turn(self._turns[number])
                number += 1
            if pieces is not None:
                turn = self._turns[number - 1]
                if self._use_excerpts:
                    self._checked_shapes.add(self._shape(number - 1))
                self.first = turn + 1
                yield turn, pieces

    def add(self, pieces: list[Piece]) -> None:
        """Extends the last branch if the rendering begins with that branch's text. Otherwise starts a new branch."""
        added = _added(pieces, self._branch_text)
        if self.branches and added is not None:
            self._extend(added, pieces)
            self._max_stretch += 1
            return
        self._max_stretch = 0
        self._checked_shapes.clear()
        if self.branches:
            if not any(piece.weight for piece in pieces):
                return
            self.branches[-1][-1] = self.branches[-1][-1]._replace(weight=0.0)  # the next branch has it too
        self.branches.append(list(pieces))
        self._branch_text = text_of(pieces[:-1])

    def as_far_as(self, stop: int, first: int) -> Conversation:
        """Returns the messages before `stop`. Those before `first` become context."""
        messages = self._chat.messages
        return self._chat.with_messages(as_context(messages[:first]) + messages[first:stop])

    def _extend(self, added: list[Piece], rendering: list[Piece]) -> None:
        self._branch_text += text_of(added)
        ending = rendering[-1]._replace(text=text_of(rendering)[len(self._branch_text) :])
        self.branches[-1][-1:] = [*added, ending]

    def _add_turn(self, turn: int) -> list[Piece] | None:
        try:
            pieces = self._last_turn(self.as_far_as(turn + 1, self.first), self._warnings, self.first)
        except RowError:
            if turn == self._turns[-1]:
                raise
            self._max_stretch = 0
            return None  # the template refuses a chat that ends here, so the next rendering trains this turn
        self.add(pieces)
        return pieces

    def _add_stretch(self, number: int, steps: list[_Step]) -> list[Piece] | None:
        """Checks a stretch that starts at the `number`th trained turn, and adds it if it is right.

        Returns the rendering of its last turn after the whole history, or None if the check fails.
        """
        last = number + len(steps) - 1
        first = self._turns[last - 1] + 1
        held = _HeldWarnings()
        try:
            pieces = self._last_turn(self.as_far_as(self._turns[last] + 1, first), held, first)
        except RowError:
            return None
        between = [piece for step in steps[:-1] for piece in step.pieces]
        if _added(pieces, self._branch_text + text_of(between)) != steps[-1].pieces:
            return None
        self._extend(between + steps[-1].pieces, pieces)
        self._max_stretch += len(steps)
        for warnings in (*(step.warnings for step in steps[:-1]), held.messages):
            for warning in warnings:
                self._warnings.add(warning)
        return pieces

    def _stretch(self, number: int) -> list[_Step]:
        """Renders turns in excerpts, from the `number`th trained one, for as long as each continues the one before."""
        if not self._use_excerpts or self._max_stretch < _TURNS_IN_EXCERPT or self.first < SHORT_HISTORY:
            return []
        stop = min(number + self._max_stretch, len(self._turns))
        # A template may treat each shape of turn differently. Only a stretch's last turn is checked, so a turn with a
        # new shape has to end the stretch.
        for candidate in range(number, stop):
            if self._shape(candidate) not in self._checked_shapes:
                stop = candidate + 1
                break
        steps: list[_Step] = []
        if stop - number < 2:
            return steps
        for start in range(number, stop, _TURNS_IN_EXCERPT):
            turns = self._turns[start : min(start + _TURNS_IN_EXCERPT, stop)]
            found = self._steps_in_excerpt(self._turns[start - 1], turns)
            steps += found
            if len(found) < len(turns):
                break
        return steps

    def _steps_in_excerpt(self, previous: int, turns: list[int]) -> list[_Step]:
        """Returns the steps of the turns that follow turn `previous`, up to the first that would start a branch."""
        messages = self._chat.messages
        context = self._context_for(previous)
        steps = []
        with suppress(RowError):
            excerpt = self._chat.with_messages([*context, messages[previous]])
            done = text_of(self._last_turn(excerpt, RowWarnings(), len(context))[:-1])
            for turn in turns:
                context = as_context(excerpt.messages)
                excerpt = self._chat.with_messages(context + messages[previous + 1 : turn + 1])
                held = _HeldWarnings()
                added = _added(self._last_turn(excerpt, held, len(context)), done)
                if added is None:
                    break
                steps.append(_Step(added, held.messages))
                done += text_of(added)
                previous = turn
        return steps

    def _context_for(self, turn: int) -> list[Message]:
        """Returns an excerpt's context: the system prompt, the user's latest message, and the exchange before `turn`.

        The exchange is included because some templates render a chat's first tool result differently from the others.
        """
        messages = self._chat.messages
        start = next((index for index in reversed(range(turn)) if messages[index].role == "assistant"), turn)
        context = list(takewhile(lambda message: message.role in SYSTEM_ROLES, messages))
        if count := bisect_left(self._requests, start):
            context.append(messages[self._requests[count - 1]])
        return as_context(context + messages[start:turn])

    @cached_property
    def _requests(self) -> list[int]:
        return [index for index, message in enumerate(self._chat.messages) if message.role == "user"]

    def _shape(self, number: int) -> tuple[object, ...]:
        """Describes the parts of the `number`th trained turn, and the messages since the previous trained turn."""
        start = self._turns[number - 1] + 1 if number else 0
        *before, reply = self._chat.messages[start : self._turns[number] + 1]
        roles = frozenset((message.role, bool(message.weight)) for message in before)
        has_reasoning = any(reply.reasoning.values()) or INLINE_REASONING.match(reply.text) is not None
        return roles, has_reasoning, bool(reply.text.strip()), min(len(reply.calls), 2)


def _added(rendering: list[Piece], done: str) -> list[Piece] | None:
    """Returns a rendering's pieces after the prefix `done`, except the last. Returns None if it starts otherwise."""
    text = text_of(rendering)
    if not text.startswith(done):
        return None
    return slice_pieces(rendering[:-1], len(done), len(text))

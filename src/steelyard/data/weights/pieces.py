"""An example before it is tokenised: text in weighted pieces."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TYPE_CHECKING, Literal, NamedTuple

from steelyard.example import Example

if TYPE_CHECKING:
    from steelyard.data.chat.messages import Conversation

ANY_ANSWER = "the"  # stands in for an answer, to see what training would put before it


class Piece(NamedTuple):
    text: str
    weight: float
    # `syntax` is what a chat template writes inside a turn. Like a prompt, it is never negated.
    # An `end` is a chat turn's end marker, which follows the piece before it.
    role: Literal["text", "prompt", "syntax", "end"] = "text"
    earlier: bool = False  # it is in a turn that is trained, but comes before the row's answer


@dataclass(slots=True)
class TextExample:
    pieces: list[Piece]
    chat: bool = False  # then the text holds its own special tokens
    rejected: bool = False  # it is the second of a preference pair, and is negated
    has_earlier_replies: bool = False  # a mark that the row is bad is then about its last reply
    tokenized: Example | None = None  # instead of pieces, where the user has tokenised the row
    source: str | None = None  # for an encoder-decoder; the pieces are then its target
    source_inputs: dict[str, list[int]] = field(default_factory=dict)
    conversation: "Conversation | None" = None  # what a chat was rendered from
    earlier_branches: list[list[Piece]] = field(default_factory=list)  # of a chat; `pieces` is its last
    cut_at_turns: bool = False  # it was too long

    @property
    def branches(self) -> "list[TextExample]":
        """An example for each of a chat's branches. Any other example is its only branch."""
        if not self.earlier_branches:
            return [self]
        return [replace(self, pieces=pieces, earlier_branches=[]) for pieces in (*self.earlier_branches, self.pieces)]

    @property
    def text(self) -> str:
        return text_of(self.pieces)

    @property
    def prompt(self) -> str:
        """The text before the first that is trained as an answer."""
        if self.source is not None:
            return self.source
        return text_of(self.pieces[: answer_index(self.pieces)]).rstrip()


def syntax_piece(text: str, weight: float) -> Piece:
    """Makes a piece of what a template writes inside a turn. Mere space counts as part of the text."""
    return Piece(text, max(weight, 0.0), "syntax") if text.strip() else Piece(text, weight)


def text_of(pieces: Sequence[Piece]) -> str:
    return "".join(piece.text for piece in pieces)


def answer_index(pieces: Sequence[Piece]) -> int:
    """Finds the piece with which the first answer begins. A negative turn begins with its syntax, like any other."""
    first = next((i for i, piece in enumerate(pieces) if piece.weight and piece.role != "prompt"), len(pieces))
    if first == len(pieces):
        return first
    for index in reversed(range(first)):
        if pieces[index].role == "prompt":
            break
        if pieces[index].role == "syntax":
            first = index
    return first


def split_at_answer(pieces: Sequence[Piece]) -> tuple[list[Piece], list[Piece]]:
    """Splits a row before its last answer. Without a marked prompt, the answer starts at the first weight."""
    pieces = list(pieces)
    while len(pieces) > 1 and pieces[-1].role == "prompt":  # what a template writes after the last turn
        pieces.pop()
    start = next((index for index, piece in enumerate(pieces) if piece.weight), len(pieces))
    for index, piece in enumerate(pieces):
        if piece.role == "prompt":
            start = index + 1
    return pieces[:start], pieces[start:]


def slice_pieces(pieces: Sequence[Piece], start: int, stop: int) -> list[Piece]:
    """Returns the pieces of `text[start:stop]`."""
    parts, offset = [], 0
    for piece in pieces:
        if part := piece.text[max(start - offset, 0) : max(stop - offset, 0)]:
            parts.append(piece._replace(text=part))
        offset += len(piece.text)
    return parts


def end_weight(pieces: Sequence[Piece]) -> float:
    """Returns the weight of an EOS or an end marker after `pieces`. Stopping after bad text is not itself bad."""
    for piece in reversed(pieces):
        if piece.text.strip():
            return max(piece.weight, 0.0)
    return 0.0


def as_chosen(pieces: Sequence[Piece]) -> list[Piece]:
    """Returns a rejected answer as if it were chosen: positive, with its turns' syntax and end markers."""
    result = []
    for _, grouped in groupby(pieces, key=lambda piece: piece.role == "prompt"):
        turn = [piece._replace(weight=abs(piece.weight)) for piece in grouped]
        weight = end_weight([piece for piece in turn if piece.role == "text"])
        result += [piece._replace(weight=weight) if piece.role in ("syntax", "end") else piece for piece in turn]
    return result

"""Text in weighted pieces."""

from collections.abc import Sequence
from itertools import groupby
from typing import Literal, NamedTuple

ANY_ANSWER = "the"  # a placeholder answer, for finding out what training would put before an answer


class Piece(NamedTuple):
    text: str
    weight: float
    # A `prompt` is never negated. `syntax` is what a chat template writes inside a turn, and `end` is its end marker.
    role: Literal["text", "prompt", "syntax", "end"] = "text"
    earlier: bool = False  # the piece is in a turn that is trained, but comes before the row's answer
    name: str = ""  # an evaluation reports a separate loss for each name

    @property
    def is_answer(self) -> bool:
        return self.role != "prompt" and not self.earlier


def syntax_piece(text: str, weight: float) -> Piece:
    """Makes a piece of what a template writes inside a turn. If that is only whitespace, it counts as text."""
    return Piece(text, weight, "syntax" if text.strip() else "text")


def named(pieces: Sequence[Piece], name: str) -> list[Piece]:
    """Names the pieces that the user has not named."""
    return [piece if piece.name else piece._replace(name=name) for piece in pieces]


def text_of(pieces: Sequence[Piece]) -> str:
    return "".join([piece.text for piece in pieces])


def split_at_answer(pieces: Sequence[Piece]) -> tuple[list[Piece], list[Piece]]:
    """Splits a rendering before its last turn. If no piece is a prompt, the turn starts at the first weight."""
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
    parts = []
    offset = 0
    for piece in pieces:
        part = piece.text[max(start - offset, 0) : max(stop - offset, 0)]
        if part:
            parts.append(Piece(part, *piece[1:]))
        offset += len(piece.text)
    return parts


def end_weight(turn: Sequence[Piece]) -> float:
    """Returns the weight of the EOS or the end marker after a turn. It is negative only if the whole turn is bad."""
    weight = next((piece.weight for piece in reversed(turn) if piece.text.strip()), 0.0)
    return 0.0 if weight < 0 and _has_good_text(turn) else weight


def with_turn_weights(pieces: Sequence[Piece]) -> list[Piece]:
    """Sets the weights of a chat's syntax and end markers. Call it once the weights of the text are final."""
    result: list[Piece] = []
    for _, grouped in groupby(pieces, key=lambda piece: piece.role == "prompt"):
        turn = list(grouped)
        for index, piece in enumerate(turn):
            if piece.role == "end":
                turn[index] = Piece(piece.text, end_weight(turn[:index]), *piece[2:])
            elif piece.role == "syntax" and piece.weight < 0 and _has_good_text(turn):
                turn[index] = piece._replace(weight=0.0)
        result += turn
    return result


def _has_good_text(turn: Sequence[Piece]) -> bool:
    return any(piece.weight > 0 and piece.role == "text" for piece in turn)

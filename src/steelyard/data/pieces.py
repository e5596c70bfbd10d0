"""Text in weighted pieces, and how weights combine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from steelyard.data.rows import RowError, as_text, as_weight, shown
from steelyard.errors import did_you_mean


class Piece(NamedTuple):
    text: str
    weight: float
    # A prompt is never negated. An `end` is a chat turn's end marker, which follows the piece before it.
    role: Literal["text", "prompt", "end"] = "text"


@dataclass(slots=True)
class Draft:
    """One example before it is tokenised."""

    pieces: list[Piece]
    chat: bool = False  # then the text holds its own special tokens
    rejected: bool = False  # the whole answer was negated
    meta: dict[str, Any] = field(default_factory=dict)

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    @property
    def prompt(self) -> str:
        """The text before the first that is trained as an answer."""
        texts = []
        for piece in self.pieces:
            if piece.weight and piece.role != "prompt":
                break
            texts.append(piece.text)
        return "".join(texts).rstrip()


def parse_pieces(value: Any, name: str) -> list[Piece]:
    """Pieces from `{"text", "weight"}` objects, `[text, weight]` pairs or strings. The default weight is 1."""
    if not isinstance(value, list | tuple):
        raise RowError(f'{name} is {shown(value)}. Give a list such as [{{"text": "...", "weight": 1}}].')
    return [_parse_piece(item, f"{name}[{index}]") for index, item in enumerate(value)]


def _parse_piece(item: Any, name: str) -> Piece:
    if isinstance(item, str):
        item = {"text": item}
    elif isinstance(item, list | tuple) and len(item) == 2:
        item = {"text": item[0], "weight": item[1]}
    elif not isinstance(item, Mapping):
        raise RowError(f'{name} is {shown(item)}. Give an object such as {{"text": "...", "weight": 1}}.')
    if item.get("type") not in (None, "text"):
        raise RowError(
            f"{name} has the type {shown(item['type'])}. Only text can be trained; remove the part."
        )
    for key, value in item.items():
        if (
            key not in ("text", "weight")
            and value is not None
            and (hint := did_you_mean(str(key).lower(), ("text", "weight")))
        ):
            raise RowError(f"{name} has the unknown field {shown(key)}.{hint}")
    return Piece(as_text(item.get("text"), f"{name}.text"), as_weight(item.get("weight"), f"{name}.weight"))


def scaled(pieces: Sequence[Piece], factor: float) -> list[Piece]:
    """Applies the weight of a row or a message.

    A negative factor never makes anything positive: where spans are already marked negative, they stay so
    and the rest becomes context.
    """
    if factor >= 0:
        return [piece._replace(weight=piece.weight * factor) for piece in pieces]
    marked = any(piece.weight < 0 for piece in pieces)

    def negated(piece: Piece) -> float:
        if piece.role == "prompt":
            return 0.0
        return (min(piece.weight, 0.0) * -factor if marked else piece.weight * factor) or 0.0

    return [piece._replace(weight=negated(piece)) for piece in pieces]


def end_weight(pieces: Sequence[Piece]) -> float:
    """The weight of an end marker after `pieces`: stopping after bad text is not itself bad."""
    last = next((piece for piece in reversed(pieces) if piece.text.strip()), None)
    return max(last.weight, 0.0) if last else 0.0

"""Keeps the EOS as text where a prompt or a completion quotes it, so that the model does not learn to stop there."""

import re
from collections.abc import Iterator
from itertools import groupby

from steelyard.data.chat.markers import MarkerEscaper, has_escapes
from steelyard.data.rows.fields import RowError
from steelyard.data.weights.pieces import Piece, text_of
from steelyard.logging import refuse_unless_resuming

QUOTED_EOS = (
    "A prompt or an answer quotes the EOS, which stays text. To make it the special token, set allow_turn_markers."
)
# A prompt may be a chat that the user has written out. There the EOS is followed by the next turn's header.
_NEXT_HEADER = re.compile(r"\s*(?:[<\[#]|[A-Z]\w*:)")


def with_eos_as_text(pieces: list[Piece], eos: str, can_escape: bool) -> tuple[list[Piece], int]:
    """Escapes each quoted EOS, and counts them."""
    text = text_of(pieces)
    places = list(_quotations(pieces, eos))
    stand_in = MarkerEscaper([eos])(eos)[0]
    if places and (not can_escape or stand_in == eos[0] or has_escapes(text)):
        problem = "it quotes the EOS, which cannot be kept as text here."
        refuse_unless_resuming(RowError(f"{problem} Remove it, or set allow_turn_markers."))
        return pieces, 0
    characters = list(text)
    for place in places:
        characters[place] = stand_in
    text = "".join(characters)
    escaped = []
    start = 0
    for piece in pieces:
        stop = start + len(piece.text)
        escaped.append(piece._replace(text=text[start:stop]))
        start = stop
    return escaped, len(places)


def _quotations(pieces: list[Piece], eos: str) -> Iterator[int]:
    """Yields the index of each quoted EOS in the text.

    An EOS is not a quote if it is at either end of a prompt or an answer, is a whole piece, or ends a prompt's turn.
    """
    offset = 0
    runs = groupby(pieces, key=lambda piece: (piece.is_answer and piece.weight != 0, piece.text.strip() == eos))
    for (is_trained, _), run in runs:
        part = text_of(list(run))
        start = len(part) - len(part.lstrip())
        stop = len(part.rstrip())
        for match in re.finditer(re.escape(eos), part):
            ends_turn = not is_trained and _NEXT_HEADER.match(part, match.end())
            if start < match.start() and match.end() < stop and not ends_turn:
                yield offset + match.start()
        offset += len(part)

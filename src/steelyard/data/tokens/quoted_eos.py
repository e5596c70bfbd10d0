"""Keeps the EOS as text where a prompt or a completion quotes it, so that the model does not learn to stop there."""

import re
from itertools import accumulate, groupby

from steelyard.data.chat.markers import MarkerEscaper, has_escapes
from steelyard.data.weights.pieces import Piece, text_of

QUOTED_EOS = (
    "A prompt or an answer quotes the EOS, which stays text. To make it the special token, set allow_turn_markers."
)
# A prompt may be a chat that the user has written out. There the EOS is followed by the next turn's header.
_NEXT_HEADER = re.compile(r"\s*(?:[<\[#]|[A-Z]\w*:)")


def with_eos_as_text(pieces: list[Piece], eos: str) -> tuple[list[Piece], int]:
    """Escapes each quoted EOS, and counts them. One at the start or end of a prompt, an answer or a piece is meant."""
    text = text_of(pieces)
    stand_in = MarkerEscaper([eos])(eos)
    if stand_in == eos or has_escapes(text):
        return pieces, 0
    escaped, count = "", 0
    for _, run in groupby(pieces, key=lambda piece: (piece.is_answer, piece.weight == 0, piece.text.strip() == eos)):
        part = text_of(list(run))
        start = len(part) - len(part.lstrip())
        stop = len(part.rstrip())
        characters = list(part)
        for match in re.finditer(re.escape(eos), part):
            if start < match.start() and match.end() < stop and not _NEXT_HEADER.match(part, match.end()):
                characters[match.start()] = stand_in[0]
                count += 1
        escaped += "".join(characters)
    ends = accumulate(len(piece.text) for piece in pieces)
    return [p._replace(text=escaped[end - len(p.text) : end]) for p, end in zip(pieces, ends, strict=True)], count

"""Rows of `pieces`, each a text with its weight."""

from steelyard.data.formats.base import Format
from steelyard.data.meaning import Meaning
from steelyard.data.rows.fields import Fields
from steelyard.data.weights.marks import parse_pieces
from steelyard.data.weights.spans import with_spans


class Pieces(Format):
    order = 20
    fields = ("pieces",)

    def meanings(self, fields: Fields) -> list[Meaning]:
        pieces = parse_pieces(fields.take("pieces"), "pieces", self.warnings)
        return [Meaning.of_pieces(with_spans(pieces, fields.take("spans"), "spans"))]


FORMAT = Pieces

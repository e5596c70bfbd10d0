"""Rows of `pieces`, each a text with its weight."""

from steelyard.data.formats.base import Format
from steelyard.data.rows.fields import Fields
from steelyard.data.weights.marks import parse_pieces
from steelyard.data.weights.pieces import TextExample
from steelyard.data.weights.spans import with_spans


class Pieces(Format):
    order, fields = 20, ("pieces",)

    def examples(self, fields: Fields) -> list[TextExample]:
        pieces = parse_pieces(fields.take("pieces"), "pieces", self.warnings)
        return [TextExample(with_spans(pieces, fields.take("spans"), "spans"))]


FORMAT = Pieces

"""Rows of `pieces`, each a text with its weight."""

from steelyard.data.format import Format
from steelyard.data.rows import Fields
from steelyard.data.spans import with_spans
from steelyard.data.text_example import TextExample
from steelyard.data.weights import parse_pieces


class Pieces(Format):
    order, fields = 20, ("pieces",)

    def examples(self, fields: Fields) -> list[TextExample]:
        pieces = parse_pieces(fields.take("pieces"), "pieces", self.warnings)
        return [TextExample(with_spans(pieces, fields.take("spans"), "spans"))]


FORMAT = Pieces

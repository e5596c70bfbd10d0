"""Plain `text`, all of which is trained."""

from steelyard.data.formats.base import Format, Prompt, answer_pieces
from steelyard.data.rows.fields import Fields
from steelyard.data.rows.values import as_text
from steelyard.data.weights.pieces import Piece, TextExample


class Text(Format):
    order, fields = 70, ("text",)

    def examples(self, fields: Fields) -> list[TextExample]:
        return [TextExample(answer_pieces(as_text(fields.take("text"), "text"), "text", fields.take("spans")))]

    def prompt(self, fields: Fields) -> Prompt:
        return Prompt(TextExample([Piece(as_text(fields.get("text"), "text"), 0.0)]), [])


FORMAT = Text

"""Plain `text`, all of which is trained."""

from steelyard.data.format import Format, Prompt, answer_pieces
from steelyard.data.rows import Fields
from steelyard.data.text_example import Piece, TextExample
from steelyard.data.values import as_text


class Text(Format):
    order, fields = 70, ("text",)

    def examples(self, fields: Fields) -> list[TextExample]:
        return [TextExample(answer_pieces(as_text(fields.take("text"), "text"), "text", fields.take("spans")))]

    def prompt(self, fields: Fields) -> Prompt:
        return Prompt(TextExample([Piece(as_text(fields.get("text"), "text"), 0.0)]), [])


FORMAT = Text

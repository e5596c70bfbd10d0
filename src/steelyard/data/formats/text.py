"""Plain `text`, all of which is trained."""

from steelyard.data.formats.base import Format, Prompt
from steelyard.data.formats.formatter import answer_pieces
from steelyard.data.meaning import Answer, Meaning
from steelyard.data.rows.fields import Fields
from steelyard.data.rows.values import as_text
from steelyard.data.tokens.text_example import TextExample
from steelyard.data.weights.pieces import Piece


class Text(Format):
    order = 70
    fields = ("text",)

    def meanings(self, fields: Fields) -> list[Meaning]:
        text = as_text(fields.take("text"), "text")
        pieces = answer_pieces(text, "text", fields.take("spans"))
        return [Meaning([], [Answer(pieces)])]

    def prompt(self, fields: Fields) -> Prompt:
        return Prompt(TextExample([Piece(as_text(fields.get("text"), "text"), 0.0)], is_document=True), [])


FORMAT = Text

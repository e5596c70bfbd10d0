"""An example before it is tokenised: a context and one answer, as weighted text."""

from dataclasses import dataclass, field, replace

from steelyard.data.store.schema import TokenizedExample
from steelyard.data.weights.pieces import Piece, text_of


@dataclass(slots=True)
class TextExample:
    pieces: list[Piece]
    chat: bool = False  # then the text holds its own special tokens
    is_document: bool = False  # it has no prompt, so an EOS inside it separates texts
    tokenized: TokenizedExample | None = None  # instead of pieces, where the user has tokenised the row
    source: str | None = None  # for an encoder-decoder; the pieces are then its target
    source_inputs: dict[str, list[int]] = field(default_factory=dict)
    earlier_branches: list[list[Piece]] = field(default_factory=list)  # of a chat; `pieces` is its last
    cut_at_turns: bool = False  # it was too long
    is_wholly_bad: bool = False
    hit_cap: bool = False  # its answer was cut off as it was generated, so its ending is not trained
    quoted_eos: int | None = None  # how often it quotes the EOS, once those are escaped

    @property
    def branches(self) -> "list[TextExample]":
        """An example for each of a chat's branches. Any other example is its only branch."""
        if not self.earlier_branches:
            return [self]
        return [replace(self, pieces=pieces, earlier_branches=[]) for pieces in (*self.earlier_branches, self.pieces)]

    @property
    def text(self) -> str:
        return text_of(self.pieces)

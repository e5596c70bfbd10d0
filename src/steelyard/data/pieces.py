"""Text in weighted pieces, and how weights combine."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from steelyard.corrections import corrected
from steelyard.data.marks import take_marks
from steelyard.data.rows import Fields, RowError, RowWarnings, near_miss, shown
from steelyard.data.unused import remark_on_unused_keys
from steelyard.data.values import as_list, as_text
from steelyard.example import MAX_WEIGHT, Example, within_weight_limit

UNTRAINED_NEGATIVE = "Text that is marked as negative is context, so the mark has no effect. Give it a weight too."


class Piece(NamedTuple):
    text: str
    weight: float
    # A prompt is never negated. An `end` is a chat turn's end marker, which follows the piece before it.
    role: Literal["text", "prompt", "end"] = "text"


@dataclass(slots=True)
class TextExample:
    """One example before it is tokenised."""

    pieces: list[Piece]
    chat: bool = False  # then the text holds its own special tokens
    rejected: bool = False  # it is the second of a pair, and is negated
    has_earlier_replies: bool = False  # a mark that the row is bad is then about its last one
    given: Example | None = None  # instead of pieces, where the user has tokenised the row
    source: str | None = None  # for an encoder-decoder; the pieces are then its target
    global_attention_mask: list[int] | None = None

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    @property
    def prompt(self) -> str:
        """The text before the first that is trained as an answer."""
        if self.source is not None:
            return self.source
        texts = []
        for piece in self.pieces:
            if piece.weight and piece.role != "prompt":
                break
            texts.append(piece.text)
        return "".join(texts).rstrip()


def split_at_answer(pieces: Sequence[Piece]) -> tuple[list[Piece], list[Piece]]:
    """What comes before a row's last answer, and that answer. Without a marked prompt, it starts with the weights."""
    pieces = list(pieces)
    while len(pieces) > 1 and pieces[-1].role == "prompt":  # what a template writes after the last turn
        pieces.pop()
    after_prompts = [index + 1 for index, piece in enumerate(pieces) if piece.role == "prompt"]
    start = after_prompts[-1] if after_prompts else next((i for i, p in enumerate(pieces) if p.weight), len(pieces))
    return pieces[:start], pieces[start:]


def parse_pieces(value: Any, name: str, warnings: RowWarnings, default_weight: float = 1.0) -> list[Piece]:
    """Pieces from `{"text", "weight"}` objects, `[text, weight]` pairs or strings."""
    items = as_list(value, name, '[{"text": "...", "weight": 1}]')
    return [_parse_piece(item, f"{name}[{index}]", warnings, default_weight) for index, item in enumerate(items)]


def _parse_piece(item: Any, name: str, warnings: RowWarnings, default_weight: float) -> Piece:
    if isinstance(item, str):
        item = {"text": item}
    elif isinstance(item, list | tuple) and len(item) == 2:
        item = {"text": item[0], "weight": item[1]}
    elif not isinstance(item, Mapping):
        raise RowError(f'{name} is {shown(item)}. Give an object such as {{"text": "...", "weight": 1}}.')
    fields = Fields(item)
    if (kind := fields.take("type")) not in (None, "text"):
        raise RowError(f"{name} has the type {shown(kind)}. Only text can be trained; remove the part.")
    text, marks = fields.take("text"), take_marks(fields, "piece", f"{name}.")
    for key, value in fields.rest.items():
        if value is not None and (meant := near_miss(key, ("text", "weight"))):
            raise RowError(f"{name} has the unknown field {shown(key)}. Did you mean {meant!r}?")
    remark_on_unused_keys(fields.rest, "piece", warnings)
    if marks.negative and marks.weight is None and not default_weight:
        warnings.add(UNTRAINED_NEGATIVE)
    return Piece(as_text(text, f"{name}.text"), marks.signed_weight(default_weight))


def last_reply_only(pieces: Sequence[Piece]) -> list[Piece]:
    """A conversation with the replies before its last weighted one as context."""
    weighted = [index for index, piece in enumerate(pieces) if piece.weight and piece.role != "prompt"]
    start = weighted[-1] if weighted else 0
    while start and pieces[start - 1].role != "prompt":
        start -= 1
    if weighted and weighted[0] < start:
        corrected("last_reply")
    return [piece._replace(weight=0.0) for piece in pieces[:start]] + list(pieces[start:])


def scaled(pieces: Sequence[Piece], factor: float) -> list[Piece]:
    """Applies the weight of a row or a message. A prompt is never negated."""
    if factor == 1:
        return list(pieces)
    weights = [0.0 if factor < 0 and piece.role == "prompt" else piece.weight for piece in pieces]
    return [Piece(p.text, w, p.role) for p, w in zip(pieces, scaled_weights(weights, factor), strict=True)]


def scaled_weights(weights: Sequence[float], factor: float) -> list[float]:
    """A negative factor never makes anything positive: where spans are already marked negative, they stay
    so and the rest becomes context."""
    if factor < 0 and min(weights, default=0) < 0:
        weights, factor = [min(weight, 0.0) for weight in weights], -factor
    products = [weight * factor or 0.0 for weight in weights]
    check_weights(products)
    return products


def check_weights(weights: Iterable[float]) -> None:
    if not within_weight_limit(weights):
        raise RowError(f"its weights overflow the limit of {MAX_WEIGHT:g}. Use smaller ones; only their ratios matter.")


def end_weight(pieces: Sequence[Piece]) -> float:
    """The weight of an end marker after `pieces`: stopping after bad text is not itself bad."""
    last = next((piece for piece in reversed(pieces) if piece.text.strip()), None)
    return max(last.weight, 0.0) if last else 0.0


def with_ends_settled(pieces: Sequence[Piece]) -> list[Piece]:
    """Gives each end marker its weight, once those of the text are final."""
    settled: list[Piece] = []
    for piece in pieces:
        settled.append(piece._replace(weight=end_weight(settled)) if piece.role == "end" else piece)
    return settled


def part_of_text(pieces: Sequence[Piece], start: int, stop: int) -> list[Piece]:
    """The pieces of `text[start:stop]`."""
    if len(pieces) == 1:
        text, weight, role = pieces[0]
        return [Piece(text[start:stop], weight, role)] if text[start:stop] else []
    parts, offset = [], 0
    for piece in pieces:
        if text := piece.text[max(start - offset, 0) : max(stop - offset, 0)]:
            parts.append(piece._replace(text=text))
        offset += len(piece.text)
    return parts

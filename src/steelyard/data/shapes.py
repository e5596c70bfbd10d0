"""Recognises a row's shape from its fields, and makes drafts of it."""

from typing import Any

from steelyard.data.pieces import Draft, Piece, parse_pieces, scaled
from steelyard.data.rows import RowError, as_text, as_weight
from steelyard.settings import DataSettings


def drafts_of(fields: dict[str, Any], settings: DataSettings) -> list[Draft]:
    meta = dict(fields)
    if "pieces" in meta:
        pieces = parse_pieces(meta.pop("pieces"), "pieces")
    elif "prompt" in meta or "completion" in meta:
        prompt, completion = (as_text(meta.pop(name, None), name) for name in ("prompt", "completion"))
        pieces = [Piece(prompt, settings.prompt_weight, "prompt"), Piece(completion, 1.0)]
    elif "text" in meta:
        pieces = [Piece(as_text(meta.pop("text"), "text"), 1.0)]
    else:
        raise RowError(f"its fields are {', '.join(meta)}. Give pieces, text, or prompt and completion.")
    return [Draft(scaled(pieces, as_weight(meta.pop("weight", None), "weight")), meta=meta)]

"""Warns of text that the tokenizer has no token for, as T5's has none for braces, line breaks or Chinese."""

from typing import Any

from steelyard.data.dataset import Examples, count_token, place_of
from steelyard.errors import counted
from steelyard.logging import warn


def warn_of_unknown_tokens(examples: Examples, tokenizer: Any) -> None:
    unknown = getattr(tokenizer, "unk_token_id", None)
    # Byte-level tokenizers know every text, and name another special token as their unknown one.
    if unknown in (None, tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id):
        return
    counts = count_token(examples, unknown)
    if counts.any():
        first = place_of(examples, int(counts.nonzero()[0][0]))
        total = counted(int(counts.sum()), "unknown token")
        warn(
            f"The tokenizer has no token for some of the text, which makes {total} ({tokenizer.unk_token}; the first: "
            f"{first}). The model can neither read nor write that text. Add its characters with add_tokens, or use "
            "another model."
        )

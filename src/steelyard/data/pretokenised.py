"""Rows that the user has tokenised: `input_ids`, with weights, labels or masks."""

from collections.abc import Callable
from typing import Any

from steelyard.data.rows import RowError, as_list
from steelyard.errors import SteelyardError
from steelyard.example import Example

_IGNORED_LABEL = -100
_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


def example_from_ids(take: Callable[[str], Any], vocabulary: int) -> Example:
    """The tokens stay as given, less their padding. `take` removes a field from the row."""
    tokens = as_list(take("input_ids"), "input_ids", "[1, 2, 3]")

    def column(name: str) -> list[Any] | None:
        if (value := take(name)) is None:
            return None
        if len(values := as_list(value, name, "[0, 1, 1]")) != len(tokens):
            raise RowError(f"{name} has {len(values)} items for {len(tokens)} input_ids. Give one for each.")
        return values

    def mask(name: str) -> list[Any]:
        values = column(name) or [1] * len(tokens)
        if any(value not in (0, 1) for value in values):
            raise RowError(f"{name} may hold only 0 and 1. Put other numbers in weights.")
        return values

    real, labels = mask("attention_mask"), column("labels") or tokens
    weights = column("weights") or [1.0] * len(tokens)
    trained = list(map(all, zip(*map(mask, _LOSS_MASKS), strict=True)))
    kept = [index for index in range(len(tokens)) if real[index]]
    for index in kept:
        if labels[index] not in (tokens[index], _IGNORED_LABEL):
            raise RowError(
                f"labels[{index}] is {labels[index]}, but input_ids[{index}] is {tokens[index]}. "
                "Give labels unshifted: the token itself, or -100."
            )
    try:
        example = Example(
            [tokens[i] for i in kept], [weights[i] if trained[i] and labels[i] != _IGNORED_LABEL else 0.0 for i in kept]
        )
    except SteelyardError as error:
        raise RowError(str(error).replace("tokens", "input_ids", 1)) from None
    if max(example.tokens, default=0) >= vocabulary:
        raise RowError(
            f"input_ids holds {max(example.tokens)}, but there are {vocabulary:,} tokens. "
            "Tokenise with this model's tokenizer."
        )
    return example

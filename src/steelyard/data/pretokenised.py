"""Rows that the user has tokenised: `input_ids`, with weights, labels or masks."""

from collections.abc import Callable
from typing import Any

from steelyard.data.rows import RowError
from steelyard.data.values import as_list
from steelyard.errors import SteelyardError
from steelyard.example import Example

_IGNORED_LABEL = -100
_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


def example_from_ids(take: Callable[[str], Any], vocabulary: int) -> Example:
    """The tokens stay as given, less their padding. `take` removes a field from the row."""
    tokens = as_list(take("input_ids"), "input_ids", "[1, 2, 3]")
    return _checked(lambda: _causal(tokens, take), vocabulary)


def pair_from_ids(take: Callable[[str], Any], vocabulary: int) -> Example:
    """The same for an encoder-decoder: `input_ids` are the source, and `labels` the target."""
    source, labels = as_list(take("input_ids"), "input_ids", "[1, 2, 3]"), take("labels")
    real, attends = (_column(take, name, source, "input_ids") for name in ("attention_mask", "global_attention_mask"))
    kept = [index for index in range(len(source)) if real is None or real[index]]
    target = [] if labels is None else as_list(labels, "labels", "[1, 2, 3]")
    weights = _column(take, "weights", target, "labels") or [1.0] * len(target)
    while target[-1:] == [_IGNORED_LABEL]:
        target = target[:-1]
    if _IGNORED_LABEL in target:
        raise RowError("labels holds -100 before its end, which hides a token from the decoder. Use weights of 0.")
    mask = attends and [attends[index] for index in kept]
    return _checked(lambda: Example(target, weights[: len(target)], [source[i] for i in kept], {}, mask), vocabulary)


def _causal(tokens: list[Any], take: Callable[[str], Any]) -> Example:
    def column(name: str) -> list[Any] | None:
        return _column(take, name, tokens, "input_ids")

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
    return Example(
        [tokens[i] for i in kept], [weights[i] if trained[i] and labels[i] != _IGNORED_LABEL else 0.0 for i in kept]
    )


def _column(take: Callable[[str], Any], name: str, tokens: list[Any], tokens_name: str) -> list[Any] | None:
    if (value := take(name)) is None:
        return None
    if len(values := as_list(value, name, "[0, 1, 1]")) != len(tokens):
        raise RowError(f"{name} has {len(values)} items for {len(tokens)} {tokens_name}. Give one for each.")
    return values


def _checked(make: Callable[[], Example], vocabulary: int) -> Example:
    try:
        example = make()
    except SteelyardError as error:
        raise RowError(str(error).replace("tokens", "input_ids", 1)) from None
    if (highest := max(example.tokens + (example.source or []), default=0)) >= vocabulary:
        raise RowError(
            f"input_ids holds {highest}, but there are {vocabulary:,} tokens. Tokenise with this model's tokenizer."
        )
    return example

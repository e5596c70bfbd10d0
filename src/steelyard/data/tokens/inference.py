"""Infers where the answer starts in an example that comes as nothing but tokens and weights."""

from collections.abc import Collection, Sequence
from itertools import compress, count
from typing import Any

import numpy as np

from steelyard.data.store.schema import TokenizedExample, digest
from steelyard.example import Example, source_inputs_of


def end_tokens_of(tokenizer: Any) -> frozenset[int]:
    """Returns the tokens that may end a turn in a row that the user has tokenised."""
    added = getattr(tokenizer, "added_tokens_decoder", {})
    special = {number for number, token in added.items() if token.special} - {tokenizer.bos_token_id}
    return frozenset({*special, tokenizer.eos_token_id} - {None})


def inferred(example: Example, end_tokens: Collection[int]) -> TokenizedExample:
    """Takes tokens as they are, and finds their answer.

    The answer begins at the first weight. In a chat it is the last turn, unless an earlier one is bad. `encode` shows
    weight 0 on a bad answer's end marker, so that weight is restored here.
    """
    inputs = source_inputs_of(example)
    result = TokenizedExample(example.tokens, example.weights, 0, end_tokens, example.source, inputs, is_inferred=True)
    weights = np.array(result.weights)
    if example.source is None:
        result.answer_start = _answer_start(example.tokens, weights, end_tokens)
    answer = weights[result.answer_start :]
    if (answer < 0).any() and not (answer > 0).any():
        end = int(np.flatnonzero(weights)[-1]) + 1
        if end < len(weights) and example.tokens[end] in end_tokens:
            result.weights = [*result.weights[:end], result.weights[end - 1], *result.weights[end + 1 :]]
            result.syntax = [index == end for index in range(len(weights))]
        reaches_end_token = any(token in end_tokens for token in example.tokens[end - 1 : end + 1])
        result.is_wholly_bad = end == len(weights) or reaches_end_token
    return result


def first_weight(weights: Sequence[float], untrainable: int) -> int:
    """Returns the index at which the answer begins, which is normally that of the first nonzero weight.

    The first `untrainable` places can never have a weight, so they do not count as context. If there is no context,
    weights from 0 to below 1 that lead up to another weight are taken as a lightly weighted prompt.
    """
    start = next(compress(count(), weights), len(weights))
    if start > untrainable:
        return start
    after = next((index for index in range(start, len(weights)) if not 0 <= weights[index] < 1), None)
    return start if after is None else after


def token_prompt_id(example: TokenizedExample) -> int:
    """Hashes the source, or the tokens before the answer. A single token, such as a BOS, does not count as a prompt."""
    if example.source is None and example.answer_start <= 1:
        return 0
    return digest(np.array(example.source or example.tokens[: example.answer_start], dtype="<i4").tobytes())


def _answer_start(tokens: list[int], weights: np.ndarray, end_tokens: Collection[int]) -> int:
    """Moves the answer's start past each earlier turn, until it meets one with a negative weight."""
    start = first_weight(weights.tolist(), untrainable=1)
    weighted = np.flatnonzero(weights)
    for gap in np.flatnonzero(np.diff(weighted) > 1).tolist():
        last = int(weighted[gap])
        if (weights[start : last + 1] < 0).any():
            break
        if tokens[last] in end_tokens:
            start = max(start, int(weighted[gap + 1]))
    return start

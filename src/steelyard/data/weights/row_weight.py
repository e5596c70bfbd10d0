"""Applies the weight rules, and then a row's own weight and sign, to its examples."""

from dataclasses import replace
from itertools import islice

from steelyard.data.store.schema import TokenizedExample
from steelyard.data.tokens.text_example import TextExample
from steelyard.data.weights.marks import check_limit, scaled, scaled_weights
from steelyard.data.weights.pieces import with_turn_weights
from steelyard.data.weights.spans import WeightRules


def with_row_weight(example: TextExample, factor: float, rules: WeightRules) -> TextExample:
    """Returns the example with its final weights."""
    if example.tokenized:
        return example if factor == 1 else replace(example, tokenized=_scaled_tokens(example.tokenized, factor))
    if not example.chat:
        pieces = scaled(rules.apply(example.pieces), factor)
        check_limit(piece.weight for piece in pieces)
        return example if pieces == example.pieces else replace(example, pieces=pieces)
    branches = [rules.apply(pieces) for pieces in (*example.earlier_branches, example.pieces)]
    pieces = scaled([piece for branch in branches for piece in branch], factor)  # the sign is about all together
    check_limit(piece.weight for piece in pieces)
    remaining = iter(pieces)
    branches = [with_turn_weights(list(islice(remaining, len(branch)))) for branch in branches]
    *earlier, last = [branch for branch in branches if any(piece.weight for piece in branch)] or branches[-1:]
    return replace(example, pieces=last, earlier_branches=earlier)


def _scaled_tokens(example: TokenizedExample, factor: float) -> TokenizedExample:
    weights = scaled_weights(example.weights, factor)
    if factor >= 0:
        return replace(example, weights=weights)
    # Stopping after bad text is not itself bad.
    syntax = [weight < 0 and token in example.end_tokens for token, weight in zip(example.tokens, weights, strict=True)]
    return replace(example, weights=weights, syntax=syntax)

"""Applies the weight rules, and then a row's own weight and sign, to its examples."""

from dataclasses import replace
from itertools import chain, islice

from steelyard.data.store.schema import TokenizedExample
from steelyard.data.tokens.text_example import TextExample
from steelyard.data.weights.marks import check_limit, scaled, scaled_weights
from steelyard.data.weights.pieces import Piece, with_turn_weights
from steelyard.data.weights.spans import WeightRules


def with_row_weight(example: TextExample, factor: float, rules: WeightRules) -> TextExample:
    """Returns the example with its final weights."""
    if example.tokenized:
        return example if factor == 1 else replace(example, tokenized=_scaled_tokens(example.tokenized, factor))
    if example.chat:
        return _weighted_chat(example, factor, rules)
    marked = rules.apply(example.pieces)
    pieces = scaled(marked, factor)
    check_limit(piece.weight for piece in pieces)
    is_wholly_bad = _is_wholly_bad(marked, factor)
    if pieces == example.pieces and not is_wholly_bad:
        return example
    return replace(example, pieces=pieces, is_wholly_bad=is_wholly_bad)


def _weighted_chat(example: TextExample, factor: float, rules: WeightRules) -> TextExample:
    branches = [rules.apply(pieces) for pieces in (*example.earlier_branches, example.pieces)]
    # What a negative factor does depends on whether any branch has negative text, so they are scaled together.
    marked = list(chain.from_iterable(branches))
    pieces = scaled(marked, factor)
    check_limit(piece.weight for piece in pieces)
    remaining = iter(pieces)
    branches = [with_turn_weights(list(islice(remaining, len(branch)))) for branch in branches]
    if example.hit_cap:
        branches[-1] = _without_ending(branches[-1])
    weighted_branches = [branch for branch in branches if any(piece.weight for piece in branch)]
    *earlier, last = weighted_branches or branches[-1:]
    return replace(example, pieces=last, earlier_branches=earlier, is_wholly_bad=_is_wholly_bad(marked, factor))


def _is_wholly_bad(pieces: list[Piece], factor: float) -> bool:
    """Whether the whole answer is bad: the row is negative and marks no span, or all the answer's text is negative."""
    if not any(piece.weight < 0 for piece in pieces):
        return factor < 0
    texts = [piece for piece in pieces if piece.is_answer and piece.role == "text" and piece.text.strip()]
    return all(piece.weight < 0 for piece in texts)


def _without_ending(pieces: list[Piece]) -> list[Piece]:
    """Sets the weight to 0 for everything that a chat template writes after the last text."""
    written = [index for index, piece in enumerate(pieces) if piece.role == "text" and piece.text.strip()]
    end = written[-1] + 1 if written else 0
    return pieces[:end] + [piece._replace(weight=0.0) for piece in pieces[end:]]


def _scaled_tokens(example: TokenizedExample, factor: float) -> TokenizedExample:
    weights = scaled_weights(example.weights, factor)
    if factor >= 0:
        return replace(example, weights=weights)
    # Stopping after bad text is not itself bad.
    syntax = [weight < 0 and token in example.end_tokens for token, weight in zip(example.tokens, weights, strict=True)]
    is_wholly_bad = example.is_wholly_bad or min(example.weights, default=0) >= 0
    return replace(example, weights=weights, syntax=syntax, is_wholly_bad=is_wholly_bad)

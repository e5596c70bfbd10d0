"""Guesses an output's next tokens from text that it is likely to copy, and decides how many are worth checking.

This is prompt lookup decoding. Its decisions depend on counts of right and wrong guesses and never on a clock, so that
every run makes the same forward passes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steelyard.example import Floats, Ints

_LONGEST_DRAFT = 24
_LONGEST_MATCH = 8  # a longer match says no more about the next token
_GAP = -1  # stands between two texts, so that no match or draft crosses it
_START = -2  # stands before an output
# How often a guess is right after a match of 1, 2, ... tokens, until the counts say otherwise.
_FIRST_RATES = (0.3, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9)
_FIRST_COUNT = 4  # each of those rates weighs as much as this many guesses
_LEAD_TOKENS = 6  # a prompt that is this far ahead of another is taken to be e times less likely to finish last
_MIN_GAIN = 10  # in tokens; with any draft at all, a pass loses the kernels that suit one token for each prompt


class Guess(NamedTuple):
    tokens: list[int]
    match: int  # how many tokens before them agree with the output's last ones
    is_from_previous: bool


class Guesser:
    """Finds the longest match of an output's last tokens, and guesses that the same tokens follow them again.

    It looks in the prompt's previous output, in the prompt, and in the output itself.
    """

    def __init__(self, prompt: Ints, previous: Sequence[int], *, continues_prompt: bool) -> None:
        self._previous_length = len(previous) + 1
        opening = [] if continues_prompt else [_GAP, _START]
        self._known = np.concatenate([[_START], previous, [_GAP], prompt, opening]).astype(np.int64)

    def __call__(self, generated: list[int]) -> Guess:
        text = np.concatenate([self._known, generated])
        ends, match = _longest_matches(text)
        repeats_previous = len(generated) < self._previous_length and np.array_equal(
            text[1 : len(generated) + 1], generated
        )
        if repeats_previous:
            ends = np.array([len(generated)])
            match = _LONGEST_MATCH
        if not len(ends):
            return Guess([], 0, is_from_previous=False)
        is_from_previous = bool(ends[0] < self._previous_length)
        end = ends[0] if is_from_previous else ends[-1]
        start = end + 1
        tokens = text[start : start + _LONGEST_DRAFT]
        # If the guess reaches the end of the output, the output is in a loop, and the guess repeats that loop.
        if start + _LONGEST_DRAFT > len(text) and tokens.min() >= 0:
            tokens = np.resize(tokens, _LONGEST_DRAFT)
        is_before_gap = np.minimum.accumulate(tokens) >= 0
        return Guess(tokens[is_before_gap].tolist(), match, is_from_previous)


def _longest_matches(text: Ints) -> tuple[Ints, int]:
    """Returns where the longest earlier matches of a text's last tokens end, and the length of those matches."""
    ends = np.flatnonzero(text[:-1] == text[-1])
    match = 1
    while match < _LONGEST_MATCH:
        longer = ends[(ends >= match) & (text[ends - match] == text[-1 - match])]
        if not len(longer):
            break
        ends = longer
        match += 1
    return ends, match


class Acceptance:
    """Counts how often a guessed token was right, by where it was found and by the length of the match before it."""

    def __init__(self) -> None:
        self._right = np.tile(_FIRST_RATES, (2, 1)) * _FIRST_COUNT
        self._total = np.full(self._right.shape, float(_FIRST_COUNT))

    def count(self, guess: Guess, written: Sequence[int]) -> None:
        """Compares a guess with what the model wrote next, even if the guess was not worth checking."""
        origin = int(guess.is_from_previous)
        for match, guessed, token in zip(_matches(guess), guess.tokens, written, strict=False):
            self._total[origin, match] += 1
            if guessed == token:
                self._right[origin, match] += 1

    def drafts(
        self, guesses: Sequence[Guess], generated: Sequence[int], pass_cost: float, padding_cost: float
    ) -> list[list[int]]:
        """Cuts the guesses to the tokens that save more than they cost.

        Args:
            generated: How many tokens each prompt's output has so far.
            pass_cost: What a forward pass costs besides its tokens, in tokens.
            padding_cost: The share of a token's cost that a draft pays for each token of padding, up to the longest.
        """
        # An accepted token saves its own cost later. It also saves a forward pass if its prompt is the last to
        # finish, and that is likeliest for the prompts that are furthest behind.
        lags = np.exp((min(generated) - np.array(generated)) / _LEAD_TOKENS)
        worths = 1 + pass_cost * lags / lags.sum()
        gains = np.zeros((len(guesses), _LONGEST_DRAFT))
        for index, (guess, worth) in enumerate(zip(guesses, worths, strict=True)):
            gains[index, : len(guess.tokens)] = (worth * self._chances(guess) - (1 - padding_cost)).clip(min=0)
        if gains.sum() < _MIN_GAIN:
            return [[] for _ in guesses]
        width = np.count_nonzero(gains.sum(axis=0) > padding_cost * len(guesses))
        lengths = np.count_nonzero(gains[:, :width], axis=1)
        return [guess.tokens[:length] for guess, length in zip(guesses, lengths, strict=True)]

    def _chances(self, guess: Guess) -> Floats:
        """Returns the probability that each token is accepted, for which all earlier tokens must be right too."""
        rates = self._right / self._total
        return np.cumprod(rates[int(guess.is_from_previous), _matches(guess)])


def _matches(guess: Guess) -> Ints:
    """Returns the column of the counts for each guessed token."""
    return np.minimum(guess.match + np.arange(len(guess.tokens)), _LONGEST_MATCH) - 1

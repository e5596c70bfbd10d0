"""Greedy speculative decoding, which checks several guessed tokens for each prompt in one forward pass."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from steelyard.devices import has_cpu_kernels
from steelyard.generation.decoders import DraftDecoder
from steelyard.generation.drafts import Acceptance, Guess, Guesser
from steelyard.generation.processors import History
from steelyard.generation.search import Candidate, Search, best_tokens

# The counterpart of `DraftDecoder.cpu_pass_cost`. On an accelerator, launching the kernels takes most of a pass.
_ACCELERATOR_PASS_COST = 256


def search_with_drafts(
    decoder: DraftDecoder,
    logits: Tensor,
    searches: list[Search],
    guessers: list[Guesser],
    acceptance: Acceptance,
    after_step: Callable[[int], None],
) -> None:
    """Works like `search`, but accepts the tokens of a draft for as long as the model would have written them too."""
    pass_cost = decoder.cpu_pass_cost if has_cpu_kernels(decoder.device) else _ACCELERATOR_PASS_COST
    running = list(range(len(searches)))
    guesses = [Guess([], 0, is_from_previous=False)] * len(searches)
    drafts: list[list[int]] = [[] for _ in searches]
    while True:
        histories = []
        for index, draft in zip(running, drafts, strict=True):
            histories += _histories(searches[index], draft)
        best = best_tokens(logits, histories, searches[0].options)
        accepted = []  # the number of tokens of each draft
        start = 0
        for index, guess, draft in zip(running, guesses, drafts, strict=True):
            written = _extend(searches[index], draft, best[start : start + len(draft) + 1])
            acceptance.count(guess, written)
            accepted.append(len(written) - 1)
            start += len(draft) + 1
        after_step(max(len(search.tokens) for search in searches))

        kept = [place for place, index in enumerate(running) if searches[index].output is None]
        if not kept:
            return
        running = [running[place] for place in kept]
        guesses = [_next_guess(guessers[index], searches[index]) for index in running]
        generated = [len(searches[index].tokens) for index in running]
        drafts = acceptance.drafts(guesses, generated, pass_cost, decoder.padding_cost)
        chains = [[searches[index].tokens[-1], *draft] for index, draft in zip(running, drafts, strict=True)]
        logits = decoder.verify(np.array(kept), np.array(accepted)[kept], chains)


def _histories(search: Search, draft: list[int]) -> list[History]:
    """Returns the history before a draft, and the history after each of its tokens."""
    return [
        History(search.prompt, search.tokens + draft[:length], search.max_new_tokens)
        for length in range(len(draft) + 1)
    ]


def _extend(search: Search, draft: list[int], best: list[int | None]) -> list[int]:
    """Appends the model's tokens, up to and including the first that differs from the draft, and returns them."""
    written = []
    for token, guessed in zip(best, [*draft, None], strict=True):
        if token is None:  # checked only here, since the logits after a wrong guess do not matter
            raise FloatingPointError
        search.extend([Candidate(score=0.0, beam=0, token=token)])
        written.append(token)
        if token != guessed or search.output is not None:
            break
    return written


def _next_guess(guesser: Guesser, search: Search) -> Guess:
    """Guesses the next tokens, leaving room under `max_new_tokens` for the model's own token after them."""
    guess = guesser(search.tokens)
    room = search.max_new_tokens - len(search.tokens) - 1
    return guess._replace(tokens=guess.tokens[:room])

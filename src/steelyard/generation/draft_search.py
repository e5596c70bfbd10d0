"""Greedy search that checks several guessed tokens of each row in one forward pass."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from steelyard.devices import has_cpu_kernels
from steelyard.generation.decoders import DraftDecoder
from steelyard.generation.drafts import Acceptance, Guess, Guesser
from steelyard.generation.processors import History
from steelyard.generation.search import RowSearch, best_tokens

# Like `DraftDecoder.cpu_pass_cost`. There a pass takes about as long as its kernels take to launch.
_ACCELERATOR_PASS_COST = 256


def search_with_drafts(
    decoder: DraftDecoder,
    logits: Tensor,
    rows: list[RowSearch],
    guessers: list[Guesser],
    acceptance: Acceptance,
    after_step: Callable[[int], None],
) -> None:
    """Like `search`. A row takes the model's own tokens, and goes on through its draft while they agree with that."""
    pass_cost = decoder.cpu_pass_cost if has_cpu_kernels(decoder.device) else _ACCELERATOR_PASS_COST
    running = list(range(len(rows)))
    guesses = [Guess([], 0, is_from_previous=False)] * len(rows)
    drafts: list[list[int]] = [[] for _ in rows]
    while True:
        histories = [
            History(rows[index].prompt, rows[index].tokens + draft[:length], rows[index].max_new_tokens)
            for index, draft in zip(running, drafts, strict=True)
            for length in range(len(draft) + 1)
        ]
        best = best_tokens(logits, histories, rows[0].options)
        accepted = []  # of each row's draft
        start = 0
        for index, guess, draft in zip(running, guesses, drafts, strict=True):
            written = _extend(rows[index], draft, best[start : start + len(draft) + 1])
            acceptance.count(guess, written)
            accepted.append(len(written) - 1)
            start += len(draft) + 1
        after_step(max(len(row.tokens) for row in rows))

        kept = [place for place, index in enumerate(running) if rows[index].output is None]
        if not kept:
            return
        running = [running[place] for place in kept]
        guesses = [_within_limit(guessers[index](rows[index].tokens), rows[index]) for index in running]
        drafts = acceptance.drafts(guesses, pass_cost, decoder.padding_cost)
        chains = [[rows[index].tokens[-1], *draft] for index, draft in zip(running, drafts, strict=True)]
        logits = decoder.verify(np.array(kept), np.array(accepted)[kept], chains)


def _extend(row: RowSearch, draft: list[int], best: list[int | None]) -> list[int]:
    """Gives a row the model's tokens up to the first that differs from the draft, and returns them."""
    written = []
    for token, guessed in zip(best, [*draft, None], strict=True):
        if token is None:  # after a wrong guess, that would not matter
            raise FloatingPointError
        row.extend([(0.0, 0, token)])
        written.append(token)
        if token != guessed or row.output is not None:
            break
    return written


def _within_limit(guess: Guess, row: RowSearch) -> Guess:
    return guess._replace(tokens=guess.tokens[: row.max_new_tokens - len(row.tokens) - 1])

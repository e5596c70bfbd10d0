"""Finds the right and the wrong answers to one prompt, by their tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steelyard.batching.layouts import shared_length
from steelyard.batching.targets import Weighted


class Contest(NamedTuple):
    start: int  # the answers' first token
    right: list[int]
    wrong: list[int]


def contests_in(examples: Sequence[Weighted]) -> list[Contest]:
    """Every prompt that has both kinds of answer. An answer is right if all its weights are positive, and wrong if
    all are negative. A wrong one joins a prompt if it agrees with a right answer up to its first weight."""
    tokens = [np.asarray(example.tokens, dtype=np.int32) for example in examples]
    sources = [b"" if e.source is None else np.asarray(e.source, dtype=np.int32).tobytes() for e in examples]
    prompts: dict[tuple[bytes, bytes], Contest] = {}
    wrong = []
    for index, example in enumerate(examples):
        weights, seq2seq = np.asarray(example.weights), example.source is not None
        weighted = np.flatnonzero(weights[not seq2seq :]) + (not seq2seq)
        if not len(weighted):
            continue
        first = int(weighted[0])
        if (weights[weighted] < 0).all():
            wrong.append((index, first))
        elif (weights[weighted] > 0).all() and (seq2seq or first > 1):  # plain text has no prompt
            prompt = sources[index], tokens[index][:first].tobytes()
            prompts.setdefault(prompt, Contest(first, [], [])).right.append(index)
    starts = sorted({contest.start for contest in prompts.values()}, reverse=True)
    for index, first in wrong:
        found = (prompts.get((sources[index], tokens[index][:start].tobytes())) for start in starts if start <= first)
        for contest in filter(None, found):
            if any(shared_length(tokens[index], tokens[right]) >= first for right in contest.right):
                contest.wrong.append(index)
                break
    return [contest for contest in prompts.values() if contest.wrong]


def inseparable(count: int, contests: Sequence[Contest]) -> list[list[int]]:
    """All `count` indices in the groups that must stay together, in order of their first members."""
    groups = [[*contest.right, *contest.wrong] for contest in contests]
    taken = {index for group in groups for index in group}
    return sorted(groups + [[index] for index in range(count) if index not in taken], key=min)

"""Finds the place where a generated text starts to go round in a loop."""

import re

import numpy as np

_SHORTEST_LOOP = 30  # in repeated characters, so that "very, very, very" and a row of zeros are none
_LONGEST_UNIT = 600
_WORD = re.compile(r"(?<!\S)\S{1,20}")


def loop_start(text: str) -> tuple[int, int] | None:
    """Returns the span of the first word that repeats, or None if the text has no loop.

    A loop is a piece of text that comes straight after itself, for at least 30 characters: twice more if it is
    short, and once more if it is as long as that. One without letters, such as a table's rule, must never end.
    """
    characters = np.frombuffer(text.encode("utf-32-le", errors="surrogatepass"), dtype=np.uint32)
    starts = []
    for period in range(1, min(len(text) // 2, _LONGEST_UNIT) + 1):
        repeats = characters[period:] == characters[:-period]
        edges = np.flatnonzero(np.diff(repeats, prepend=False, append=False)).reshape(-1, 2)
        needed = period if period >= _SHORTEST_LOOP else max(2 * period, _SHORTEST_LOOP)
        for start, stop in edges[edges[:, 1] - edges[:, 0] >= needed].tolist():
            has_letters = any(character.isalpha() for character in text[start : start + period])
            if has_letters or stop + period == len(text):
                starts.append((start + period, period))
                break
    if not starts:
        return None
    start, period = min(starts)
    # The repetition often begins in the last letters of a word, or in its full stop.
    word = _WORD.search(text, start, start + period + 20)
    if word and word.start() < start + period:
        return word.span()
    return start, start + min(period, 20)

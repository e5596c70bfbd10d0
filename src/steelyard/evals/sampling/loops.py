"""Finds where a generated text goes round in a loop."""

import re

import numpy as np

_SHORTEST_LOOP = 30  # in repeated characters, so that "very, very, very" and a row of zeros are none
_LONGEST_UNIT = 600
_WORD = re.compile(r"(?<!\S)\S")


def loop_span(text: str) -> tuple[int, int] | None:
    """Returns the span of the first loop, from the first word that repeats, or None if the text has no loop.

    A loop is a piece of text that comes straight after itself, for at least 30 characters: twice more if it is
    short, and once more if it is as long as that. One without letters, such as a table's rule, must never end.
    """
    characters = np.frombuffer(text.encode("utf-32-le", errors="surrogatepass"), dtype=np.uint32)
    loops = []
    for period in range(1, min(len(text) // 2, _LONGEST_UNIT) + 1):
        repeats = characters[period:] == characters[:-period]
        edges = np.flatnonzero(np.diff(repeats, prepend=False, append=False)).reshape(-1, 2)
        needed = period if period >= _SHORTEST_LOOP else max(2 * period, _SHORTEST_LOOP)
        for start, stop in edges[edges[:, 1] - edges[:, 0] >= needed].tolist():
            has_letters = any(character.isalpha() for character in text[start : start + period])
            if has_letters or stop + period == len(text):
                loops.append((start + period, period, stop + period))
                break
    if not loops:
        return None
    start, period, stop = min(loops)
    # The repetition often begins in the last letters of a word, or in its full stop.
    if word := _WORD.search(text, start, min(start + period, stop)):
        return word.start(), stop
    return start, stop

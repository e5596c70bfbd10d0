"""Finds where a generated text goes round in a loop."""

import re

import numpy as np

_SHORTEST_LOOP = 30  # repeated characters; "very, very, very" and a few zeros are not loops
_LONGEST_UNIT = 600  # characters in the text that is repeated
_WORD = re.compile(r"(?<!\S)\S")


def loop_span(text: str) -> tuple[int, int] | None:
    """Returns the span of the first loop, from the first word that repeats, or None if the text has no loop.

    A loop is a piece of text that repeats directly after itself, for at least 30 characters. A piece that is shorter
    than that must repeat at least twice, and a longer one at least once. A piece without letters, such as a table's
    rule, is a loop only if it goes on to the end of the text.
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

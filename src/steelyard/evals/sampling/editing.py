"""Cuts an avoided phrase out of an answer, where the rest still reads well without it."""

import re
from collections.abc import Sequence

_ENDS_A_SENTENCE = re.compile(r"(?:\A|[.!?]\s|\n)\s*\Z")
_PUNCTUATION = re.compile(r"[,.!:]+\s+(?=\w)")


def without_phrases(text: str, spans: Sequence[tuple[int, int]]) -> str | None:
    """Turns "Of course, here it is" into "Here it is". Returns None unless each span is such a phrase.

    A phrase begins a sentence and ends at a punctuation mark, and more text follows it.
    """
    limit = len(text)
    for start, stop in sorted(spans, reverse=True):
        phrase = text[start:stop]
        first = stop - len(phrase.lstrip())
        punctuation = _PUNCTUATION.match(text, start + len(phrase.rstrip().rstrip(",.!:")))
        overlaps_later_span = stop > limit
        if overlaps_later_span or not punctuation or not _ENDS_A_SENTENCE.search(text, 0, first):
            return None
        rest = text[punctuation.end() :]
        text = text[:first] + rest[0].upper() + rest[1:]
        limit = first
    return text

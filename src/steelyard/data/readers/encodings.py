"""Detects a file's encoding with charset-normalizer, and tells the user when the result is uncertain."""

import codecs
import math
import re
from collections.abc import Sequence
from itertools import islice

from charset_normalizer import CharsetMatch, CharsetMatches, from_bytes

from steelyard.data.rows.fields import shown
from steelyard.errors import SteelyardError
from steelyard.logging import refuse_unless_resuming, warn

# Unicode's forms, and the code pages in which Windows saves text. Of those that give the same text, the first is used.
_ENCODINGS = [
    *("utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"),
    *(f"cp{number}" for number in (1252, 1250, 1251, 1253, 1254, 1255, 1256, 932, 949, 950)),
    "gb18030",
]
# These are the library's own thresholds: the chaos above which a reading is not text, and the margins for a tie.
_MAX_CHAOS = 0.2
_SAME_CHAOS = 0.005
_SAME_COHERENCE = 0.02
_CHAOS_OF_UTF_16 = 3.0  # UTF-16 scores 4 when it is read as UTF-8, since half of its bytes are control characters.
_NON_ASCII_WORD = re.compile(r"(?<![A-Za-z])[A-Za-z]*+[^\x00-\x7f][^\x00-/]*")
_COMPARED_WORDS = 1000


def encoding_of(content: bytes, name: str) -> str:
    """Returns the encoding of a file's `content`. It raises an error if several are about equally likely."""
    # Without a threshold, the result has every encoding that the bytes are valid in.
    matches = from_bytes(content, threshold=math.inf, cp_isolation=["ascii", *_ENCODINGS], preemptive_behaviour=False)
    readings = _likeliest(matches)
    if not readings:
        raise SteelyardError(f"{name} is not text in a known encoding. If it is text, set encoding, as in cp1251.")
    encodings = list(map(_name_of, readings))
    if len(readings) > 1:
        words = _telling_words(readings)
        listed = ", ".join(f"{shown(word)} in {encoding}" for word, encoding in zip(words, encodings, strict=True))
        problem = f"{name} is not UTF-8, and has several readings that are about equally likely: {listed}."
        remedy = "Save it as UTF-8, or set encoding. Windows saves Western European text in cp1252."
        refuse_unless_resuming(SteelyardError(f"{problem} {remedy}"))
    elif not encodings[0].startswith("utf"):
        (word,) = _telling_words(readings)
        reading = f"is read as {encodings[0]}, which gives {shown(word)}"
        warn(f"{name} is not UTF-8, and {reading}. If that is wrong, set encoding.")
    return encodings[0]


def _likeliest(matches: CharsetMatches) -> list[CharsetMatch]:
    """Returns the library's best reading, and any different texts that it rates about as highly."""
    texts = [match for match in matches if match.chaos < _MAX_CHAOS or match.bom]
    # Emoji, colour codes and box drawings count as chaos, but bytes are hardly ever valid UTF-8 by chance.
    for match in matches:
        if _name_of(match) == "utf-8" and (match.chaos < _CHAOS_OF_UTF_16 or not texts):
            return [match]
    tied: dict[str, CharsetMatch] = {}
    for match in texts:
        if match.chaos - texts[0].chaos < _SAME_CHAOS and texts[0].coherence - match.coherence <= _SAME_COHERENCE:
            tied.setdefault(str(match), match)
    return list(tied.values())


def _name_of(match: CharsetMatch) -> str:
    """Names the encoding. ASCII counts as UTF-8, because the rest of a long file may have other characters."""
    names = [name.replace("ascii", "utf_8") for name in match.could_be_from_charset]
    return codecs.lookup(min(names, key=_ENCODINGS.index)).name


def _telling_words(readings: Sequence[CharsetMatch]) -> tuple[str, ...]:
    """Returns one word as each reading spells it. It is the first word that has the most different spellings."""
    words = []
    for reading in readings:
        matches = islice(_NON_ASCII_WORD.finditer(str(reading)), _COMPARED_WORDS)
        words.append([match.group() for match in matches] or [""])
    return max(zip(*words, strict=False), key=lambda forms: len(set(forms)))

"""Asks charset-normalizer for a file's encoding, and tells the user where its answer is open to doubt."""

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
# The library's own limits: the chaos at which a reading is no text, and the differences that it takes for a tie.
_MAX_CHAOS = 0.2
_SAME_CHAOS = 0.005
_SAME_COHERENCE = 0.02
_CHAOS_OF_UTF_16 = 3.0  # it has 4 when it is read as UTF-8, since half of its bytes are then control characters
_NON_ASCII_WORD = re.compile(r"(?<![A-Za-z])[A-Za-z]*+[^\x00-\x7f][^\x00-/]*")
_COMPARED_WORDS = 1000


def encoding_of(content: bytes, name: str) -> str:
    """Returns the encoding of a file's `content`. It refuses one that has several about equally likely readings."""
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
    """Returns the best of the library's readings, and the other texts that it rates as well."""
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
    """ASCII counts as UTF-8, in which the rest of a long file may go on."""
    names = [name.replace("ascii", "utf_8") for name in match.could_be_from_charset]
    return codecs.lookup(min(names, key=_ENCODINGS.index)).name


def _telling_words(readings: Sequence[CharsetMatch]) -> tuple[str, ...]:
    """Returns a word as each reading has it: the first in which the most of them differ."""
    words = [
        [found.group() for found in islice(_NON_ASCII_WORD.finditer(str(reading)), _COMPARED_WORDS)] or [""]
        for reading in readings
    ]
    return max(zip(*words, strict=False), key=lambda forms: len(set(forms)))

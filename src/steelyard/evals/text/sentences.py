"""Where sentences end, by rule, so that no model has to be downloaded."""

import unicodedata
from itertools import pairwise

import regex

from steelyard.evals.text.tokenize import UNSPACED

_END = regex.compile(
    rf"""
    (?<![.!?]) (?P<stop>[.!?]++) ["'\p{{Pe}}\p{{Pi}}\p{{Pf}}]*+ (?: \s+ | (?={UNSPACED}) )
    | (?! (?<=\d)．\d ) [[\p{{Sentence_Terminal}}།។]--[.!?]]+     # other scripts' stops need no space after them
    | (?<=[\p{{Thai}}\p{{Lao}}]) \s+ (?=[\p{{Thai}}\p{{Lao}}])    # these have no stop: a space is one
    """,
    regex.V1 | regex.VERBOSE,
)
# Both are matched backwards from a full stop.
_ABBREVIATION = regex.compile(
    r"""
    \b (?: (?i: mr|mrs|ms|dr|prof|st|mt|gen|col|capt|lt|sgt|rev|sen|gov|mme|mlle|vs|cf|viz|approx|resp|ph\.d )
         | (?!I\b) \p{Lu}                # an initial
         | \p{L} (?: \.\p{L} ){1,5}      # e.g., U.S.
         | डॉ
    )
    """,
    regex.VERBOSE | regex.REVERSE,
)
_ABBREVIATION_OR_END = regex.compile(
    r"\b(?i:etc|al|inc|ltd|co|corp|jr|sr|dept|jan|feb|apr|aug|sep|sept|oct|nov|dec|г|гг|т|е|др)|\.\.", regex.REVERSE
)
_BEFORE_NUMBER = regex.compile(r"\b(?i:no|nos|fig|figs|eq|eqs|sec|ch|vol|p|pp|ca|mar|jun|jul)", regex.REVERSE)


def sentences(text: str) -> list[str]:
    """The text's lines if it has several, or else its sentences. They need not begin with a capital."""
    text = unicodedata.normalize("NFC", text).strip()
    if "\n" in text:
        return text.split("\n")
    ends = [found.end() for found in _END.finditer(text) if _is_end(text, found)]
    return [text[start:end] for start, end in pairwise([0, *ends, len(text)]) if start < end]


def _is_end(text: str, found: regex.Match[str]) -> bool:
    if not (found["stop"] or "").endswith("."):
        return True
    dot, following = found.end("stop") - 1, text[found.end() : found.end() + 1]
    if _ABBREVIATION.match(text, 0, dot):
        return False
    if _ABBREVIATION_OR_END.match(text, 0, dot):
        return following.isalpha() and not following.islower()
    return not (following.isdigit() and _BEFORE_NUMBER.match(text, 0, dot))

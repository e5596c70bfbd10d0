"""Splits text into words and sentences for ROUGE, in any script, by rules that need no download."""

import unicodedata
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import pairwise

import regex

# A letter of a script that puts no spaces between words. The kana's lengthening mark belongs to no one script.
UNSPACED = (
    r"[[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tai_Le}\p{New_Tai_Lue}\p{Tai_Tham}"
    r"\p{Javanese}\p{Balinese}\p{Yi}]&&[\p{L}\p{Nl}]]"
)
# Letters of the script `Common` serve as symbols (the micro sign, mathematical alphabets), and rouge-score drops them.
_SPACED = rf"[\p{{L}}--\p{{Common}}--{UNSPACED}]"
_WORD = regex.compile(rf"(?:{_SPACED}\p{{M}}*|\p{{Nd}})+|{UNSPACED}\p{{M}}*", regex.V1)
# Joiners, variation selectors and Arabic's elongation change only how a word is drawn.
_SHAPING = regex.compile(r"(?<=[^\x00-\x7f])[\u200c\u200d\u0640\p{Variation_Selector}]+")
# Ligatures, as copied from a PDF, and full and half widths. NFKC on all the text would make words of ™ and ½.
_DRAWN_FORMS = regex.compile(r"[\ufb00-\ufdff\ufe70-\ufefc\uff00-\uffef]+")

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


def words(text: str) -> list[str]:
    """Splits a text into lower-case runs of letters and digits, with their combining marks.

    In a script without spaces each letter is a word. Words of ASCII alone are stemmed, so a text whose letters and
    digits are all ASCII gives rouge-score's tokens.
    """
    text = _DRAWN_FORMS.sub(lambda run: unicodedata.normalize("NFKC", run[0]), _SHAPING.sub("", text))
    # Python lowers Turkish İ to an i with a second dot.
    text = unicodedata.normalize("NFC", text).replace("İ", "i").lower()
    return [_stem(word) if word.isascii() else word for word in _WORD.findall(text)]


@lru_cache(maxsize=2**16)
def _stem(word: str) -> str:
    return _english_tokenizer()(word)[0]


@cache
def _english_tokenizer() -> Callable[[str], list[str]]:
    from rouge_score.tokenizers import DefaultTokenizer

    return DefaultTokenizer(use_stemmer=True).tokenize


def sentences(text: str) -> list[str]:
    """Splits a text at its line breaks, or if it has none, into sentences, which need not begin with a capital."""
    text = unicodedata.normalize("NFC", text).strip()
    if "\n" in text:
        return text.split("\n")
    ends = [found.end() for found in _END.finditer(text) if _is_end(text, found)]
    return [text[start:end] for start, end in pairwise([0, *ends, len(text)]) if start < end]


def _is_end(text: str, found: regex.Match[str]) -> bool:
    if not (found["stop"] or "").endswith("."):
        return True
    dot = found.end("stop") - 1
    following = text[found.end() : found.end() + 1]
    if _ABBREVIATION.match(text, 0, dot):
        return False
    if _ABBREVIATION_OR_END.match(text, 0, dot):
        return following.isalpha() and not following.islower()
    return not (following.isdigit() and _BEFORE_NUMBER.match(text, 0, dot))

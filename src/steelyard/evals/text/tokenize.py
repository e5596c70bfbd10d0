"""The words that ROUGE counts, in any script."""

import unicodedata
from collections.abc import Callable
from functools import cache, lru_cache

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


def words(text: str) -> list[str]:
    """The text's runs of letters and digits, in lower case, with their combining marks.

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

"""ROUGE, BLEU, chrF, exact match and tool calls. Each gives statistics for a row, and a metric from their sums."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import regex

from steelyard.evals.results import mean_and_stderr
from steelyard.evals.text.rouge import ROUGE_NAMES, row_rouge
from steelyard.evals.text.tokenize import UNSPACED
from steelyard.evals.text.tool_calls import TOOL_CALL_NAMES, row_tool_calls
from steelyard.example import Floats

if TYPE_CHECKING:
    from sacrebleu.metrics.base import Metric

# Commas count only between thousands, or the list "1,2" would be 12. An answer_pattern often captures the punctuation
# after a number, so that is allowed.
_NUMBER = re.compile(r"([-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+))[.,]*")
# The number's sign may stand before the currency's. LaTeX writes a dollar sign after a backslash.
_CURRENCY = regex.compile(r"(?P<sign>[-+]?)\\?(?P<currency>\p{Sc})\s?(?P<rest>.+)")


class TextMetric(Protocol):
    size: int  # the number of statistics for one row

    def stats(self, prediction: Any, references: Sequence[Any]) -> list[float]:
        """Computes one row's statistics from texts, or for `tool_calls` from calls. All are 0 without `references`."""

    def metrics(self, sums: Floats) -> dict[str, float]:
        """Computes the metrics from statistics summed over rows. Empty if no row has a reference text."""

    def row_results(self, stats: Floats) -> dict[str, float]:
        """Computes the scores that are written with one row. Empty if it has no reference text."""


def text_metric(
    name: Literal["rouge", "bleu", "chrf", "exact_match", "tool_calls"],
    references: Sequence[Sequence[str]],
    pattern: str | None = None,
) -> TextMetric:
    """Makes a metric, from 0 to 1, for a set whose rows have these reference texts.

    `bleu` and `chrf` are sacrebleu's corpus scores divided by 100; a single row gets its sentence scores. The reference
    texts decide BLEU's tokenizer. Only `exact_match` uses `pattern`, which finds the answer in a text.
    """
    match name:
        case "rouge":
            return _Means(ROUGE_NAMES, row_rouge)
        case "exact_match":
            compiled = None if pattern is None else re.compile(unicodedata.normalize("NFC", pattern))
            return _Means([name], lambda prediction, texts: {name: float(_is_exact_match(prediction, texts, compiled))})
        case "tool_calls":
            return _Means(TOOL_CALL_NAMES, row_tool_calls)
        case "bleu":
            from sacrebleu.metrics.bleu import BLEU

            bleu = BLEU(tokenize=_bleu_tokenizer(references))
            return _Corpus(name, 2 + 2 * bleu.max_ngram_order, bleu, BLEU(effective_order=True))
        case "chrf":
            from sacrebleu.metrics.chrf import CHRF

            chrf = CHRF()
            return _Corpus(name, 3 * chrf.order, chrf, chrf)


class _Means:
    """Means of row scores. The statistics are 1, then each score and its square."""

    def __init__(self, names: Sequence[str], score: Callable[[Any, Any], dict[str, float]]) -> None:
        self.size = 1 + 2 * len(names)
        self._names = names
        self._score = score

    def stats(self, prediction: Any, references: Sequence[Any]) -> list[float]:
        if not references:
            return [0.0] * self.size
        scores = self._score(prediction, references)
        stats = [1.0]
        for name in self._names:
            stats += [scores[name], scores[name] ** 2]
        return stats

    def metrics(self, sums: Floats) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, total, squares in zip(self._names, sums[1::2], sums[2::2], strict=True):
            metrics |= mean_and_stderr(name, sums[0], total, squares)
        return metrics

    def row_results(self, stats: Floats) -> dict[str, float]:
        return self.metrics(stats)


class _Corpus:
    """A corpus-level score from sacrebleu. The statistics are 1, then its counts of n-grams.

    chrF's counts have no public API; these two private methods are what sacrebleu's paired bootstrap uses.
    """

    def __init__(self, name: str, counts: int, corpus: "Metric", sentence: "Metric") -> None:
        self.size = 1 + counts
        self._name = name
        self._corpus = corpus
        self._sentence = sentence

    def stats(self, prediction: str, references: Sequence[str]) -> list[float]:
        if not references:
            return [0.0] * self.size
        (counts,) = self._corpus._extract_corpus_statistics([prediction], [[text] for text in references])
        return [1.0, *map(float, counts)]

    def metrics(self, sums: Floats) -> dict[str, float]:
        return self._score(self._corpus, sums)

    def row_results(self, stats: Floats) -> dict[str, float]:
        return self._score(self._sentence, stats)

    def _score(self, metric: "Metric", sums: Floats) -> dict[str, float]:
        if not sums[0]:
            return {}
        score = metric._compute_score_from_stats([round(count) for count in sums[1:]]).score
        # A perfect BLEU rounds to just over 100.
        return {self._name: min(score / 100, 1.0)}


def _bleu_tokenizer(references: Sequence[Sequence[str]]) -> str:
    """Picks `zh` for Chinese, `char` for other scripts without spaces, and else sacrebleu's default, `13a`.

    sacrebleu's tokenizer for Japanese needs a dictionary that is not installed with it.
    """
    text = " ".join(chain.from_iterable(references))

    def count(pattern: str) -> int:
        return sum(1 for _ in regex.finditer(pattern, text, regex.V1))

    unspaced = count(UNSPACED)
    spaced_words = count(rf"(?:[\p{{L}}--{UNSPACED}]\p{{M}}*)+")
    if unspaced <= spaced_words:
        return "13a"
    return "zh" if count(r"\p{Han}") > 0.9 * unspaced else "char"


def _is_exact_match(prediction: str, references: Sequence[str], pattern: re.Pattern[str] | None) -> bool:
    """Tells whether the prediction equals any reference text, as stripped text or as a number.

    With a pattern, a text's answer is its last match that is not blank, or that match's first group if there are
    groups. A prediction without a match is wrong; a reference text without one is compared whole.
    """
    answer = _answer(prediction, pattern)
    return answer is not None and any(_are_equal(answer, _answer(text, pattern) or text) for text in references)


def _answer(text: str, pattern: re.Pattern[str] | None) -> str | None:
    if pattern is None:
        return text
    last = None
    for match in pattern.finditer(unicodedata.normalize("NFC", text)):
        # In `a(x)|b(y)`, the first group is the first that took part.
        groups = match.groups() or [match[0]]
        answer = next((group for group in groups if group), "")
        if answer.strip():
            last = answer
    return last


class _Amount(NamedTuple):
    number: Decimal
    currency: str  # empty for a plain number


def _are_equal(first: str, second: str) -> bool:
    """Compares two answers. A plain number equals that amount of any currency, but two currencies differ."""
    first = unicodedata.normalize("NFC", first).strip()
    second = unicodedata.normalize("NFC", second).strip()
    one = _amount(first)
    other = _amount(second)
    if one is None or other is None:
        return first == second
    currencies = {one.currency, other.currency} - {""}
    return one.number == other.number and len(currencies) <= 1


def _amount(answer: str) -> _Amount | None:
    currency = ""
    if price := _CURRENCY.fullmatch(answer):
        currency = price["currency"]
        answer = price["sign"] + price["rest"]
    number = _NUMBER.fullmatch(answer)
    if number is None:
        return None
    return _Amount(Decimal(number[1].replace(",", "")), currency)

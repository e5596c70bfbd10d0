"""ROUGE that equals rouge-score on English and also reads other scripts."""

from collections.abc import Iterable, Mapping, Sequence, Set
from functools import cache
from itertools import chain
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from steelyard.errors import SteelyardError, counted
from steelyard.evals.text.sentences import sentences
from steelyard.evals.text.subsequences import common_length, summary_common_length
from steelyard.evals.text.tokenize import words

ROUGE_NAMES = ("rouge1", "rouge2", "rougeL", "rougeLsum")


def rouge(predictions: Iterable[str], references: Iterable[str | Sequence[str]]) -> dict[str, float]:
    """`rouge1`, `rouge2`, `rougeL` and `rougeLsum`, each the mean F1 over the rows, from 0 to 1.

    A row's reference is a string or a list of strings; of several, each metric takes its best.

    Where all letters and digits are ASCII, the scores are rouge-score's with `use_stemmer=True`, whatever the
    punctuation and symbols. Other letters, which rouge-score drops, count here, in English too: "naïve" is one word
    and "β" is a word. Scripts without spaces are compared by character. A text without words scores 0.

    `rougeLsum` takes a text's lines as its sentences. A text of one line is split at the ends of its sentences,
    which rouge-score leaves to its caller.
    """
    predicted, expected = _rows(predictions, "predictions"), _rows(references, "references")
    if len(predicted) != len(expected):
        raise SteelyardError(
            f"rouge got {counted(len(predicted), 'prediction')} and {counted(len(expected), 'reference')}. "
            "Give one entry of `references` for each prediction; an entry may be a list of several texts."
        )
    if not predicted:
        raise SteelyardError("rouge: `predictions` is empty. Give at least one prediction and its reference.")
    rows = [
        (_text(prediction, f"predictions[{index}]"), _texts(own, f"references[{index}]"))
        for index, (prediction, own) in enumerate(zip(predicted, expected, strict=True))
    ]
    scores = [row_rouge(prediction, own) for prediction, own in rows]
    return {name: fmean(row[name] for row in scores) for name in ROUGE_NAMES}


def row_rouge(prediction: str, references: Sequence[str]) -> dict[str, float]:
    """Each metric's best F1 over one or more references."""
    predicted = [words(sentence) for sentence in sentences(prediction)]
    scores = [_scores([words(sentence) for sentence in sentences(text)], predicted) for text in references]
    return dict(zip(ROUGE_NAMES, map(max, zip(*scores, strict=True)), strict=True))


def _scores(reference: list[list[str]], prediction: list[list[str]]) -> list[float]:
    expected, predicted = list(chain(*reference)), list(chain(*prediction))
    ngrams = _ngram_scorer().score(expected, predicted)
    mean_length = max(len(expected) + len(predicted), 1) / 2
    return [
        ngrams["rouge1"].fmeasure,
        ngrams["rouge2"].fmeasure,
        common_length(expected, predicted) / mean_length,
        summary_common_length(reference, prediction) / mean_length,
    ]


@cache
def _ngram_scorer() -> Any:
    """Scores lists of words. Without a tokenizer given, it would log through absl, which sets up the root logger."""
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rouge1", "rouge2"], tokenizer=SimpleNamespace(tokenize=list))


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | Set)


def _kind(value: object) -> str:
    return "None" if value is None else f"of type {type(value).__name__}"


def _rows(value: Any, place: str) -> list[Any]:
    if isinstance(value, str):
        raise SteelyardError(f"rouge: `{place}` is one string. Give a list with an entry for each row: [text].")
    if not _is_list(value):
        raise SteelyardError(f"rouge: `{place}` is {_kind(value)}. Give a list with an entry for each row.")
    return list(value)


def _texts(value: Any, place: str) -> list[str]:
    if not _is_list(value):
        return [_text(value, place)]
    texts = [_text(text, f"{place}[{index}]") for index, text in enumerate(value)]
    if not texts:
        raise SteelyardError(f"rouge: `{place}` holds no reference. Give at least one, or leave the row out.")
    return texts


def _text(value: object, place: str) -> str:
    if not isinstance(value, str):
        remedy = "Give a string, or leave the row out." if value is None else "Give a string; decode token ids first."
        raise SteelyardError(f"rouge: `{place}` is {_kind(value)}. {remedy}")
    return value

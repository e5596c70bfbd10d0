"""ROUGE that equals rouge-score on English and also handles other scripts."""

from collections.abc import Iterable, Mapping, Sequence, Set
from functools import cache
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from steelyard.errors import SteelyardError, counted
from steelyard.evals.text.tokenize import sentences, words

ROUGE_NAMES = ("rouge1", "rouge2", "rougeL", "rougeLsum")


def rouge(predictions: Iterable[str], references: Iterable[str | Sequence[str]]) -> dict[str, float]:
    """Computes ROUGE between texts and their reference texts.

    Where all letters and digits are ASCII, the scores are rouge-score's with `use_stemmer=True`, whatever the
    punctuation and symbols. Other letters, which rouge-score drops, count here, in English too: "naïve" is one word
    and "β" is a word. Scripts without spaces are compared by character. A text without words scores 0.

    `rougeLsum` takes a text's lines as its sentences. A text of one line is split at the ends of its sentences,
    which rouge-score leaves to its caller.

    Args:
        predictions: A text for each row.
        references: For each row, a text or a list of texts. With several, each metric takes its best score.

    Returns:
        `rouge1`, `rouge2`, `rougeL` and `rougeLsum`, each the mean F1 over the rows, from 0 to 1.
    """
    predicted = _rows(predictions, "predictions")
    expected = _rows(references, "references")
    if len(predicted) != len(expected):
        raise SteelyardError(
            f"rouge got {counted(len(predicted), 'prediction')} and {counted(len(expected), 'reference')}. "
            "Give one entry of `references` for each prediction; an entry may be a list of several texts."
        )
    if not predicted:
        raise SteelyardError("rouge: `predictions` is empty. Give at least one prediction and its reference text.")
    scores = [
        row_rouge(_text(predicted[index], f"predictions[{index}]"), _texts(expected[index], f"references[{index}]"))
        for index in range(len(predicted))
    ]
    return {name: fmean(row[name] for row in scores) for name in ROUGE_NAMES}


def row_rouge(prediction: str, references: Sequence[str]) -> dict[str, float]:
    """Scores one prediction. Each metric takes its best F1 over the reference texts."""
    scores = _scorer().score_multi(list(map(_tokenised, references)), _tokenised(prediction))
    return {name: float(scores[name].fmeasure) for name in ROUGE_NAMES}


def _tokenised(text: str) -> str:
    """Puts each sentence on a line, with spaces between its words, which is how `_scorer` takes a text."""
    return "\n".join(" ".join(words(sentence)) for sentence in sentences(text))


@cache
def _scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    # Its own tokenizer drops all letters outside ASCII, and logs through absl, which configures the root logger.
    return RougeScorer(ROUGE_NAMES, tokenizer=SimpleNamespace(tokenize=str.split))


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
        raise SteelyardError(f"rouge: `{place}` holds no reference text. Give at least one, or leave the row out.")
    return texts


def _text(value: object, place: str) -> str:
    if not isinstance(value, str):
        remedy = "Give a string, or leave the row out." if value is None else "Give a string; decode token ids first."
        raise SteelyardError(f"rouge: `{place}` is {_kind(value)}. {remedy}")
    return value

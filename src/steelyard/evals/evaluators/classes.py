"""Classification: multiple choice in which every row's choices are all the labels, with calibration."""

from collections import defaultdict
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np

from steelyard.data.choices import EncodedQuestion
from steelyard.data.formats.questions import ClassReader
from steelyard.data.rows.fields import Row, RowError, shown
from steelyard.errors import SteelyardError
from steelyard.evals.evaluator import EvalData
from steelyard.evals.evaluators.choices import ChoiceEvaluator, argmax_shares
from steelyard.evals.results import mean_and_stderr
from steelyard.example import Floats
from steelyard.logging import warn

_MAX_DENSE_CLASSES = 100
_CONFIDENCE_BINS = 15


class ClassEvaluator(ChoiceEvaluator):
    def _reader(self, data: EvalData) -> ClassReader:
        reader = ClassReader(data.settings, data.label_names)
        if not reader.labels:
            found = set()
            for row in data.rows():
                with suppress(RowError):  # the encoder reports it, with the other bad rows
                    if isinstance(row, Row):
                        found.add(reader.label_of(row.fields))
            reader.labels = sorted(label for label in found if label is not None)
        _check_labels(reader.labels, reader.column)
        self.labels = reader.labels
        return reader

    def _results(self, question: EncodedQuestion, logliks: Floats) -> dict[str, Any]:
        results = super()._results(question, logliks)
        results["prediction"] = self.labels[results["prediction"]]
        results["probabilities"] = dict(zip(self.labels, results["probabilities"], strict=True))
        return results

    def _stats(self, question: EncodedQuestion, logliks: Floats) -> list[float]:
        """Returns accuracy's moments, NLL, Brier score, overconfidence by bin, and F1's two counts by class.

        A row without a label adds nothing to them.
        """
        count = 1.0 if question.gold else 0.0
        truth = np.bincount(question.gold, minlength=len(self.labels))
        predicted = argmax_shares(logliks) * count
        acc = float(predicted @ truth)
        logprobs = logliks - np.logaddexp.reduce(logliks)
        probabilities = np.exp(logprobs) * count
        nll = -logprobs[question.gold].sum()
        brier = np.square(probabilities - truth).sum()
        confidence = probabilities.max()
        confidence_bin = np.minimum(np.floor(confidence * _CONFIDENCE_BINS), _CONFIDENCE_BINS - 1)
        overconfidence = np.where(np.arange(_CONFIDENCE_BINS) == confidence_bin, 1.0, 0.0) * (confidence - acc)
        true_positives = predicted * truth
        predicted_plus_true = predicted + truth
        return [count, acc, acc**2, nll, brier, *overconfidence, *true_positives, *predicted_plus_true]

    def _metrics(self, sums: Floats) -> dict[str, float]:
        if not sums[0]:
            return {}
        moments, calibration, by_class = np.split(sums, [3, 5 + _CONFIDENCE_BINS])  # in the order of `_stats`
        nll, brier, *overconfidence = (calibration / sums[0]).tolist()
        true_positives, predicted_plus_true = by_class.reshape(2, -1)
        present = predicted_plus_true > 0
        f1 = 2 * true_positives[present] / predicted_plus_true[present]
        metrics = {"macro_f1": float(f1.mean()), "ece": sum(map(abs, overconfidence)), "brier": brier, "nll": nll}
        return mean_and_stderr("acc", *moments) | metrics

    def _extra_metrics(self, scored: list[tuple[EncodedQuestion, Floats]]) -> dict[str, Any]:
        """Counts rows as `confusion[true][predicted]`. With many classes, only the pairs that occur are listed."""
        confusion: dict[str, dict[str, float]]
        if len(self.labels) <= _MAX_DENSE_CLASSES:
            confusion = {label: dict.fromkeys(self.labels, 0.0) for label in self.labels}
        else:
            confusion = {label: defaultdict(float) for label in self.labels}
        for question, logliks in scored:
            shares = argmax_shares(logliks)
            for true, predicted in product(question.gold, np.flatnonzero(shares)):
                confusion[self.labels[true]][self.labels[predicted]] += float(shares[predicted])
        if not any(any(counts.values()) for counts in confusion.values()):
            return {}
        return {"confusion": confusion}


def _check_labels(labels: list[str], column: str) -> None:
    known = set(labels)
    has_duplicates = len(known) < len(labels)
    has_blank = not all(label.strip() for label in labels)
    if len(known) < 2 or has_duplicates or has_blank:
        raise SteelyardError(
            f"The classes in the column {column!r} are {shown(labels)}. "
            "Name two or more different ones with labels, or fix label_column."
        )
    for label in labels:
        for end, character in enumerate(label):
            prefix = label[:end]
            if character == " " and prefix in known:
                warn(f"The label {label!r} begins with the label {prefix!r}, so it can never score higher. Rename one.")
                break


EVALUATOR = ClassEvaluator

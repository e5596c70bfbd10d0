"""Multiple choice, and classification as its special case."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from steelyard.batching.targets import Floats
from steelyard.data.choices import EncodedQuestion
from steelyard.data.dataset import Examples, arrays_of
from steelyard.evals.results import Evaluation, Runner, mean_and_error
from steelyard.evals.scoring import token_details

_MOST_IN_FULL_TABLE = 100


class ChoiceSet:
    """Choices that tie for first place share the point, so that their order never matters."""

    def __init__(self, asked: list[EncodedQuestion], examples: Examples, decode: Callable[[int], str] | None) -> None:
        """`decode` is given where each token's score is wanted."""
        self.asked, self.examples, self._decode = asked, examples, decode
        self.answers: Sequence[Any] = [list(map(int, row.right)) for row in asked]

    def __call__(self, runner: Runner) -> Evaluation:
        flat, details = np.zeros(len(self.examples)), {}
        for index, scored in runner.scores(self.examples):
            flat[index] = scored.logprobs.sum()
            if self._decode:
                tokens, weights, *_ = arrays_of(self.examples, index)
                details[index] = token_details(tokens[weights != 0], scored, self._decode)
        logliks = [flat[row.first : row.first + len(row.lengths)] for row in self.asked]

        def results() -> Iterator[tuple[Mapping[str, Any], dict[str, Any]]]:
            for row, own in zip(self.asked, logliks, strict=True):
                extra = {"token_details": [details[row.first + i] for i in range(len(own))]} if details else {}
                yield row.fields, {"choice_logliks": own.tolist(), **self._results(row, own), **extra}

        terms = np.array([self._terms(row, own) for row, own in zip(self.asked, logliks, strict=True)])
        return Evaluation(terms, self._metrics, results, self._tables(logliks))

    def _results(self, row: EncodedQuestion, logliks: Floats) -> dict[str, Any]:
        own = {"prediction": int(logliks.argmax()), "probabilities": _softmax(logliks).tolist()}
        return own | ({"correct": _winners(logliks)[row.right].sum()} if row.right else {})

    def _terms(self, row: EncodedQuestion, logliks: Floats) -> list[float]:
        plain, normed = (float(_winners(values)[row.right].sum()) for values in (logliks, logliks / row.lengths))
        return [bool(row.right), plain, plain**2, normed, normed**2]

    def _metrics(self, sums: Floats) -> dict[str, float]:
        return mean_and_error("acc", sums[0], *sums[1:3]) | mean_and_error("acc_norm", sums[0], *sums[3:5])

    def _tables(self, logliks: list[Floats]) -> dict[str, Any]:
        return {}


class ClassSet(ChoiceSet):
    def __init__(
        self, asked: list[EncodedQuestion], examples: Examples, decode: Callable[[int], str] | None, labels: list[str]
    ) -> None:
        super().__init__(asked, examples, decode)
        self.labels = labels

    def _results(self, row: EncodedQuestion, logliks: Floats) -> dict[str, Any]:
        own = super()._results(row, logliks)
        probabilities = dict(zip(self.labels, own["probabilities"], strict=True))
        return own | {"prediction": self.labels[own["prediction"]], "probabilities": probabilities}

    def _terms(self, row: EncodedQuestion, logliks: Floats) -> list[float]:
        truth = np.bincount(row.right, minlength=len(self.labels))
        predicted = _winners(logliks) * bool(row.right)
        credit = float(predicted @ truth)
        return [bool(row.right), credit, credit**2, *(predicted * truth), *(predicted + truth)]

    def _metrics(self, sums: Floats) -> dict[str, float]:
        if not sums[0]:
            return {}
        hits, mentions = sums[3:].reshape(2, -1)
        f1 = 2 * hits[mentions > 0] / mentions[mentions > 0]
        return mean_and_error("acc", *sums[:3]) | {"macro_f1": float(f1.mean())}

    def _tables(self, logliks: list[Floats]) -> dict[str, Any]:
        """`confusion[true label][predicted label]` counts rows. Of many classes, it lists only the pairs that occur."""
        zeros = dict.fromkeys(self.labels if len(self.labels) <= _MOST_IN_FULL_TABLE else (), 0.0)
        confusion = {label: defaultdict(float, zeros) for label in self.labels}
        for row, own in zip(self.asked, logliks, strict=True):
            shares = _winners(own)
            for true, predicted in product(row.right, np.flatnonzero(shares)):
                confusion[self.labels[true]][self.labels[predicted]] += float(shares[predicted])
        if not any(any(counts.values()) for counts in confusion.values()):
            return {}
        return {"confusion": {label: dict(counts) if zeros else counts for label, counts in confusion.items()}}


def _winners(values: Floats) -> Floats:
    """Each choice's share of the point. A score that is not a number wins nothing."""
    top = values == values.max()
    return top / max(top.sum(), 1)


def _softmax(values: Floats) -> Floats:
    return np.exp(values - np.logaddexp.reduce(values))

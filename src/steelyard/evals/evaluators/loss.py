"""Loss sets."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from steelyard.batching.targets import Floats
from steelyard.colours import token_texts
from steelyard.data.dataset import ExampleArrays, Examples, arrays_of, columns_of, meta_of, place_of
from steelyard.evals.results import Evaluation, Runner, TokenScores
from steelyard.evals.scoring import token_details
from steelyard.losses.terms import token_losses

_SAMPLES, _SAMPLE_TOKENS = 4, 240


class LossSet:
    def __init__(self, examples: Examples, tokenizer: Any, *, details: bool, with_places: bool) -> None:
        """`with_places` is for examples whose meta is not their whole row."""
        self.examples, self._tokenizer = examples, tokenizer
        self.answers: Sequence[Any] = ()
        self._details, self._with_places = details, with_places
        _, self._firsts, self._row_of = np.unique(columns_of(examples)["row"], return_index=True, return_inverse=True)
        index = columns_of(examples)
        negative = np.flatnonzero(index["negative"])[: _SAMPLES // 2].tolist()
        self._sampled = list(dict.fromkeys([*negative, *np.flatnonzero(index["top_weight"])[:_SAMPLES].tolist()]))[
            :_SAMPLES
        ]
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self._special = [*tokenizer.all_special_ids, *(id_ for id_, token in added.items() if token.special)]
        self._bytes = [self._text_bytes(arrays_of(examples, index)) for index in range(len(examples))]

    def __call__(self, runner: Runner) -> Evaluation:
        terms = np.zeros((len(self._firsts), 9))
        samples: dict[int, dict[str, Any]] = {}
        details: dict[int, list[dict[str, object]]] = {}
        for index, scored in runner.scores(self.examples):
            tokens, weights, *_ = arrays_of(self.examples, index)
            tokens, weights = tokens[weights != 0], weights[weights != 0]
            losses, positive = token_losses(scored.log_odds, weights), weights > 0
            in_text = positive & ~np.isin(tokens, self._special)
            terms[self._row_of[index]] += (
                *(weights[positive] @ losses[positive], weights[positive].sum()),
                *(-weights[~positive] @ losses[~positive], -weights[~positive].sum()),
                *(losses[positive].sum(), scored.on_top[positive].sum(), positive.sum()),
                *(losses[in_text].sum(), self._bytes[index]),
            )
            if index in self._sampled:
                samples[index] = self._sample(index, scored)
            if self._details:
                details[index] = token_details(tokens, scored, self._tokenizer.decode)

        def results() -> Iterator[tuple[Mapping[str, Any], dict[str, Any]]]:
            for row, first in enumerate(self._firsts.tolist()):
                own: dict[str, Any] = {"loss": None, **_metrics(terms[row]), "total_weight": terms[row, [1, 3]].sum()}
                if self._with_places:
                    own["place"] = place_of(self.examples, first)
                if self._details:
                    stop = self._firsts[row + 1] if row + 1 < len(self._firsts) else len(self.examples)
                    own["token_details"] = [token for i in range(first, stop) for token in details.get(i, ())]
                yield meta_of(self.examples, first), own

        return Evaluation(terms, _metrics, results, samples=[samples[index] for index in sorted(samples)])

    def _sample(self, index: int, scored: TokenScores) -> dict[str, Any]:
        """A stretch of one example, from a little before its first weight. Context has no log-probability."""
        tokens, weights, *_ = arrays_of(self.examples, index)
        logprobs = np.full(len(tokens), None)
        logprobs[weights != 0] = scored.logprobs.tolist()
        start = max(int(np.flatnonzero(weights)[0]) - _SAMPLE_TOKENS // 4, 0)
        shown = slice(start, start + _SAMPLE_TOKENS)
        texts = token_texts(tokens[shown].tolist(), self._tokenizer.decode)
        columns = {"texts": texts, "weights": weights[shown].tolist(), "logprobs": logprobs[shown].tolist()}
        return {"place": place_of(self.examples, index), **columns}

    def _text_bytes(self, example: ExampleArrays) -> int:
        """The UTF-8 length of the positive tokens' text."""
        counted = (example.weights > 0) & ~np.isin(example.tokens, self._special)
        borders = np.flatnonzero(np.diff(counted, prepend=False, append=False)).reshape(-1, 2)

        def length(start: int, stop: int) -> int:
            tokens = example.tokens[start:stop].tolist()
            return len(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False).encode())

        # Decoding from the token before keeps a leading space, which some decoders drop.
        return sum(length(max(start - 1, 0), stop) - length(max(start - 1, 0), start) for start, stop in borders)


def _metrics(sums: Floats) -> dict[str, float]:
    positive, positive_weight, negative, negative_weight, nats, hits, count, text_nats, size = sums.tolist()
    metrics = {}
    if positive_weight or negative_weight:
        metrics["loss"] = (positive + negative) / (positive_weight + negative_weight)
    if positive_weight:
        metrics["positive_loss"] = positive / positive_weight
        metrics["perplexity"] = math.inf if nats / count > 700 else math.exp(nats / count)
        metrics["token_accuracy"] = hits / count
    if size > 0:
        metrics["bits_per_byte"] = text_nats / math.log(2) / size
    if negative_weight:
        metrics["negative_loss"] = negative / negative_weight
    return metrics

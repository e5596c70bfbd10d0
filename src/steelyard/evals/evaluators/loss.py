"""The loss of a set and of its named parts, its KL divergences, and for pairs the preference accuracy."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from steelyard.colours import token_texts
from steelyard.data.groups.ids import any_in_group
from steelyard.data.store.schema import MAX_PARTS
from steelyard.data.store.table import (
    Examples,
    arrays_of,
    columns_of,
    meta_of,
    parts_of,
    place_of,
    skipping,
    stats_of,
    token_offsets,
)
from steelyard.errors import SteelyardError, counted
from steelyard.evals.distributions.kl import Divergences
from steelyard.evals.evaluator import EvalData, Evaluator
from steelyard.evals.excerpts import EXCERPT, keeps_excerpts, loss_excerpt
from steelyard.evals.preferences import NUM_STATS, Preferences, preference_metrics
from steelyard.evals.results import Evaluation, RowResult
from steelyard.evals.runner import Runner, TokenScores
from steelyard.example import Floats
from steelyard.logging import warn
from steelyard.losses.terms import token_losses

# The report shows this many token maps, of this many tokens. Each begins a little before the worst tokens.
_TOKEN_MAPS = 4
_MAP_TOKENS = 240
_CONTEXT_TOKENS = 60
_LARGEST_EXPONENT = 700  # `math.exp` overflows a little above this


class _TokenSums(NamedTuple):
    """The first statistics of a row."""

    positive_loss: float
    positive_weight: float
    negative_loss: float
    negative_weight: float
    # These three are of the positive tokens, without their weights.
    nll: float
    correct: float
    tokens: float
    # These two leave out the special tokens as well.
    text_nll: float
    text_bytes: float


# A row's statistics are its `_TokenSums`, then those of `Preferences`, then two for each mean that only some sets have.
_NUM_TOKEN_SUMS = len(_TokenSums._fields)
_NUM_FIXED = _NUM_TOKEN_SUMS + NUM_STATS


class LossEvaluator(Evaluator):
    def __init__(self, data: EvalData) -> None:
        self.examples = data.examples()
        self._tokenizer = data.tokenizer
        self._with_details = data.settings.token_details
        self._with_places = data.encoded is not None  # tokenised data lacks the text that would identify a row
        columns = columns_of(self.examples)
        is_in_weighted_row = any_in_group(columns["top_weight"] > 0, columns["row"])
        unweighted = len(np.unique(columns["row"][~is_in_weighted_row]))
        if not is_in_weighted_row.any():
            raise SteelyardError("No row has a weighted token, so there is no loss. Check the weights and max_length.")
        if unweighted:
            warn(f"Evaluation set {data.name} has {counted(unweighted, 'row')} with no weight, and so with no loss.")
        _, self._first_of_row, self._row_of = np.unique(columns["row"], return_index=True, return_inverse=True)

        self.preferences = Preferences(self.examples)
        self.divergences = Divergences(self.preferences.examples)
        self._parts = _reported_parts(self.examples)

        # Where each example begins in an array with a value for every weighted token of the set.
        self._offsets = token_offsets(self.examples)
        added = getattr(data.tokenizer, "added_tokens_decoder", {})
        self._special = [*data.tokenizer.all_special_ids, *(id_ for id_, token in added.items() if token.special)]
        self._bytes = [self._text_bytes(index) for index in range(len(self.examples))]

    def __call__(self, runner: Runner) -> Evaluation:
        assert self.preferences is not None
        assert self.divergences is not None
        # The weighted means that only some sets have. Each takes two more statistics: its sum and its weight.
        means = [*self.divergences.samples, *(f"loss/part={name}" for name in self._parts)]
        stats = np.zeros((len(self._first_of_row), _NUM_FIXED + 2 * len(means)))
        metrics_of = partial(_metrics, means=means)
        details = {}
        unmasked_logprobs = {}
        log_odds = np.zeros(self._offsets[-1], np.float32)  # which rows are worst is known only at the end
        if self.divergences.samples:
            all_scores = runner.score(self.divergences.numbered, self.divergences.readout())
        else:
            all_scores = runner.score(self.preferences.examples)
        for index, scores in all_scores:
            tokens, weights, *_ = arrays_of(self.examples, index)
            divergences = list(self.divergences.of_example(index, scores).values())
            if self.preferences.pairs:
                # For pairs, the masked tokens of rejected answers are scored too. The loss must leave them out.
                unmasked_logprobs[index] = scores.logprobs
                has_weight = weights[arrays_of(self.preferences.examples, index).weights != 0] != 0
                scores = scores.at(has_weight)
                divergences = [values[has_weight] for values in divergences]
            if means:
                stats[self._row_of[index], _NUM_FIXED:] += self._weighted_sums(index, scores.log_odds, divergences)
            stats[self._row_of[index], :_NUM_TOKEN_SUMS] += self._token_sums(index, scores)
            log_odds[self._offsets[index] : self._offsets[index + 1]] = scores.log_odds
            if self._with_details:
                details[index] = scores.details(tokens[weights != 0], self._tokenizer)
        for index, values in self.preferences.stats(unmasked_logprobs).items():
            stats[self._row_of[index], _NUM_TOKEN_SUMS:_NUM_FIXED] += values
        with_excerpts = keeps_excerpts()

        def row_results() -> Iterator[RowResult]:
            starts = self._first_of_row.tolist()
            for sums, start, stop in zip(stats, starts, [*starts[1:], len(self.examples)], strict=True):
                token_sums = _TokenSums(*sums[:_NUM_TOKEN_SUMS])
                total_weight = token_sums.positive_weight + token_sums.negative_weight
                results: dict[str, Any] = {"loss": None, **metrics_of(sums), "total_weight": total_weight}
                if self._with_places:
                    results["place"] = place_of(self.examples, start)
                if self._with_details:
                    results["token_details"] = []
                    for index in range(start, stop):
                        results["token_details"] += details.get(index, [])
                if with_excerpts:
                    results[EXCERPT] = loss_excerpt(skipping(self.examples, ()), range(start, stop), self._tokenizer)
                yield meta_of(self.examples, start), results

        return Evaluation(stats, metrics_of, row_results, token_maps=self._token_maps(stats, log_odds))

    def _token_sums(self, index: int, scores: TokenScores) -> _TokenSums:
        tokens, weights, *_ = arrays_of(self.examples, index)
        tokens = tokens[weights != 0]
        weights = weights[weights != 0]
        losses = token_losses(scores.log_odds, weights)
        positive = weights > 0
        in_text = positive & ~np.isin(tokens, self._special)
        return _TokenSums(
            positive_loss=float(weights[positive] @ losses[positive]),
            positive_weight=weights[positive].sum(),
            negative_loss=float(-weights[~positive] @ losses[~positive]),
            negative_weight=-weights[~positive].sum(),
            nll=losses[positive].sum(),
            correct=scores.is_argmax[positive].sum(),
            tokens=positive.sum(),
            text_nll=losses[in_text].sum(),
            text_bytes=self._bytes[index],
        )

    def _weighted_sums(self, index: int, log_odds: Floats, divergences: list[Floats]) -> list[float]:
        """Returns an example's sum and weight for each divergence, and then for the loss of each part."""
        all_weights = arrays_of(self.examples, index).weights
        weights = all_weights[all_weights != 0]
        sizes = np.abs(weights)
        sums = []
        for values in divergences:
            sums += [sizes @ values, sizes.sum()]
        parts = parts_of(self.examples, index)
        parts = parts[all_weights != 0] if len(parts) else np.zeros(len(weights), dtype=np.uint8)
        losses = sizes * token_losses(log_odds, weights)
        for number in range(1, len(self._parts) + 1):
            sums += [losses[parts == number].sum(), sizes[parts == number].sum()]
        return sums

    def _token_maps(self, stats: Floats, log_odds: Floats) -> list[dict[str, Any]]:
        """Picks examples for the report's token maps, from the rows with the worst loss and the worst negative loss."""
        positive, positive_weight, negative, negative_weight = stats[:, :4].T
        bounds = [*self._first_of_row.tolist(), len(self.examples)]
        chosen: dict[int, dict[str, Any]] = {}
        # Negative losses are mostly far smaller than positive ones, so half of the maps are reserved for them.
        for metric, loss, weight, limit in (
            ("negative_loss", negative, negative_weight, _TOKEN_MAPS // 2),
            ("loss", positive + negative, positive_weight + negative_weight, _TOKEN_MAPS),
        ):
            rows = np.flatnonzero(weight)
            means = np.nan_to_num(loss[rows] / weight[rows], nan=np.inf)
            for row in rows[np.argsort(-means, kind="stable")]:
                if len(chosen) == limit:
                    break
                candidates = [index for index in range(bounds[row], bounds[row + 1]) if index not in chosen]
                losses = {index: self._token_losses(index, log_odds, metric) for index in candidates}
                totals = {index: values.sum() for index, values in losses.items() if values.any()}
                if totals:
                    worst = max(totals, key=totals.__getitem__)
                    chosen[worst] = self._token_map(worst, log_odds, losses[worst])
                    chosen[worst]["metrics"] = {metric: float(loss[row] / weight[row])}
        return sorted(chosen.values(), key=lambda token_map: "negative_loss" in token_map["metrics"])

    def _token_losses(self, index: int, log_odds: Floats, metric: str) -> Floats:
        """Returns what each token adds to a metric, `[length]`. It is above 0 if the token counts, and never NaN."""
        weights = arrays_of(self.examples, index).weights
        weighted = weights != 0
        scored = log_odds[self._offsets[index] : self._offsets[index + 1]].astype(float)
        losses = np.zeros(len(weights))
        losses[weighted] = np.nan_to_num(token_losses(scored, weights[weighted]), nan=1e9).clip(1e-30, 1e9)
        if metric == "negative_loss":
            return losses * np.maximum(-weights, 0)
        return losses * np.abs(weights)

    def _token_map(self, index: int, log_odds: Floats, losses: Floats) -> dict[str, Any]:
        """Cuts out the span of an example that has the most loss, with some context before it.

        `log_odds` covers the whole set, and the result's `offset` is where the span begins in it. The run's logger
        keeps the log-odds of the first evaluation, to compare later ones with.
        """
        tokens, weights, *_ = arrays_of(self.examples, index)
        span = _MAP_TOKENS - _CONTEXT_TOKENS
        starts = np.flatnonzero(losses)
        stops = np.minimum(starts + span, len(losses))
        cumulative = np.cumsum([0, *losses])
        worst = starts[np.argmax(cumulative[stops] - cumulative[starts])]
        start = max(int(worst) - _CONTEXT_TOKENS, 0)
        shown = slice(start, start + _MAP_TOKENS)
        return {
            "place": place_of(self.examples, index),
            "start": start,
            "length": len(tokens),
            "texts": token_texts(tokens[shown].tolist(), self._tokenizer.decode),
            "weights": weights[shown].tolist(),
            "worst": int(losses[shown].argmax()),
            "log_odds": log_odds,
            "offset": int(self._offsets[index] + np.count_nonzero(weights[:start])),
        }

    def _text_bytes(self, index: int) -> int:
        """Counts the UTF-8 bytes of an example's positive tokens, without special tokens."""
        tokens, weights, *_ = arrays_of(self.examples, index)
        in_text = (weights > 0) & ~np.isin(tokens, self._special)
        spans = np.flatnonzero(np.diff(in_text, prepend=False, append=False)).reshape(-1, 2)

        def length(start: int, stop: int) -> int:
            return len(self._tokenizer.decode(tokens[start:stop].tolist(), clean_up_tokenization_spaces=False).encode())

        total = 0
        for start, stop in spans:
            # Decoding from the token before keeps a leading space, which some decoders drop.
            before = max(start - 1, 0)
            total += length(before, stop) - length(before, start)
        return total


def _reported_parts(examples: Examples) -> list[str]:
    stats = stats_of(examples)
    if stats.parts == ["reply"] and stats.chat_systems:  # a chat's only part would say no more than its loss
        return []
    if len(stats.parts) > MAX_PARTS:
        warn(f"The pieces have more than {MAX_PARTS} names, so none gets a loss of its own. Use fewer names.")
        return []
    return stats.parts


def _metrics(sums: Floats, means: list[str]) -> dict[str, float]:
    totals = _TokenSums(*sums[:_NUM_TOKEN_SUMS].tolist())
    pair_sums = sums[_NUM_TOKEN_SUMS:_NUM_FIXED]
    metrics = {}
    if totals.positive_weight or totals.negative_weight:
        total_weight = totals.positive_weight + totals.negative_weight
        metrics["loss"] = (totals.positive_loss + totals.negative_loss) / total_weight
    if totals.positive_weight:
        metrics["positive_loss"] = totals.positive_loss / totals.positive_weight
        mean_nll = totals.nll / totals.tokens
        metrics["perplexity"] = math.inf if mean_nll > _LARGEST_EXPONENT else math.exp(mean_nll)
        metrics["token_accuracy"] = totals.correct / totals.tokens
    if totals.text_bytes > 0:
        metrics["bits_per_byte"] = totals.text_nll / math.log(2) / totals.text_bytes
    if totals.negative_weight:
        metrics["negative_loss"] = totals.negative_loss / totals.negative_weight
    for name, (total, weight) in zip(means, sums[_NUM_FIXED:].reshape(-1, 2).tolist(), strict=True):
        if weight:
            metrics[name] = total / weight
    return metrics | preference_metrics(pair_sums)


EVALUATOR = LossEvaluator

"""Encodes and checks a run's data, which needs none of the model's weights."""

import math
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from steelyard.batching.layouts import shared_length
from steelyard.data.dataset import Examples, columns_of, place_of, select, stats_of
from steelyard.data.encode import examples_of
from steelyard.data.groups import held_out
from steelyard.data.masking import mask_conflicts
from steelyard.data.mixture import data_sets, named_sets
from steelyard.errors import SteelyardError, counted
from steelyard.evals.sets import eval_set_from_training, needs_whole_rows, prepare_eval_sets, warn_of_unused_generation
from steelyard.logging import warn
from steelyard.report.summary import Summary, summarise
from steelyard.settings.data import DataSettings
from steelyard.settings.training import TrainSettings
from steelyard.training.step_source import SampledSteps


class TrainData:
    """A run's training and evaluation sets.

    Attributes:
        encoded: Every row of each training set.
        steps: Draws each step from the rows that have weight and are not held out.
        labels: The classes. One that an evaluation set happens to lack must still compete there.
    """

    def __init__(
        self,
        data: Any,
        evals: Any,
        tokenizer: Any,
        config: Any,
        settings: TrainSettings,
        encoded: dict[str, Examples] | None = None,
    ) -> None:
        """`encoded` is the result of `encode_sets`, if the caller already has it."""
        given = named_sets(data)
        self.encoded = encoded or encode_sets(data, tokenizer, config, settings)
        classes = dict.fromkeys(label for examples in self.encoded.values() for label in stats_of(examples).classes)
        self.labels = settings.labels or list(classes) or None
        settings = settings.model_copy(update={"labels": self.labels})

        is_mixture = len(given) > 1
        sets = {name: _weighted(self.encoded[name], name if is_mixture else "the data") for name in self.encoded}
        derived = []  # the evaluation sets that are made of training data: kind, training set, examples
        if settings.holdout:
            for name, (trained, held) in held_out(sets, settings.holdout, settings.seed).items():
                sets[name] = trained
                if len(held):
                    derived.append(("holdout", name, held))
        if settings.eval_train:
            derived += [("train", name, examples) for name, examples in sets.items()]

        self.eval_sets = prepare_eval_sets(evals, tokenizer, config, settings)
        self._evals_of_trained_rows = set()
        for kind, origin, examples in derived:
            name = f"{origin}-{kind}" if is_mixture else kind
            if any(eval_set.name == name for eval_set in self.eval_sets):
                raise SteelyardError(f"Two evaluation sets would be named {name}. Rename yours.")
            self.eval_sets.append(eval_set_from_training(name, examples, given[origin], tokenizer, config, settings))
            if kind == "train":
                self._evals_of_trained_rows.add(name)
        warn_of_unused_generation(self.eval_sets, settings)

        self.has_negatives = any(columns_of(examples)["negative"].any() for examples in sets.values())
        self.steps = SampledSteps(sets, settings)
        self.total_steps = settings.max_steps or math.ceil(settings.epochs * self.steps_per_epoch)
        self._warn_of_surprises(settings)

    @property
    def sets(self) -> dict[str, Examples]:
        """The examples that are trained on."""
        return self.steps.sets

    @property
    def steps_per_epoch(self) -> int:
        return self.steps.sampler.steps_per_epoch

    @property
    def shared_prefix(self) -> float:
        """How many leading tokens an example typically shares with another, in the most alike of a few steps."""
        medians = []
        for step in range(1, self.steps_per_epoch + 1, self.steps_per_epoch // 8 + 1):
            rows = sorted((example.tokens for example in self.steps.step(step).examples), key=np.ndarray.tolist)
            medians.append(float(np.median([shared_length(*pair) for pair in pairwise(rows)] or [0])))
        return max(medians)

    @property
    def stop_tokens(self) -> list[int]:
        return list(dict.fromkeys(token for examples in self.sets.values() for token in stats_of(examples).stop_tokens))

    @cached_property
    def summaries(self) -> dict[str, Summary]:
        evaluated = {
            eval_set.name: eval_set.evaluator.examples
            for eval_set in self.eval_sets
            if eval_set.evaluator and eval_set.name not in self._evals_of_trained_rows
        }
        sampler = self.steps.sampler
        return {name: summarise(self.encoded[name], self.sets[name], evaluated, sampler) for name in self.sets}

    def _warn_of_surprises(self, settings: TrainSettings) -> None:
        tables = [columns_of(examples) for examples in self.sets.values()]
        if not any(table["stops"].any() for table in tables):
            warn("No EOS is trained, so the model will not learn to stop. Give the end of some rows a weight.")
        if not any(table["positive"].any() for table in tables):
            warn("No token has a positive weight. Negatives alone will ruin a model: add rows of what it should write.")
        weights_cancel = settings.batch_size == 1 and settings.divide_by == "weight"
        if weights_cancel and any(np.any(table["top_weight"] != 1) for table in tables):
            warn(
                "With batch_size 1 a row's own weight cancels out, since weights are relative within a step. "
                "Raise batch_size, or set divide_by to tokens."
            )
        if not self.has_negatives and (settings.negatives in ("rows", "contrast") or settings.negative_strength != 1):
            warn("No token has a negative weight, so negatives and negative_strength have no effect.")


def encode_sets(data: Any, tokenizer: Any, config: Any, settings: TrainSettings) -> dict[str, Examples]:
    """Encodes every row of each training set."""
    encoded = {
        name: examples_of(data_set.data, tokenizer, config, data_set.settings, whole_rows=needs_whole_rows(settings))
        for name, data_set in data_sets(named_sets(data), settings, DataSettings).items()
    }
    if len(encoded) == 1:
        return encoded
    return dict(zip(encoded, mask_conflicts(list(encoded.values())), strict=True))


def _weighted(examples: Examples, name: str) -> Examples:
    weighted = columns_of(examples)["top_weight"] > 0
    if not weighted.any():
        raise SteelyardError(
            f"No row of {name} has a weighted token, so there is nothing to train. Check the weights and "
            "max_length; a row's first token cannot be trained."
        )
    if weighted.all():
        return examples
    first = place_of(examples, int(weighted.argmin()))
    warn(f"Left out {counted(int((~weighted).sum()), 'row')} with no weight (the first: {first}).")
    return select(examples, weighted)

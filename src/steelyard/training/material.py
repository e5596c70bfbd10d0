"""A run's data, encoded and checked. None of it needs the model's weights."""

from typing import Any

import numpy as np

from steelyard.batching.plan import Plan
from steelyard.data.encoding import examples_of
from steelyard.data.sets import data_set, held_out, named_sets
from steelyard.data.store import Examples, index_of, muted_across, place_of, select, tally_of
from steelyard.errors import SteelyardError, counted
from steelyard.evals.preparing import EvalSet, derived_set, prepare
from steelyard.example import Example
from steelyard.notices import notice
from steelyard.report.summary import Summary, summarise
from steelyard.settings.base import part_of
from steelyard.settings.groups import DataSettings, EvalSetSettings, TrainSettings


def encode_sets(data: Any, tokenizer: Any, config: Any, settings: TrainSettings) -> dict[str, Examples]:
    """Every row of each training set."""
    sets = {name: data_set(name, given, settings, DataSettings) for name, given in named_sets(data).items()}
    encoded = [examples_of(own.data, tokenizer, config, own.settings) for own in sets.values()]
    return dict(zip(sets, muted_across(encoded) if len(sets) > 1 else encoded, strict=True))


class Material:
    def __init__(
        self, encoded: dict[str, Examples], evals: Any, tokenizer: Any, config: Any, settings: TrainSettings
    ) -> None:
        self.encoded = encoded
        # A class that an evaluation set happens to lack must still compete there.
        classes = dict.fromkeys(label for examples in encoded.values() for label in tally_of(examples).classes)
        self.labels = settings.labels or list(classes) or None
        settings = settings.model_copy(update={"labels": self.labels})
        self.sets: dict[str, Examples] = {}  # what is trained on
        self._own_data: set[str] = set()  # the evaluation sets that are training data on purpose
        self.eval_sets: list[EvalSet] = prepare(evals, tokenizer, config, settings, settings.seed)
        for name, examples in encoded.items():
            examples = _weighted(examples, name if len(encoded) > 1 else "the data")
            derived = {}
            if settings.holdout:
                examples, derived["holdout"] = held_out(examples, settings.holdout, settings.seed)
            if settings.eval_train:
                derived["train"] = examples
            self.sets[name] = examples
            for role, own in derived.items():
                eval_name = f"{name}-{role}" if len(encoded) > 1 else role
                if any(eval_set.name == eval_name for eval_set in self.eval_sets):
                    raise SteelyardError(f"Two evaluation sets would be named {eval_name}. Rename yours.")
                self._own_data |= {eval_name} if role == "train" else set()
                own_settings = part_of(settings, EvalSetSettings)
                self.eval_sets.append(derived_set(eval_name, own, own_settings, tokenizer, config, settings.seed))
        self._warn_of_surprises(settings)
        if settings.shares and set(settings.shares) != set(self.sets):
            raise SteelyardError(
                f"shares names {', '.join(settings.shares)}, but the sets are {', '.join(self.sets)}. "
                "Give a share for each."
            )
        shares = tuple(settings.shares[name] for name in self.sets) if settings.shares else None
        sizes = tuple(map(len, self.sets.values()))
        self.plan = Plan(sizes, settings.batch_size, settings.seed, settings.shuffle, shares)
        for name, count in zip(self.sets, self.plan.counts, strict=True):
            if not count:
                raise SteelyardError(f"The share of {name} is too small for a single example. Raise it.")

    def step(self, step: int) -> list[tuple[str, Example]]:
        """A step's examples, each with the name of its set."""
        names = list(self.sets)
        return [(names[which], self.sets[names[which]][index]) for which, index in self.plan.members(step)]

    def places(self, step: int) -> list[str]:
        sets = list(self.sets.values())
        return [place_of(sets[which], index) for which, index in self.plan.members(step)]

    @property
    def stop_tokens(self) -> list[int]:
        return list(dict.fromkeys(token for own in self.sets.values() for token in tally_of(own).stop_tokens))

    def summaries(self) -> dict[str, Summary]:
        others = {
            eval_set.name: eval_set.evaluator.examples
            for eval_set in self.eval_sets
            if eval_set.evaluator and eval_set.name not in self._own_data
        }
        return {name: summarise(self.encoded[name], own, others, self.plan) for name, own in self.sets.items()}

    def _warn_of_surprises(self, settings: TrainSettings) -> None:
        indices = [index_of(examples) for examples in self.sets.values()]
        if not any(index["stops"].any() for index in indices):
            notice("No EOS is trained, so the model will not learn to stop. Give the end of some rows a weight.")
        alone = settings.batch_size == 1 and settings.divide_by == "weight"
        if alone and any(np.any(index["top_weight"] != 1) for index in indices):
            notice(
                "With batch_size 1 a row's own weight cancels out, since weights are relative within a step. "
                "Raise batch_size, or set divide_by to tokens."
            )


def _weighted(examples: Examples, name: str) -> Examples:
    weighted = index_of(examples)["top_weight"] > 0
    if not weighted.any():
        raise SteelyardError(
            f"No row of {name} has a weighted token, so there is nothing to train. Check the weights and "
            "max_length; a row's first token cannot be trained."
        )
    if weighted.all():
        return examples
    first = place_of(examples, int(weighted.argmin()))
    notice(f"Left out {counted(int((~weighted).sum()), 'row')} with no weight (the first: {first}).")
    return select(examples, weighted)

"""A run's data, encoded and checked. None of it needs the model's weights."""

from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from steelyard.batching.layouts import shared_length
from steelyard.batching.sampler import Sampler
from steelyard.data.dataset import Examples, arrays_of, columns_of, muted_across, place_of, select, stats_of
from steelyard.data.encode import examples_of
from steelyard.data.groups import contests_in, inseparable
from steelyard.data.holdout import held_out
from steelyard.data.mixture import data_sets, named_sets
from steelyard.errors import SteelyardError, counted
from steelyard.evals.sets import eval_set_from_training, needs_whole_rows, prepare_eval_sets, warn_of_unused_generation
from steelyard.example import Example
from steelyard.logging import warn
from steelyard.report.summary import Summary, summarise
from steelyard.settings.data import DataSettings
from steelyard.settings.training import TrainSettings

_MOST_ANSWERS = 64
Member = tuple[str, int]  # a set, and an index in it


def encode_sets(data: Any, tokenizer: Any, config: Any, settings: TrainSettings) -> dict[str, Examples]:
    """Every row of each training set."""
    sets = data_sets(named_sets(data), settings, DataSettings)
    whole = needs_whole_rows(settings)
    encoded = [examples_of(own.data, tokenizer, config, own.settings, whole_rows=whole) for own in sets.values()]
    return dict(zip(sets, muted_across(encoded) if len(sets) > 1 else encoded, strict=True))


class TrainData:
    """The sets of a run, and the plan of its steps.

    Attributes:
        encoded: Every row of each training set.
        sets: Those of them that are trained on: the ones that have weight and are not held out.
        labels: The classes. One that an evaluation set happens to lack must still compete there.
        groups: With a contrast, the answers to each prompt, which are drawn together.
    """

    def __init__(
        self, encoded: dict[str, Examples], data: Any, evals: Any, tokenizer: Any, config: Any, settings: TrainSettings
    ) -> None:
        classes = dict.fromkeys(label for examples in encoded.values() for label in stats_of(examples).classes)
        self.encoded, self.labels = encoded, settings.labels or list(classes) or None
        settings = settings.model_copy(update={"labels": self.labels})
        self.sets = {name: _weighted(own, name if len(encoded) > 1 else "the data") for name, own in encoded.items()}
        sides = held_out(self.sets, settings.holdout, settings.seed) if settings.holdout else {}
        origins: dict[str, str] = {}
        held, seen = {}, {}  # evaluation sets that are made of the training data
        for name in encoded:
            prefix = f"{name}-" if len(encoded) > 1 else ""
            origins |= {f"{prefix}holdout": name, f"{prefix}train": name}
            if name in sides and len(sides[name][1]):
                self.sets[name], held[f"{prefix}holdout"] = sides[name]
            if settings.eval_train:
                seen[f"{prefix}train"] = self.sets[name]
        self._seen = set(seen)
        self.eval_sets = prepare_eval_sets(evals, tokenizer, config, settings)
        for name, examples in (held | seen).items():
            if any(eval_set.name == name for eval_set in self.eval_sets):
                raise SteelyardError(f"Two evaluation sets would be named {name}. Rename yours.")
            given = named_sets(data)[origins[name]]
            self.eval_sets.append(eval_set_from_training(name, examples, given, tokenizer, config, settings))
        warn_of_unused_generation(self.eval_sets, settings)
        self._warn_of_surprises(settings)
        self.groups = _contest_groups(self.sets, settings) if settings.negatives == "contrast" else None
        self.plan = _plan(self.sets, self.groups, settings)
        self.has_negatives = any(columns_of(examples)["negative"].any() for examples in self.sets.values())
        if not self.has_negatives and (settings.negatives != "tokens" or settings.negative_strength != 1):
            warn("No token has a negative weight, so negatives and negative_strength have no effect.")

    def step(self, step: int) -> list[tuple[str, Example]]:
        """A step's examples, each with the name of its set."""
        return [(name, self.sets[name][index]) for name, index in self._members(step)]

    def place(self, step: int, number: int) -> str:
        """Where the row of one of a step's examples is."""
        name, index = self._members(step)[number]
        return place_of(self.sets[name], index)

    def _members(self, step: int) -> list[Member]:
        names = list(self.groups or self.sets)
        drawn = [(names[which], index) for which, index in self.plan.members(step)]
        return [member for name, index in drawn for member in self.groups[name][index]] if self.groups else drawn

    @property
    def mean_length(self) -> float:
        return float(np.concatenate([columns_of(examples)["length"] for examples in self.sets.values()]).mean())

    @property
    def shared_prefix(self) -> float:
        """How many leading tokens an example typically shares with another, in the most alike of a few steps."""

        def typical(step: int) -> float:
            rows = map(np.asarray, sorted(example.tokens for _, example in self.step(step)))
            return float(np.median([shared_length(*pair) for pair in pairwise(rows)] or [0]))

        return max(map(typical, range(1, self.plan.steps_per_epoch + 1, self.plan.steps_per_epoch // 8 + 1)))

    @property
    def stop_tokens(self) -> list[int]:
        return list(dict.fromkeys(token for own in self.sets.values() for token in stats_of(own).stop_tokens))

    @cached_property
    def summaries(self) -> dict[str, Summary]:
        others = {
            eval_set.name: eval_set.evaluator.examples
            for eval_set in self.eval_sets
            if eval_set.evaluator and eval_set.name not in self._seen
        }
        return {name: summarise(self.encoded[name], own, others, self.plan) for name, own in self.sets.items()}

    def _warn_of_surprises(self, settings: TrainSettings) -> None:
        indices = [columns_of(examples) for examples in self.sets.values()]
        if not any(index["stops"].any() for index in indices):
            warn("No EOS is trained, so the model will not learn to stop. Give the end of some rows a weight.")
        if not any(index["positive"].any() for index in indices):
            warn("No token has a positive weight. Negatives alone will ruin a model: add rows of what it should write.")
        alone = settings.batch_size == 1 and settings.divide_by == "weight"
        if alone and any(np.any(index["top_weight"] != 1) for index in indices):
            warn(
                "With batch_size 1 a row's own weight cancels out, since weights are relative within a step. "
                "Raise batch_size, or set divide_by to tokens."
            )


def _contest_groups(sets: dict[str, Examples], settings: TrainSettings) -> dict[str, list[list[Member]]]:
    """The answers to one prompt are drawn together, from the set of its first right one."""
    members = [(name, index) for name, examples in sets.items() for index in range(len(examples))]
    contests = contests_in([arrays_of(sets[name], index) for name, index in members])
    negative = sum(int(np.count_nonzero(columns_of(examples)["negative"])) for examples in sets.values())
    if unpaired := negative - sum(len(contest.wrong) for contest in contests):
        warn(
            f"{unpaired:,} of {counted(negative, 'example')} with negative weights are no wrong answer to a prompt "
            "that has a right one. They are trained as with negatives rows."
        )
    groups: dict[str, list[list[Member]]] = {}
    for group in inseparable(len(members), contests):
        name, index = members[group[0]]
        if len(group) > max(_MOST_ANSWERS, settings.batch_size):
            raise SteelyardError(
                f"negatives: {len(group):,} answers have the prompt of {place_of(sets[name], index)}, and a contrast "
                "would take them in one pass. Use negatives rows, or raise batch_size."
            )
        if settings.shares and any(members[other][0] != name for other in group):
            raise SteelyardError(
                "shares cannot apply where a contrast joins answers from several sets. Make them one set."
            )
        groups.setdefault(name, []).append([members[index] for index in group])
    return groups


def _plan(sets: dict[str, Examples], groups: dict[str, list[list[Member]]] | None, settings: TrainSettings) -> Sampler:
    if settings.shares and set(settings.shares) != set(sets):
        raise SteelyardError(
            f"shares names {', '.join(settings.shares)}, but the sets are {', '.join(sets)}. Give a share for each."
        )
    sizes = {name: len(own) for name, own in (groups or sets).items()}
    # As many groups as have batch_size examples on average.
    per_step = max(round(settings.batch_size * sum(sizes.values()) / sum(map(len, sets.values()))), 1)
    shares = tuple(settings.shares[name] for name in sizes) if settings.shares else None
    plan = Sampler(tuple(sizes.values()), per_step, settings.seed, settings.shuffle, shares)
    for name, count in zip(sizes, plan.counts, strict=True):
        if not count:
            raise SteelyardError(f"The share of {name} is too small for a single example. Raise it.")
    return plan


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

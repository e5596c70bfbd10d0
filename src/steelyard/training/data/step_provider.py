"""Chooses the examples of each optimizer step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from steelyard.batching.sampler import Sampler
from steelyard.data.groups.ids import chat_starts, group_members, joined_groups, row_starts
from steelyard.data.groups.joined import JoinedSets
from steelyard.data.store.table import Examples, arrays_of, lengths_of, place_of
from steelyard.errors import SteelyardError
from steelyard.example import ExampleArrays, Ints
from steelyard.losses.selection import objective_class
from steelyard.settings.training import TrainSettings

_MAX_GROUP_SIZE = 64
_SCANNED_STEPS = 5000  # how many steps are searched for the largest ones
_LARGEST_STEPS = 6
Member = tuple[str, int]  # a set's name, and an index in it
NamedExample = tuple[str, ExampleArrays]  # with its set's name


class StepData(NamedTuple):
    """The examples of one optimizer step."""

    examples: list[ExampleArrays]
    set_names: list[str]  # the training set of each example
    place: Callable[[int], str]  # gives the file and row of the example at an index, for error messages
    metrics: Mapping[str, Any] = {}  # added to the step's line of metrics.jsonl


class StepProvider(ABC):
    """Gives the training loop its data. Every rank gets all examples of a step, and so knows its denominators."""

    @abstractmethod
    def step(self, number: int) -> StepData:
        """Returns the examples of a step. Steps count from 1, and the loop asks for them in order."""

    def ends_epoch(self, step: int) -> bool:
        """Whether the step that was last asked for is an epoch's last."""
        return False

    @property
    def is_exhausted(self) -> bool:
        """Whether there can be no further step."""
        return False

    def was_exhausted(self, state: Any) -> bool:
        """Whether there could be no further step when `state_dict` returned `state`."""
        return False

    def state_at(self, step: int) -> Any:
        """Returns `state_dict` as it was after `step`, which must be the latest step or the one before it."""
        return self.state_dict()

    def state_dict(self) -> Any:
        """Returns what a checkpoint must store, as JSON. If the data depends only on the step, that is nothing."""
        return None

    def load_state_dict(self, state: Any, other_release: str | None = None) -> None:  # noqa: B027
        """Restores a state from `state_dict`. If another release of Steelyard saved it, `other_release` names it."""


class SampledSteps(StepProvider):
    """Draws steps from encoded sets, as a pure function of the data, the seed and the step.

    Attributes:
        sets: The training sets, with the column `group` if the objective has groups.
        groups: For each set, the groups of examples that must be drawn together: the objective's groups, which may
            reach into other sets, and chats with all their branches. It is empty if examples are drawn one by one.
        unit_starts: Marks the first example of each unit that counts as one in `batch_size`: a chat, or a whole row.
    """

    def __init__(self, sets: dict[str, Examples], settings: TrainSettings) -> None:
        objective = objective_class(settings)
        sets = dict(objective.grouped(JoinedSets(sets), settings, max(_MAX_GROUP_SIZE, settings.batch_size)))
        self.sets = sets
        self.groups = _groups_of(sets, settings)
        self.unit_starts = chat_starts if objective.unit == "token" else row_starts
        starts = np.concatenate([chat_starts(examples) for examples in sets.values()])
        if not starts.all():
            self.groups = _with_whole_chats(sets, self.groups, np.cumsum(starts))
        sizes = {name: len(items) for name, items in (self.groups or sets).items()}
        self._names = list(sizes)
        if settings.shares and set(settings.shares) != set(sets):
            raise SteelyardError(
                f"shares names {', '.join(settings.shares)}, but the sets are {', '.join(sets)}. Give a share for each."
            )
        # A step draws enough groups to hold `batch_size` units on average.
        units = sum(int(self.unit_starts(examples).sum()) for examples in sets.values())
        per_step = max(round(settings.batch_size * sum(sizes.values()) / units), 1)
        shares = tuple(settings.shares[name] for name in sizes) if settings.shares else None
        self.sampler = Sampler(tuple(sizes.values()), per_step, settings.seed, settings.shuffle, shares)
        for name, count in zip(sizes, self.sampler.counts, strict=True):
            if not count:
                raise SteelyardError(f"The share of {name} is too small for a single example. Raise it.")

    def step(self, number: int) -> StepData:
        draws = self._draws(number)
        members = list(chain.from_iterable(draws))

        def place(position: int) -> str:
            name, index = members[position]
            return place_of(self.sets[name], index)

        return StepData(self.arrays(draws), [name for name, _ in members], place)

    def ends_epoch(self, step: int) -> bool:
        return step % self.sampler.steps_per_epoch == 0

    def arrays(self, draws: Iterable[Sequence[Member]]) -> list[ExampleArrays]:
        return renumbered(map(self.read, draws))

    def read(self, members: Sequence[Member]) -> list[NamedExample]:
        return [(name, arrays_of(self.sets[name], index)) for name, index in members]

    @property
    def tokens_per_epoch(self) -> float:
        """The tokens that an epoch has, on average if there are `shares`."""
        totals = [int(lengths_of(examples).sum()) for examples in self.sets.values()]
        if not self.sampler.shares:
            return sum(totals)
        return float(np.dot(totals, np.divide(self.sampler.counts, self.sampler.sizes)))

    def largest(self, total_steps: int) -> list[list[ExampleArrays]]:
        """Returns the examples of a run's few steps with the most tokens, and of the step with the longest example."""
        lengths = {name: lengths_of(examples) for name, examples in self.sets.items()}
        steps = [self._draws(number) for number in range(1, min(total_steps, _SCANNED_STEPS) + 1)]
        if total_steps > _SCANNED_STEPS:  # the longest example may come in a later step
            name = max(lengths, key=lambda name: lengths[name].max())
            longest = name, int(lengths[name].argmax())
            groups = chain.from_iterable(self.groups.values())
            its_group = next((group for group in groups if longest in group), [longest])
            steps.append([its_group])
        sizes = []  # for each step, the length of each of its examples
        for draws in steps:
            sizes.append([lengths[name][index] for name, index in chain.from_iterable(draws)])
        by_tokens = sorted(range(len(steps)), key=lambda step: -sum(sizes[step]))
        by_longest = max(by_tokens, key=lambda step: max(sizes[step]))
        chosen = dict.fromkeys([*by_tokens[:_LARGEST_STEPS], by_longest])
        return [self.arrays(steps[step]) for step in chosen]

    def _draws(self, number: int) -> list[list[Member]]:
        """Returns a step's draws. A draw is a single example, or a group of examples that belong together."""
        drawn = [(self._names[set_index], index) for set_index, index in self.sampler.members(number)]
        if self.groups:
            return [self.groups[name][index] for name, index in drawn]
        return [[member] for member in drawn]


def renumbered(draws: Iterable[Sequence[NamedExample]]) -> list[ExampleArrays]:
    """Joins a step's draws, and renumbers their groups and answers, because the same one may be drawn twice."""
    numbers: dict[tuple[Any, ...], int] = {}
    examples = []
    for draw, members in enumerate(draws):
        for name, example in members:
            answer = numbers.setdefault((draw, name, example.answer), len(numbers))
            group = example.group
            if group is not None and group >= 0:
                group = numbers.setdefault((draw, group), len(numbers))
            examples.append(example._replace(group=group, answer=answer))
    return examples


def _all_members(sets: dict[str, Examples]) -> list[Member]:
    return [(name, index) for name, examples in sets.items() for index in range(len(examples))]


def _groups_of(sets: dict[str, Examples], settings: TrainSettings) -> dict[str, list[list[Member]]]:
    """Lists the objective's groups. Each is drawn from the set of its first chosen answer."""
    joined = JoinedSets(sets)
    if "group" not in joined.columns:
        return {}
    members = _all_members(sets)
    groups: dict[str, list[list[Member]]] = {}
    for indices in group_members(list(joined)):
        group = [members[index] for index in indices]
        name = group[0][0]
        if settings.shares and any(other != name for other, _ in group):
            objective = settings.negatives if settings.objective == "weighted" else settings.objective
            raise SteelyardError(
                f"shares cannot apply where {objective} joins answers from several sets. Make them one set."
            )
        groups.setdefault(name, []).append(group)
    return groups


def _with_whole_chats(
    sets: dict[str, Examples], groups: dict[str, list[list[Member]]], chat_of: Ints
) -> dict[str, list[list[Member]]]:
    """Merges groups that hold branches of the same chat. `chat_of` gives the chat of each example, over all sets."""
    members = _all_members(sets)
    position = {member: number for number, member in enumerate(members)}
    # A group is known by the position of its first member, and is drawn from that member's set.
    group_of = np.arange(len(members))
    for group in chain.from_iterable(groups.values()):
        group_of[[position[member] for member in group]] = position[group[0]]
    joined: dict[int, list[Member]] = {}
    for member, first in zip(members, joined_groups(group_of, chat_of).tolist(), strict=True):
        joined.setdefault(first, []).append(member)
    result: dict[str, list[list[Member]]] = {}
    for first in sorted(joined):
        result.setdefault(members[first][0], []).append(joined[first])
    return result

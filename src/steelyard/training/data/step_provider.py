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
_SCANNED_STEPS, _LARGEST_STEPS = 5000, 6
Member = tuple[str, int]  # a set's name, and an index in it
NamedExample = tuple[str, ExampleArrays]  # with its set's name


class StepData(NamedTuple):
    examples: list[ExampleArrays]
    set_names: list[str]  # of each example
    place: Callable[[int], str]  # tells an example's file and row, for errors
    metrics: Mapping[str, Any] = {}  # for the step's line


class StepProvider(ABC):
    """Gives the trainer its data. Every rank gets all examples of a step, and so knows its denominators."""

    @abstractmethod
    def step(self, number: int) -> StepData:
        """Returns the examples of a step. Steps count from 1, and the trainer asks for them in order."""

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
        """Returns `state_dict` as it was after the last step that was asked for, or after the one before."""
        return self.state_dict()

    def state_dict(self) -> Any:
        """Returns what a checkpoint must keep, as JSON. A pure function of the step needs nothing."""
        return None

    def load_state_dict(self, state: Any, other_release: str | None = None) -> None:  # noqa: B027
        """Goes back to where `state_dict` was called, by this release or by `other_release`."""


class SampledSteps(StepProvider):
    """Draws steps from encoded sets, as a pure function of the data, the seed and the step.

    Attributes:
        sets: The training sets, with the column `group` if the objective has groups.
        groups: What each set is drawn by, where that is not by example: the objective's groups, which may reach into
            other sets, and chats with all their branches.
        unit_starts: Marks the first example of each thing that counts as one in `batch_size`: a chat, or a whole row.
    """

    def __init__(self, sets: dict[str, Examples], settings: TrainSettings) -> None:
        objective = objective_class(settings)
        sets = dict(objective.grouped(JoinedSets(sets), settings, max(_MAX_GROUP_SIZE, settings.batch_size)))
        self.sets, self.groups = sets, _groups_of(sets, settings)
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
        # As many groups as have batch_size examples on average.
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
        """Returns the examples of a run's few largest steps, by their tokens and by their longest row."""
        lengths = {name: lengths_of(examples) for name, examples in self.sets.items()}
        steps = [self._draws(number) for number in range(1, min(total_steps, _SCANNED_STEPS) + 1)]
        if total_steps > _SCANNED_STEPS:  # the longest row may come later
            name = max(lengths, key=lambda name: lengths[name].max())
            longest = name, int(lengths[name].argmax())
            groups = (group for groups in self.groups.values() for group in groups)
            steps.append([next((group for group in groups if longest in group), [longest])])
        sizes = [[lengths[name][index] for members in draws for name, index in members] for draws in steps]
        by_tokens = sorted(range(len(steps)), key=lambda step: -sum(sizes[step]))
        by_longest = max(by_tokens, key=lambda step: max(sizes[step]))
        chosen = dict.fromkeys([*by_tokens[:_LARGEST_STEPS], by_longest])
        return [self.arrays(steps[step]) for step in chosen]

    def _draws(self, number: int) -> list[list[Member]]:
        members = [(self._names[which], index) for which, index in self.sampler.members(number)]
        return [self.groups[name][index] if self.groups else [(name, index)] for name, index in members]


def renumbered(draws: Iterable[Sequence[NamedExample]]) -> list[ExampleArrays]:
    """Joins a step's draws, and numbers their groups and answers anew, since one may be drawn twice."""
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


def _groups_of(sets: dict[str, Examples], settings: TrainSettings) -> dict[str, list[list[Member]]]:
    """Lists the objective's groups. Each is drawn from the set of its first chosen answer."""
    joined = JoinedSets(sets)
    if "group" not in joined.columns:
        return {}
    members = [(name, index) for name, examples in sets.items() for index in range(len(examples))]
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
    """Joins the groups that have branches of one chat. `chat_of` numbers the chats of all sets' examples."""
    members = [(name, index) for name, examples in sets.items() for index in range(len(examples))]
    position = {member: number for number, member in enumerate(members)}
    group_of = np.arange(len(members))  # by its first member, whose set it is drawn from
    for group in chain.from_iterable(groups.values()):
        group_of[[position[member] for member in group]] = position[group[0]]
    joined: dict[int, list[Member]] = {}
    for member, first in zip(members, joined_groups(group_of, chat_of).tolist(), strict=True):
        joined.setdefault(first, []).append(member)
    result: dict[str, list[list[Member]]] = {}
    for first in sorted(joined):
        result.setdefault(members[first][0], []).append(joined[first])
    return result

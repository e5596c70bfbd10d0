"""Draws a run's steps from streams. Each is read, encoded and shuffled in windows of `shuffle_buffer` rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from steelyard.data.encode import is_encoded
from steelyard.data.readers.mixture import SetSpec, data_sets, named_sets
from steelyard.data.readers.stream import Position, Window, windows
from steelyard.data.reading import expected_columns
from steelyard.data.rows.fields import NoUsableRows
from steelyard.data.store.table import Examples, columns_of, place_of, stats_of
from steelyard.distributed.process_group import Ranks
from steelyard.errors import SteelyardError, counted
from steelyard.evals.auto_kind import expected_eval_columns
from steelyard.logging import each_kind_once, resuming, temporarily, warn
from steelyard.losses.selection import needs_reference, needs_teacher, trains_questions
from steelyard.runs.fingerprint import fingerprint_of
from steelyard.runs.migrations import has_same_rows, warn_of_reread_rows
from steelyard.settings.base import part_of
from steelyard.settings.data import DataSettings
from steelyard.settings.evaluation import EvalSetSettings
from steelyard.settings.training import TrainSettings
from steelyard.training.data.encoding import EncodedSet, encode_sets, warn_if_ranks_differ, with_weight
from steelyard.training.data.step_provider import NamedExample, SampledSteps, StepData, StepProvider, renumbered

Encoded = TypeVar("Encoded")
_MAX_UNUSABLE_WINDOWS = 100  # one after another


class WindowEncoder(Generic[Encoded]):
    """Encodes one stream's windows, gives each kind of warning once, and counts the rows that are left out.

    Args:
        encode: Takes a window. Returns it encoded, and the number of its rows that will not be trained.
    """

    def __init__(self, name: str, encode: Callable[[Window], tuple[Encoded, int]]) -> None:
        self._name, self._encode = name, encode
        self._warnings: set[str] = set()
        self._left_out = self._reported = 0

    def encode(self, window: Window) -> Encoded:
        with each_kind_once(self._warnings):
            encoded, left_out = self._encode(window)
        self._count_left_out(left_out)
        return encoded

    def next_usable(self, windows: Iterator[Window]) -> Encoded | None:
        """Encodes the next window that has a usable row. Returns None if there are no more windows."""
        for tried, window in enumerate(windows, start=1):
            try:
                return self.encode(window)
            except NoUsableRows:
                if window.is_last or tried == _MAX_UNUSABLE_WINDOWS:
                    raise
                self._count_left_out(sum(1 for _ in window.source.read(())))
        return None

    def _count_left_out(self, rows: int) -> None:
        """Gives the running total whenever it has doubled, since each window's own warning is not repeated."""
        self._left_out += rows
        if self._left_out >= max(2 * self._reported, 1):
            warn(f"So far, the stream {self._name} has left out {counted(self._left_out, 'row')}.")
            self._reported = self._left_out


class StreamedSteps(StepProvider):
    """Rank 0 reads the streams and sends each step to the others, which read only the first windows.

    A single set's steps are those of `SampledSteps` if it fits in one window. In a mixture, each set begins again by
    itself when it ends.

    Attributes:
        first_windows: The start of each set, which stands for it in the data's summary and the memory estimate.
    """

    def __init__(self, data: Any, tokenizer: Any, config: Any, settings: TrainSettings, ranks: Ranks) -> None:
        given = named_sets(data)
        _check_settings(settings, list(given))
        self.settings, self.ranks = settings, ranks
        self._is_resuming = resuming.get()  # which must hold for the later windows too
        self._streams = {
            name: _SetStream(name, number, given[name], each, (tokenizer, config), settings)
            for number, (name, each) in enumerate(data_sets(given, settings, EvalSetSettings).items())
        }
        self.first_windows = {name: stream.encoded for name, stream in self._streams.items()}
        for name, stream in self._streams.items():
            warn_if_ranks_differ(stream.fingerprint, name, ranks)
        if settings.eval_train:
            rows = settings.shuffle_buffer
            warn(f"Under stream, eval_train evaluates the first window of each set, of {rows:,} rows.")
        self._flags = {"ends_epoch": False, "is_exhausted": False}
        self._last_step, self._state_before = 0, self.state_dict()

    def step(self, number: int) -> StepData:
        self._last_step, self._state_before = number, self.state_dict()
        with temporarily(resuming, self._is_resuming):
            draws, places, self._flags = self.ranks.on_main(self._draw, may_take_long=False)
        return StepData(renumbered(draws), [name for draw in draws for name, _ in draw], places.__getitem__)

    def ends_epoch(self, step: int) -> bool:
        return self._flags["ends_epoch"]

    @property
    def is_exhausted(self) -> bool:
        return self._flags["is_exhausted"]

    def was_exhausted(self, state: Any) -> bool:
        return state["flags"]["is_exhausted"]

    def state_at(self, step: int) -> Any:
        return self._state_before if step < self._last_step else self.state_dict()

    def load_state_dict(self, state: Any, other_release: str | None = None) -> None:
        def seek() -> None:
            for name, stream in self._streams.items():
                stream.load_state_dict(state["sets"][name], other_release)

        with temporarily(resuming, self._is_resuming):
            self.ranks.on_main(seek)
        self._flags = state["flags"]

    def state_dict(self) -> dict[str, Any]:
        return {"sets": {name: stream.state_dict() for name, stream in self._streams.items()}, "flags": self._flags}

    def _draw(self) -> tuple[list[list[NamedExample]], list[str], dict[str, bool]]:
        streams, shares = self._streams.values(), self.settings.shares
        draws, places, size, ends_epoch = [], [], 0, False
        while size < self.settings.batch_size and not ends_epoch:
            if not (left := [stream for stream in streams if not stream.is_exhausted]):
                break
            # The set that is furthest behind its share comes next.
            stream = min(left, key=lambda stream: (stream.drawn + 0.5) / shares.get(stream.name, 1))
            examples, their_places, units = stream.draw()
            draws.append(examples)
            places += their_places
            size, ends_epoch = size + units, len(streams) == 1 and stream.ends_epoch
            if stream.is_exhausted and len(left) > 1:
                warn(f"The set {stream.name} has ended and cannot be read again, so the run goes on without it.")
        return draws, places, {"ends_epoch": ends_epoch, "is_exhausted": all(each.is_exhausted for each in streams)}


class _SetStream:
    """One set's current window, and how much of it has been drawn. A draw is an example, a group or a chat."""

    _taken: int
    _order: Sequence[int]
    _unit_starts: NDArray[np.bool_]

    def __init__(
        self, name: str, number: int, given: Any, parsed: SetSpec[Any], model: tuple[Any, Any], settings: TrainSettings
    ) -> None:
        data, set_settings = parsed.data, parsed.settings
        if is_encoded(data):
            raise SteelyardError("stream reads rows, and these are examples in memory already. Leave stream out.")
        check_streamable(settings.model_copy(update=dict(set_settings)), "Leave stream out")
        self.name, self.drawn, self._number, self._data, self._set_settings = name, 0, number, data, set_settings
        self._overrides = given if type(given) is dict else {}
        self._model = model  # the tokenizer and the config
        self._settings = settings.model_copy(update={"shares": {}, "progress": False})
        self._is_mixed = len(settings.shares) > 1
        self._encoder, self._windows = WindowEncoder(name, self._encode), self._open()
        if (window := next(self._windows, None)) is None:
            raise SteelyardError(f"There are no rows in the set {name}. A generator can be read only once.")
        self._enter(*self._encoder.encode(window))

    @property
    def ends_epoch(self) -> bool:
        return self._taken == len(self._order) and self._window.ends_epoch

    @property
    def is_exhausted(self) -> bool:
        return self._taken == len(self._order) and self._window.is_last

    def draw(self) -> tuple[list[NamedExample], list[str], int]:
        """Returns the next draw's examples, their places, and how much they count for in `batch_size`."""
        if self._taken == len(self._order) and (following := self._encoder.next_usable(self._windows)):
            self._enter(*following)
        index, steps = self._order[self._taken], self._steps
        members = steps.groups[self.name][index] if steps.groups else [(self.name, index)]
        self._taken, self.drawn = self._taken + 1, self.drawn + 1
        units = max(sum(int(self._unit_starts[member]) for _, member in members), 1)
        return steps.read(members), [place_of(steps.sets[self.name], member) for _, member in members], units

    def state_dict(self) -> dict[str, Any]:
        return {
            "start": self._window.start,
            "taken": self._taken,
            "drawn": self.drawn,
            "fingerprint": self.fingerprint,
            "rows": stats_of(self.encoded.examples).rows_digest,
        }

    def load_state_dict(self, state: dict[str, Any], other_release: str | None) -> None:
        """Goes to a window by the state of `datasets`, or else by reading up to it, and checks its fingerprint."""
        start = Position(*state["start"])
        # That state leaves out a shuffle buffer's rows, so it does not always lead back.
        origins = [Position(start.epoch)] if start.state is None else [start, Position(start.epoch)]
        if self._window.start[:2] == start[:2]:  # the same epoch and row
            origins = []
        for origin in origins:
            if not isinstance(self._data, Iterator):
                self._windows = self._open(origin)
            with suppress(NoUsableRows if origin.state is None else SteelyardError):
                if window := next((each for each in self._windows if each.start[:2] >= start[:2]), None):
                    self._enter(*self._encoder.encode(window))
            if self.fingerprint == state["fingerprint"]:
                break
        is_same = self.fingerprint == state["fingerprint"]
        stats = stats_of(self.encoded.examples)
        if other_release and not is_same and has_same_rows(other_release, state.get("rows"), stats):
            warn_of_reread_rows(f"the stream {self.name}", other_release, has_digest="rows" in state)
            is_same = True
        if self._window.start[:2] != start[:2] or not is_same:
            raise SteelyardError(
                f"resume: the stream {self.name} does not give the rows that it gave after its first {start.rows:,}. "
                "Give the same data in the same order, from its start, and a seed to whatever shuffles it."
            )
        self._taken = min(state["taken"], len(self._order))  # another release may have made more examples
        self.drawn = state["drawn"]

    def _open(self, start: Position | None = None) -> Iterator[Window]:
        settings = self._set_settings
        expected = expected_eval_columns(settings) if trains_questions(self._settings) else expected_columns(settings)
        size = self._settings.shuffle_buffer
        return windows(self._data, part_of(settings, DataSettings), size, expected, start)

    def _encode(self, window: Window) -> tuple[tuple[Window, EncodedSet, SampledSteps], int]:
        settings, name = self._settings, self.name
        encoded = encode_sets({name: self._overrides | {"data": window.source}}, *self._model, settings)[name]
        examples = encoded.examples
        steps = SampledSteps({name: with_weight(examples, name)}, settings)
        is_whole = window.ends_epoch and not window.start.rows and not self._is_mixed
        if columns_of(examples)["negative"].any() and not is_whole:
            warn(
                f"Under stream, negative rows meet only the positive rows of their own set and window of "
                f"{settings.shuffle_buffer:,}. Give good and bad answers in one row, as chosen and rejected."
            )
        return (window, encoded, steps), rows_left_out(examples, steps.sets[name])

    def _enter(self, window: Window, encoded: EncodedSet, steps: SampledSteps) -> None:
        self._window, self.encoded, self._steps, self._taken = window, encoded, steps, 0
        self._unit_starts, self.fingerprint = steps.unit_starts(steps.sets[self.name]), fingerprint_of(encoded.examples)
        seed = [self._settings.seed, self._number, window.start.epoch]
        if window.start.rows:  # the first window's seed is that of `Sampler`
            seed.append(window.start.rows)
        (size,) = steps.sampler.sizes
        self._order = np.random.RandomState(seed).permutation(size).tolist() if self._settings.shuffle else range(size)


def rows_left_out(encoded: Examples, trained: Examples) -> int:
    """Counts the rows that were read for `encoded` and have no example in `trained`."""
    return stats_of(encoded).rows - len(np.unique(columns_of(trained)["row"]))


def check_streamable(settings: TrainSettings, remedy: str) -> None:
    """Refuses what needs all rows before the first step."""
    has_choices = trains_questions(settings)
    if needs_reference(settings):
        reason = "The reference model, of dpo, kto, anchor and keep_tokens, scores every row first"
    elif needs_teacher(settings):
        reason = "The teacher scores every row first, unless the rows come from score"
    elif settings.reward_column:
        reason = "reward_column compares rollouts that may be far apart"
    elif has_choices and settings.label_column and not (settings.labels or settings.label_names):
        reason = "Without labels, the classes are those of all rows"
    elif has_choices and settings.shots and not settings.shots_data:
        reason = "Without shots_data, the few-shot examples are the first rows"
    else:
        return
    raise SteelyardError(f"{reason}, so the data cannot be streamed. {remedy}.")


def _check_settings(settings: TrainSettings, names: list[str]) -> None:
    if not settings.max_steps:
        raise SteelyardError("stream needs max_steps, since the learning rate's schedule must know the run's length.")
    if settings.holdout:
        raise SteelyardError("holdout is drawn from all rows, which stream never has. Give a set of its own in evals.")
    if (len(names) > 1 or settings.shares) and set(settings.shares) != set(names):
        raise SteelyardError(f"Streams have no size to be drawn by. Set shares for each of {', '.join(names)}.")

"""Draws a run's steps from streams. Each stream is read, encoded and shuffled one buffer of rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from steelyard.data.encode import is_encoded
from steelyard.data.readers.mixture import SetSpec, data_sets, named_sets
from steelyard.data.readers.stream import Buffer, Position, read_buffers
from steelyard.data.reading import expected_columns
from steelyard.data.rows.fields import NoUsableRows
from steelyard.data.store.table import Examples, columns_of, place_of, stats_of
from steelyard.distributed.process_group import Ranks
from steelyard.errors import SteelyardError, counted
from steelyard.evals.auto_kind import expected_eval_columns
from steelyard.logging import each_kind_once, resuming, temporarily, warn
from steelyard.losses.selection import needs_reference_model, needs_teacher, trains_questions
from steelyard.runs.fingerprint import fingerprint_of
from steelyard.runs.migrations import has_same_rows, warn_of_reread_rows
from steelyard.settings.base import part_of
from steelyard.settings.data import DataSettings
from steelyard.settings.evaluation import EvalSetSettings
from steelyard.settings.training import TrainSettings
from steelyard.training.data.encoding import EncodedSet, encode_sets, warn_if_ranks_differ, with_weight
from steelyard.training.data.step_provider import NamedExample, SampledSteps, StepData, StepProvider, renumbered

Encoded = TypeVar("Encoded")
_MAX_UNUSABLE_BUFFERS = 100  # one after another


class BufferEncoder(Generic[Encoded]):
    """Encodes one stream's buffers, gives each kind of warning once, and counts the rows that are left out.

    Args:
        encode: Takes a buffer, and returns its encoding and the number of its rows that will not be trained.
    """

    def __init__(self, name: str, encode: Callable[[Buffer], tuple[Encoded, int]]) -> None:
        self._name = name
        self._encode = encode
        self._warnings: set[str] = set()
        self._left_out = 0
        self._reported = 0

    def encode(self, buffer: Buffer) -> Encoded:
        with each_kind_once(self._warnings):
            encoded, left_out = self._encode(buffer)
        self._count_left_out(left_out)
        return encoded

    def next_usable(self, buffers: Iterator[Buffer]) -> Encoded | None:
        """Encodes the next buffer that has a usable row. Returns None if there are no more buffers."""
        for tried, buffer in enumerate(buffers, start=1):
            try:
                return self.encode(buffer)
            except NoUsableRows:
                if buffer.is_last or tried == _MAX_UNUSABLE_BUFFERS:
                    raise
                self._count_left_out(sum(1 for _ in buffer.reader.read(())))
        return None

    def _count_left_out(self, rows: int) -> None:
        """Warns with the running total whenever it has doubled, because a buffer's own warning is given only once."""
        self._left_out += rows
        if self._left_out >= max(2 * self._reported, 1):
            warn(f"So far, the stream {self._name} has left out {counted(self._left_out, 'row')}.")
            self._reported = self._left_out


class StreamedSteps(StepProvider):
    """Provides steps from streams.

    Rank 0 reads the streams and sends each step to the other ranks, which read only the first buffer of each set.
    A single set that fits in one buffer gives the same steps as `SampledSteps`. In a mixture, each set starts again
    on its own when it ends.

    Attributes:
        first_buffers: The first buffer of each set. It represents the set in the data's summary and memory estimate.
    """

    def __init__(self, data: Any, tokenizer: Any, config: Any, settings: TrainSettings, ranks: Ranks) -> None:
        given = named_sets(data)
        _check_settings(settings, list(given))
        self.settings = settings
        self.ranks = ranks
        self._is_resuming = resuming.get()  # kept because later buffers must be encoded in the same way
        self._streams: dict[str, _SetStream] = {}
        for number, (name, spec) in enumerate(data_sets(given, settings, EvalSetSettings).items()):
            self._streams[name] = _SetStream(name, number, given[name], spec, tokenizer, config, settings)
        self.first_buffers = {name: stream.encoded for name, stream in self._streams.items()}
        for name, stream in self._streams.items():
            warn_if_ranks_differ(stream.fingerprint, name, ranks)
        if settings.eval_train:
            rows = settings.shuffle_buffer
            warn(f"Under stream, eval_train evaluates the first buffer of each set, of {rows:,} rows.")
        self._flags = {"ends_epoch": False, "is_exhausted": False}
        self._last_step = 0
        self._state_before = self.state_dict()

    def step(self, number: int) -> StepData:
        self._last_step = number
        self._state_before = self.state_dict()
        with temporarily(resuming, self._is_resuming):
            draws, places, self._flags = self.ranks.on_main(self._draw, may_take_long=False)
        set_names = [name for name, _ in chain.from_iterable(draws)]
        return StepData(renumbered(draws), set_names, places.__getitem__)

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
        """Returns the next step's draws, the place of each example, and the flags that hold after the step."""
        streams = self._streams.values()
        shares = self.settings.shares
        draws = []
        places = []
        size = 0
        ends_epoch = False
        while size < self.settings.batch_size and not ends_epoch:
            left = [stream for stream in streams if not stream.is_exhausted]
            if not left:
                break
            # The set that is furthest behind its share comes next.
            stream = min(left, key=lambda stream: (stream.drawn + 0.5) / shares.get(stream.name, 1))
            examples, their_places, units = stream.draw()
            draws.append(examples)
            places += their_places
            size += units
            ends_epoch = len(streams) == 1 and stream.ends_epoch
            if stream.is_exhausted and len(left) > 1:
                warn(f"The set {stream.name} has ended and cannot be read again, so the run goes on without it.")
        return draws, places, {"ends_epoch": ends_epoch, "is_exhausted": all(each.is_exhausted for each in streams)}


class _SetStream:
    """One set's current buffer, and how much of it has been drawn. A draw is an example, a group or a chat."""

    _taken: int  # how many draws have been taken from the current buffer
    _order: Sequence[int]  # the order in which its draws are taken
    _unit_starts: NDArray[np.bool_]

    def __init__(
        self,
        name: str,
        number: int,
        given: Any,
        parsed: SetSpec[Any],
        tokenizer: Any,
        config: Any,
        settings: TrainSettings,
    ) -> None:
        data = parsed.data
        set_settings = parsed.settings
        if is_encoded(data):
            raise SteelyardError("stream reads rows, and these are examples in memory already. Leave stream out.")
        check_streamable(settings.model_copy(update=dict(set_settings)), "Leave stream out")
        self.name = name
        self.drawn = 0
        self._number = number
        self._data = data
        self._set_settings = set_settings
        self._overrides = given if type(given) is dict else {}
        self._tokenizer = tokenizer
        self._config = config
        self._settings = settings.model_copy(update={"shares": {}, "progress": False})
        self._is_mixed = len(settings.shares) > 1
        self._encoder = BufferEncoder(name, self._encode)
        self._buffers = self._open()
        buffer = next(self._buffers, None)
        if buffer is None:
            raise SteelyardError(f"There are no rows in the set {name}. A generator can be read only once.")
        self._enter(*self._encoder.encode(buffer))

    @property
    def ends_epoch(self) -> bool:
        return self._taken == len(self._order) and self._buffer.ends_epoch

    @property
    def is_exhausted(self) -> bool:
        return self._taken == len(self._order) and self._buffer.is_last

    def draw(self) -> tuple[list[NamedExample], list[str], int]:
        """Returns the next draw's examples, their places, and how much they count for in `batch_size`."""
        if self._taken == len(self._order):
            following = self._encoder.next_usable(self._buffers)
            if following:
                self._enter(*following)
        index = self._order[self._taken]
        steps = self._steps
        members = steps.groups[self.name][index] if steps.groups else [(self.name, index)]
        self._taken += 1
        self.drawn += 1
        units = max(sum(int(self._unit_starts[member]) for _, member in members), 1)
        return steps.read(members), [place_of(steps.sets[self.name], member) for _, member in members], units

    def state_dict(self) -> dict[str, Any]:
        return {
            "start": self._buffer.start,
            "taken": self._taken,
            "drawn": self.drawn,
            "fingerprint": self.fingerprint,
            "rows": stats_of(self.encoded.examples).rows_digest,
        }

    def load_state_dict(self, state: dict[str, Any], other_release: str | None) -> None:
        """Returns to a saved position, and checks that the stream still has the same rows there."""
        start = Position(*state["start"])
        if not self._is_at(start):
            self._seek(start, state["fingerprint"])
        is_same = self.fingerprint == state["fingerprint"]
        stats = stats_of(self.encoded.examples)
        if other_release and not is_same and has_same_rows(other_release, state.get("rows"), stats):
            warn_of_reread_rows(f"the stream {self.name}", other_release, has_digest="rows" in state)
            is_same = True
        if not self._is_at(start) or not is_same:
            raise SteelyardError(
                f"resume: the stream {self.name} does not give the rows that it gave after its first {start.rows:,}. "
                "Give the same data in the same order, from its start, and a seed to whatever shuffles it."
            )
        self._taken = min(state["taken"], len(self._order))  # another release may have made more examples
        self.drawn = state["drawn"]

    def _is_at(self, start: Position) -> bool:
        return (self._buffer.start.epoch, self._buffer.start.rows) == (start.epoch, start.rows)

    def _seek(self, start: Position, fingerprint: Any) -> None:
        """Goes to the buffer at `start`: by the state that `datasets` saved, or else by reading up to it."""
        epoch_start = Position(start.epoch)
        # That state leaves out the rows in the dataset's own shuffle buffer, so it does not always lead back.
        origins = [epoch_start] if start.state is None else [start, epoch_start]
        for origin in origins:
            if not isinstance(self._data, Iterator):
                self._buffers = self._open(origin)
            ignored = NoUsableRows if origin.state is None else SteelyardError
            with suppress(ignored):
                for buffer in self._buffers:
                    if (buffer.start.epoch, buffer.start.rows) >= (start.epoch, start.rows):
                        self._enter(*self._encoder.encode(buffer))
                        break
            if self.fingerprint == fingerprint:
                return

    def _open(self, start: Position | None = None) -> Iterator[Buffer]:
        settings = self._set_settings
        expected = expected_eval_columns(settings) if trains_questions(self._settings) else expected_columns(settings)
        size = self._settings.shuffle_buffer
        return read_buffers(self._data, part_of(settings, DataSettings), size, expected, start)

    def _encode(self, buffer: Buffer) -> tuple[tuple[Buffer, EncodedSet, SampledSteps], int]:
        settings = self._settings
        name = self.name
        data = {name: self._overrides | {"data": buffer.reader}}
        encoded = encode_sets(data, self._tokenizer, self._config, settings)[name]
        examples = encoded.examples
        steps = SampledSteps({name: with_weight(examples, name)}, settings)
        is_whole = buffer.ends_epoch and not buffer.start.rows and not self._is_mixed
        if columns_of(examples)["negative"].any() and not is_whole:
            warn(
                "Under stream, negative rows are compared only with positive rows in the same set and the same buffer "
                f"of {settings.shuffle_buffer:,} rows. Give good and bad answers in one row, as chosen and rejected."
            )
        return (buffer, encoded, steps), rows_left_out(examples, steps.sets[name])

    def _enter(self, buffer: Buffer, encoded: EncodedSet, steps: SampledSteps) -> None:
        """Makes `buffer` the current one, and shuffles its draws."""
        self._buffer = buffer
        self.encoded = encoded
        self._steps = steps
        self._taken = 0
        self._unit_starts = steps.unit_starts(steps.sets[self.name])
        self.fingerprint = fingerprint_of(encoded.examples)
        seed = [self._settings.seed, self._number, buffer.start.epoch]
        if buffer.start.rows:  # only later buffers add to the seed, so that the first is shuffled as by `Sampler`
            seed.append(buffer.start.rows)
        (size,) = steps.sampler.sizes
        self._order = range(size)
        if self._settings.shuffle:
            self._order = np.random.RandomState(seed).permutation(size).tolist()


def rows_left_out(encoded: Examples, trained: Examples) -> int:
    """Counts the rows that were read for `encoded` and have no example in `trained`."""
    return stats_of(encoded).rows - len(np.unique(columns_of(trained)["row"]))


def check_streamable(settings: TrainSettings, remedy: str) -> None:
    """Refuses settings that need all rows before the first step."""
    has_choices = trains_questions(settings)
    if needs_reference_model(settings):
        reason = "With dpo, kto, anchor or keep_tokens, a reference model must score all rows before training"
    elif needs_teacher(settings):
        reason = "The teacher must score all rows before training (rows from sy.score need no teacher)"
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
        raise SteelyardError("holdout needs all rows at once, so it cannot be used with stream. Use evals instead.")
    if (len(names) > 1 or settings.shares) and set(settings.shares) != set(names):
        raise SteelyardError(f"Streams cannot be mixed by their sizes. Set shares for each of {', '.join(names)}.")

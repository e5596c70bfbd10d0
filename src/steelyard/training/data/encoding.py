"""Encodes a run's training sets for its objective, and splits off their holdouts, once for all ranks."""

import json
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from steelyard.data.encode import check_tokenizer, examples_of, is_encoded
from steelyard.data.groups.compare import with_answers_compared
from steelyard.data.groups.holdout import Candidates, held_out_rows
from steelyard.data.groups.ids import any_in_group
from steelyard.data.holdout_rows import RowSurvey, selected_rows, survey_of
from steelyard.data.readers.mixture import SetSpec, data_sets, named_sets
from steelyard.data.readers.opening import DataReader, open_reader
from steelyard.data.reading import expected_columns, rollout_rows
from steelyard.data.rows.fields import NoUsableRows, Row
from steelyard.data.scores.stored import with_stored_scores
from steelyard.data.store.builder import is_memory_mapped
from steelyard.data.store.table import Examples, columns_of, lengths_of, place_of, select, stats_of, with_stats
from steelyard.data.tokens.limits import vocabulary_size
from steelyard.distributed.process_group import ALONE, Ranks
from steelyard.errors import SteelyardError, counted
from steelyard.evals.auto_kind import asks_for_generation
from steelyard.example import Ints
from steelyard.logging import about_set, warn, without_warnings
from steelyard.losses.selection import objective_class, purpose_of
from steelyard.settings.data import DataSettings
from steelyard.settings.evaluation import EvalSetSettings
from steelyard.settings.training import TrainSettings
from steelyard.training.data.questions import encode_questions

Result = TypeVar("Result")
_MAX_HOLDOUT_DRAWS = 100
_MAX_SENT_TOKENS = 10**8  # a broadcast must fit in a GPU's memory


@dataclass(frozen=True)
class EncodedSet:
    """A training set, with the weights that the objective trains with.

    Attributes:
        examples: The examples of every row that is not held out. Their statistics count the held-out rows too.
        rows: The rows behind the examples. They are kept only if an evaluation will generate from them.
        holdout: The rows that were held out, encoded in the same way.
    """

    examples: Examples
    rows: list[Row] | None = None
    holdout: "EncodedSet | None" = None


def encode_sets(
    data: Any, tokenizer: Any, config: Any, settings: TrainSettings, ranks: Ranks = ALONE
) -> dict[str, EncodedSet]:
    """Encodes each training set, with the weights of the run's objective, and splits off its holdout."""
    check_tokenizer(tokenizer)
    objective = objective_class(settings)
    settings_class = EvalSetSettings if objective.unit == "question" else DataSettings
    specs: Mapping[str, SetSpec[Any]] = data_sets(named_sets(data), settings, settings_class)
    encoders = {name: _SetEncoder(name, spec, tokenizer, config, settings, ranks) for name, spec in specs.items()}

    holdouts = _holdouts(encoders, settings) if settings.holdout else {}
    sets = {}
    for name, encoder in encoders.items():
        with about(name, len(encoders)):
            sets[name] = encoder.encode(holdouts.get(name))
    compared = [each.examples for each in sets.values()]
    if len(sets) > 1 and objective.unit != "question":
        compared = with_answers_compared(compared, cuts_alike=objective.unit == "answer" or objective.compares_answers)
    for (name, each), examples in zip(sets.items(), compared, strict=True):
        examples = objective.reweighted(examples)
        if purpose_of(settings).reads_scores:
            vocabulary = vocabulary_size(tokenizer, config)
            with about(name, len(sets)):
                skip = specs[name].settings.skip_bad_rows
                examples = with_stored_scores(examples, tokenizer, vocabulary, skip_bad_rows=skip)
        sets[name] = replace(each, examples=examples)
    return sets


def about(name: str, num_sets: int) -> AbstractContextManager[None]:
    """Makes the warnings inside the block name their training set, if there are several sets."""
    return about_set(f"Training set {name}") if num_sets > 1 else nullcontext()


class _Holdout(NamedTuple):
    rows: Ints  # the indices of the held-out rows
    encoded: EncodedSet


def _holdouts(encoders: Mapping[str, "_SetEncoder"], settings: TrainSettings) -> dict[str, _Holdout]:
    """Draws and encodes the holdouts. If all rows of a holdout turn out to be too long, it draws other rows."""
    candidates = {}
    for name, encoder in encoders.items():
        with about(name, len(encoders)):
            candidates[name] = encoder.candidates()
    for _ in range(_MAX_HOLDOUT_DRAWS):
        rows_by_set = held_out_rows(candidates, settings.holdout, settings.seed)
        drawn = {name: rows for name, rows in rows_by_set.items() if len(rows)}
        holdouts = {}
        for name, rows in drawn.items():
            try:
                holdouts[name] = _Holdout(rows, encoders[name].held_out(rows))
            except NoUsableRows:
                candidates[name] = candidates[name].without(rows)
        if len(holdouts) == len(drawn):
            return holdouts
    raise SteelyardError("holdout finds no row that can be evaluated. Raise max_length, or check the rows without it.")


class _SetEncoder:
    """Encodes one set, and splits off its holdout.

    Plain rows are split before they are tokenised. Questions, and data that is already encoded, are split afterwards.
    """

    def __init__(
        self, name: str, spec: SetSpec[Any], tokenizer: Any, config: Any, settings: TrainSettings, ranks: Ranks
    ) -> None:
        self._name = name
        self._tokenizer = tokenizer
        self._config = config
        self._settings = settings
        self._set_settings = spec.settings
        self._ranks = ALONE if is_encoded(spec.data) else ranks
        self._data = _compared_across_ranks(spec.data, name, ranks)
        unit = objective_class(settings).unit
        self._has_questions = unit == "question"
        self._has_rows = not self._has_questions and not is_encoded(spec.data)
        self._whole: Examples | None = None  # all examples, if the set is split after it is encoded
        self._survey: RowSurvey | None = None
        self._opened: DataReader | None = None
        self._generates = asks_for_generation(settings) and self._has_rows
        if unit == "answer" and spec.settings.prompt_weight:
            raise SteelyardError(
                f"prompt_weight cannot apply to {settings.objective}, which judges answers. Leave it out."
            )

    def candidates(self) -> Candidates:
        """Returns the rows that may be held out."""
        if not self._has_rows:
            self._whole = self._examples(self._data, self._set_settings)
            return Candidates.of_examples(self._whole)
        purpose = purpose_of(self._settings)
        reader = self._reader()
        self._survey = self._ranks.on_main(
            lambda: survey_of(
                reader, self._tokenizer, self._config, self._set_settings, purpose, self._settings.holdout
            )
        )
        return self._survey.candidates

    def held_out(self, rows: Ints) -> EncodedSet:
        """Encodes the given rows of `candidates` as a holdout. Rows that have no weight are left out."""
        if self._whole is not None:
            held = EncodedSet(select(self._whole, np.isin(columns_of(self._whole)["row"], rows)))
        else:
            with about_set(f"The holdout of {self._name}"):
                held = self._selection(rows, is_held=True, keeps_rows=self._generates)
        with without_warnings():
            return replace(held, examples=with_weight(held.examples, self._name))

    def encode(self, holdout: _Holdout | None) -> EncodedSet:
        """Encodes all rows that are not in `holdout`."""
        keeps_rows = self._generates and self._settings.eval_train
        if holdout is None and self._whole is not None:
            return EncodedSet(self._whole)
        if holdout is None:
            data = self._reader() if keeps_rows or self._opened else self._data
            return self._encode_rows(data, self._set_settings, keeps_rows=keeps_rows)
        held = holdout.encoded
        if self._whole is not None:
            is_held = np.isin(columns_of(self._whole)["row"], holdout.rows)
            return EncodedSet(select(self._whole, ~is_held), holdout=held)

        assert self._survey is not None
        trained = self._selection(holdout.rows, is_held=False, keeps_rows=keeps_rows)
        stats = stats_of(trained.examples)
        held_stats = stats_of(held.examples)
        held_stats.rows_digest = self._survey.rows_digest
        of_all_rows = replace(
            stats,
            rows=self._survey.num_rows,
            skipped=stats.skipped + held_stats.skipped,
            classes=stats.label_names or sorted({*stats.classes, *held_stats.classes}),
            rows_digest=self._survey.rows_digest,
            is_plain_text=stats.is_plain_text and held_stats.is_plain_text and not held_stats.warnings,
        )
        return EncodedSet(with_stats(trained.examples, of_all_rows), trained.rows, held)

    def _selection(self, held_rows: Ints, *, is_held: bool, keeps_rows: bool) -> EncodedSet:
        """Encodes `held_rows` if `is_held`, or else all other rows."""
        assert self._survey is not None
        chosen = np.isin(np.arange(self._survey.num_rows), held_rows) == is_held
        reader = selected_rows(self._reader(), self._set_settings, chosen)
        return self._encode_rows(
            reader, self._set_settings.model_copy(update={"max_rows": None}), keeps_rows=keeps_rows
        )

    def _reader(self) -> DataReader:
        """Opens the rows. Unless they are in files or a dataset, it reads them once, since a loader may shuffle."""
        if self._opened is None:
            reader = open_reader(self._data, self._set_settings)
            if not reader.files and reader.dataset is None:
                rows = reader.rows(expected_columns(self._set_settings), self._set_settings)
                reader = reader.holding(list(rows))
            self._opened = reader
        return self._opened

    def _encode_rows(self, data: Any, settings: DataSettings, *, keeps_rows: bool) -> EncodedSet:
        def read_rows() -> list[Row]:
            with without_warnings():  # encoding has already given the same warnings
                return [row for row in rollout_rows(data, expected_columns(settings), settings) if isinstance(row, Row)]

        examples = self._examples(data, settings)
        rows = _on_main(read_rows, self._ranks) if keeps_rows else None
        return EncodedSet(examples, rows)

    def _examples(self, data: Any, settings: Any) -> Examples:
        def encode() -> Examples:
            if self._has_questions:
                return encode_questions(self._name, data, self._tokenizer, self._config, settings)
            progress = self._settings.progress and self._ranks.is_main
            purpose = purpose_of(self._settings)._replace(with_digest=bool(self._settings.out))
            return examples_of(data, self._tokenizer, self._config, settings, purpose, progress=progress)

        def is_worth_sending(examples: Examples) -> bool:
            return not is_memory_mapped(examples) and lengths_of(examples).sum() <= _MAX_SENT_TOKENS

        return _on_main(encode, self._ranks, is_worth_sending)


def with_weight(examples: Examples, name: str) -> Examples:
    """Leaves out the examples that have no weighted token."""
    weighted = columns_of(examples)["top_weight"] > 0
    if not weighted.any():
        raise NoUsableRows(
            f"No row of {name} has a weighted token, so there is nothing to train. Check the weights and "
            "max_length; a row's first token cannot be trained."
        )
    if weighted.all():
        return examples
    # The objective may use an earlier turn only as context. Nothing is lost then, so that needs no warning.
    is_empty = ~any_in_group(weighted, columns_of(examples)["answer"])
    if is_empty.any():
        count = len(np.unique(columns_of(examples)["row"][is_empty]))
        first = place_of(examples, int(is_empty.argmax()))
        warn(f"Left out {counted(count, 'row')} with no weight (the first: {first}).")
    return select(examples, weighted)


def warn_if_ranks_differ(start: Any, name: str, ranks: Ranks) -> None:
    """Compares the ranks' copies of a set. `start` is its first row on this rank, or a fingerprint."""
    if any(other != start for other in ranks.all_gather(start)):
        warn(
            f"The ranks were given different rows as {name}, and only those of rank 0 are trained. Give all rows to "
            "every rank; Steelyard splits each step among them."
        )


def _compared_across_ranks(data: Any, name: str, ranks: Ranks) -> Any:
    """Warns if the ranks have different first rows, as when a script has split the data. Returns all of the data."""
    # Another iterable may wrap a generator, whose first row would then be lost.
    can_peek = isinstance(data, list | tuple | Iterator) or hasattr(data, "with_format")
    if ranks.size == 1 or not can_peek or isinstance(data, Mapping) or is_encoded(data):
        return data
    first = list(islice(data, 1))
    warn_if_ranks_differ(json.dumps(first, default=lambda _: None, skipkeys=True), name, ranks)
    return chain(first, data) if isinstance(data, Iterator) else data


def _on_main(
    compute: Callable[[], Result], ranks: Ranks, is_worth_sending: Callable[[Result], bool] = lambda _: True
) -> Result:
    """Computes a result on rank 0, and sends it to the other ranks.

    If it is not worth sending or cannot be pickled, they call `compute` too, which may find it in the cache.
    """
    if ranks.size == 1:
        return compute()
    results = []

    def compute_and_pack() -> bytes | None:
        results.append(compute())
        if is_worth_sending(results[0]):
            with suppress(pickle.PicklingError, TypeError, AttributeError):  # a row's meta may be any object
                return pickle.dumps(results[0])
        return None

    packed = ranks.on_main(compute_and_pack)
    if not results:
        results.append(pickle.loads(packed) if packed else compute())
    return results[0]

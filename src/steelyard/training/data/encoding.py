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
from steelyard.data.readers.opening import DataReader, open_source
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
_MOST_DRAWS = 100
_MAX_SENT_TOKENS = 10**8  # a broadcast passes through a GPU's memory whole


@dataclass(frozen=True)
class EncodedSet:
    """A training set, with the weights that the objective trains with.

    Attributes:
        examples: Those of every row that is not held out. Their statistics count all rows.
        rows: The rows that they were made of, if an evaluation will generate from those.
    """

    examples: Examples
    rows: list[Row] | None = None
    holdout: "EncodedSet | None" = None


def encode_sets(
    data: Any, tokenizer: Any, config: Any, settings: TrainSettings, ranks: Ranks = ALONE
) -> dict[str, EncodedSet]:
    check_tokenizer(tokenizer)
    objective = objective_class(settings)
    specs: Mapping[str, SetSpec[Any]] = data_sets(
        named_sets(data), settings, EvalSetSettings if objective.unit == "question" else DataSettings
    )
    encoders = {name: _SetEncoder(name, spec, (tokenizer, config), settings, ranks) for name, spec in specs.items()}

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
    """Names a training set in the warnings inside, if there are several."""
    return about_set(f"Training set {name}") if num_sets > 1 else nullcontext()


class _Holdout(NamedTuple):
    rows: Ints  # their numbers
    encoded: EncodedSet


def _holdouts(encoders: Mapping[str, "_SetEncoder"], settings: TrainSettings) -> dict[str, _Holdout]:
    """Draws and encodes the holdouts. Where all rows of one turn out to be too long, others are drawn."""
    candidates = {}
    for name, encoder in encoders.items():
        with about(name, len(encoders)):
            candidates[name] = encoder.candidates()
    for _ in range(_MOST_DRAWS):
        drawn = {
            name: rows for name, rows in held_out_rows(candidates, settings.holdout, settings.seed).items() if len(rows)
        }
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
    """Encodes one set. Its rows are split before they are tokenised; examples and questions are split afterwards."""

    def __init__(
        self, name: str, spec: SetSpec[Any], model: tuple[Any, Any], settings: TrainSettings, ranks: Ranks
    ) -> None:
        """`model` is the tokenizer and the config."""
        self._name = name
        self._model = model
        self._settings = settings
        self._set_settings = spec.settings
        self._ranks = ALONE if is_encoded(spec.data) else ranks
        self._data = _compared_across_ranks(spec.data, name, ranks)
        unit = objective_class(settings).unit
        self._has_questions = unit == "question"
        self._has_rows = not self._has_questions and not is_encoded(spec.data)
        self._whole: Examples | None = None
        self._survey: RowSurvey | None = None
        self._opened: DataReader | None = None
        self._generates = asks_for_generation(settings) and self._has_rows
        if unit == "answer" and spec.settings.prompt_weight:
            raise SteelyardError(
                f"prompt_weight cannot apply to {settings.objective}, which judges answers. Leave it out."
            )

    def candidates(self) -> Candidates:
        if not self._has_rows:
            self._whole = self._examples(self._data, self._set_settings)
            return Candidates.of_examples(self._whole)
        arguments = (*self._model, self._set_settings, purpose_of(self._settings), self._settings.holdout)
        source = self._source()
        self._survey = self._ranks.on_main(lambda: survey_of(source, *arguments))
        return self._survey.candidates

    def held_out(self, rows: Ints) -> EncodedSet:
        """Encodes some rows of `candidates`, without those that have no weight."""
        if self._whole is not None:
            held = EncodedSet(select(self._whole, np.isin(columns_of(self._whole)["row"], rows)))
        else:
            with about_set(f"The holdout of {self._name}"):
                held = self._selection(rows, is_held=True, keeps_rows=self._generates)
        with without_warnings():
            return replace(held, examples=with_weight(held.examples, self._name))

    def encode(self, holdout: _Holdout | None) -> EncodedSet:
        keeps_rows = self._generates and self._settings.eval_train
        if holdout is None and self._whole is not None:
            return EncodedSet(self._whole)
        if holdout is None:
            data = self._source() if keeps_rows or self._opened else self._data
            return self._part(data, self._set_settings, keeps_rows=keeps_rows)
        held = holdout.encoded
        if self._whole is not None:
            return EncodedSet(select(self._whole, ~np.isin(columns_of(self._whole)["row"], holdout.rows)), None, held)

        assert self._survey is not None
        trained = self._selection(holdout.rows, is_held=False, keeps_rows=keeps_rows)
        stats, held_stats = stats_of(trained.examples), stats_of(held.examples)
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
        assert self._survey is not None
        chosen = np.isin(np.arange(self._survey.num_rows), held_rows) == is_held
        source = selected_rows(self._source(), self._set_settings, chosen)
        return self._part(source, self._set_settings.model_copy(update={"max_rows": None}), keeps_rows=keeps_rows)

    def _source(self) -> DataReader:
        """Opens the rows so that they come in the same order each time, which a loader that shuffles would not do."""
        if self._opened is None:
            source = open_source(self._data, self._set_settings)
            if not source.files and source.dataset is None:
                source = source.holding(list(source.rows(expected_columns(self._set_settings), self._set_settings)))
            self._opened = source
        return self._opened

    def _part(self, data: Any, settings: DataSettings, *, keeps_rows: bool) -> EncodedSet:
        def read_rows() -> list[Row]:
            with without_warnings():  # encoding has given them
                return [row for row in rollout_rows(data, expected_columns(settings), settings) if isinstance(row, Row)]

        return EncodedSet(self._examples(data, settings), _on_main(read_rows, self._ranks) if keeps_rows else None)

    def _examples(self, data: Any, settings: Any) -> Examples:
        def encode() -> Examples:
            if self._has_questions:
                return encode_questions(self._name, data, *self._model, settings)
            progress = self._settings.progress and self._ranks.is_main
            purpose = purpose_of(self._settings)._replace(with_digest=bool(self._settings.out))
            return examples_of(data, *self._model, settings, purpose, progress=progress)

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
    # An earlier turn that the objective takes as context is no loss.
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
    """Looks at the first row of data that a script may have split by rank, and returns the data whole."""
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
    """Has rank 0 compute a result and send it. Where it is not sent, the others compute it, or find it in the cache."""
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

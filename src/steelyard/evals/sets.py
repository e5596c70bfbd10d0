"""Reads, checks and tokenises evaluation sets, once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from steelyard.data.dataset import Examples, columns_of, meta_of, place_of, stats_of
from steelyard.data.encode import examples_of
from steelyard.data.mixture import data_sets
from steelyard.data.prompts import row_of_example
from steelyard.data.rows import BadRow, Row
from steelyard.data.sources import Source, open_source
from steelyard.data.templates import label_names_of
from steelyard.errors import SteelyardError
from steelyard.evals.auto_kind import expected_columns_of, generates, kind_of
from steelyard.evals.evaluator import EvalSet, generation_set, loss_set, question_set
from steelyard.evals.evaluators.generate import GenerationSet
from steelyard.example import Example
from steelyard.logging import warn
from steelyard.settings.base import Settings, named
from steelyard.settings.evaluation import EvalSetSettings, GenerateSettings
from steelyard.settings.training import TrainSettings

_TEMPLATE_SETTINGS = ("prompt", "completion", "label_column", "labels", "reference_column")


def prepare(evals: Any, tokenizer: Any, config: Any, shared: Settings, seed: int, plain: str = "loss") -> list[EvalSet]:
    """`evals` maps names to data, to dicts of `data` and settings, or to functions.

    `plain` is the kind of a set that shows no sign of another.
    """
    with _naming("evals"):
        evals = named(evals) if evals else {}
    if not isinstance(evals, Mapping):
        raise SteelyardError('evals must map names to data, as in {"val": "val.jsonl"}.')
    sets = []
    # The split that is trained on is no default for evaluation.
    not_inherited = ("split",) if isinstance(shared, TrainSettings) else ()
    for name, own in data_sets(evals, shared, EvalSetSettings, not_inherited).items():
        given = evals[name]
        if callable(own.data):
            sets.append(EvalSet(name, own.settings, function=own.data))
            continue
        with _naming(f"Evaluation set {name}"):
            inherited = [key for key in _TEMPLATE_SETTINGS if type(given) is not dict or key not in given]
            sets.append(_prepared(name, own.data, own.settings, inherited, tokenizer, config, seed, plain))
    return sets


def remark_on_unused_generation(sets: Sequence[EvalSet], shared: Settings) -> None:
    """For settings of generation that were given to all sets, or to one, and that no set will follow."""
    generating = any(isinstance(eval_set.evaluator, GenerationSet) for eval_set in sets)
    for name in (*GenerateSettings.model_fields, "time_budget"):
        common = getattr(shared, name)
        others = (getattr(own.settings, name) for own in sets if not isinstance(own.evaluator, GenerationSet))
        if (common is not None and not generating) or any(value != common for value in others):
            warn(f"{name} has no effect on a set that does not generate. Give it metrics, such as rouge.")


def prompt_rows(data: Any, settings: EvalSetSettings) -> tuple[list[Row | BadRow], dict[str, list[str]]]:
    """Rows to generate for, and the names of their labels."""
    if is_encoded(data):
        return [row_of_example(example, f"row {i}") for i, example in enumerate(data[: settings.max_rows])], {}
    source = open_source(data, settings)
    return list(source.rows(expected_columns_of(settings), settings)), label_names_of(source.label_names, settings)


def derived_set(
    name: str,
    examples: Examples,
    settings: EvalSetSettings,
    tokenizer: Any,
    config: Any,
    seed: int,
    *,
    whole_rows: bool,
) -> EvalSet:
    """A part of the training data as an evaluation set: generated or of classes as the settings say, or of loss.

    `whole_rows` tells that each example's meta is its row, whose own text is then the prompt and the reference.
    """
    with _naming(f"Evaluation set {name}"):
        if generates(settings):
            right = np.flatnonzero(columns_of(examples)["positive"])
            asked: list[Row | BadRow] = [
                Row(meta_of(examples, i), place_of(examples, i))
                if whole_rows
                else row_of_example(examples[i], place_of(examples, i))
                for i in right[np.unique(columns_of(examples)["row"][right], return_index=True)[1]].tolist()
            ]
            names = label_names_of({settings.label_column or "": stats_of(examples).label_names}, settings)
            return generation_set(name, asked, names, settings, tokenizer, config, seed)
        if (
            settings.eval_kind == "loss"
            or not settings.label_column
            or settings.label_column not in meta_of(examples, 0)
        ):
            return loss_set(name, examples, settings, tokenizer, seed)
        firsts = np.unique(columns_of(examples)["row"], return_index=True)[1].tolist()
        rows: list[Row | BadRow] = [Row(meta_of(examples, i), place_of(examples, i)) for i in firsts]
        source = Source(name, lambda _: rows, {settings.label_column: stats_of(examples).label_names})
        return EvalSet(name, settings, question_set("classes", source, rows, set(), settings, tokenizer, config, seed))


def _prepared(
    name: str,
    data: Any,
    settings: EvalSetSettings,
    inherited: list[str],
    tokenizer: Any,
    config: Any,
    seed: int,
    plain: str,
) -> EvalSet:
    if is_encoded(data):
        if generates(settings):
            return generation_set(name, *prompt_rows(data, settings), settings, tokenizer, config, seed)
        return loss_set(name, examples_of(data, tokenizer, config, settings), settings, tokenizer, seed)
    source = open_source(data, settings)
    expected = expected_columns_of(settings)
    rows = list(source.rows(expected, settings))
    first = next((row.fields for row in rows if isinstance(row, Row)), {})
    kind, settings = kind_of(first, settings, inherited, plain)
    if not rows:
        raise SteelyardError(f"There are no rows in {source.name}.")
    if kind in ("loss", "generate") and settings.shots:
        warn(f"shots does not apply to {name}, which is a {'loss' if kind == 'loss' else 'generation'} set.")
    if kind == "generate":
        label_names = label_names_of(source.label_names, settings)
        return generation_set(name, rows, label_names, settings, tokenizer, config, seed)
    if kind == "loss":
        read_once = replace(source, read=lambda _: rows)
        examples = examples_of(read_once, tokenizer, config, settings, whole_rows=True)
        return loss_set(name, examples, settings, tokenizer, seed, whole_rows=True)
    return EvalSet(name, settings, question_set(kind, source, rows, expected, settings, tokenizer, config, seed))


def is_encoded(data: Any) -> bool:
    return isinstance(data, Sequence) and len(data) > 0 and isinstance(data[0], Example)


@contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if type(error) is not ValueError and not isinstance(error, SteelyardError):
            raise
        raise SteelyardError(f"{what}: {error}") from error.__cause__

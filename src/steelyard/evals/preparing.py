"""Reads, checks and tokenises evaluation sets, once, and tells their kinds apart."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from steelyard.data.encoding import examples_of
from steelyard.data.fields import SHAPE_FIELDS, Fields
from steelyard.data.prompts import PromptEncoder, row_of_example
from steelyard.data.questions import CHOICE_FIELDS, ClassReader, QuestionReader
from steelyard.data.rows import BadRow, Row, RowError, near_miss, plain_name, shown
from steelyard.data.sets import data_set
from steelyard.data.sources import Source, open_source
from steelyard.data.store import Examples, index_of, meta_of, place_of, select, tally_of
from steelyard.data.templates import label_names_of, templates_of
from steelyard.errors import SteelyardError, counted, did_you_mean
from steelyard.evals.choices import ChoiceSet, ClassSet
from steelyard.evals.generated import GenerationSet
from steelyard.evals.loss import LossSet
from steelyard.evals.protocol import Evaluator
from steelyard.evals.questions import QuestionEncoder
from steelyard.example import Example
from steelyard.notices import notice
from steelyard.settings.base import Settings, named
from steelyard.settings.groups import EvalSetSettings, GenerateSettings

_TEMPLATE_SETTINGS = ("prompt", "completion", "label_column", "labels", "reference_column")


@dataclass(frozen=True)
class EvalSet:
    """One of `evaluator` and `function`, a user's own `function(model, tokenizer)`."""

    name: str
    settings: EvalSetSettings
    evaluator: Evaluator | None = None
    function: Callable[[Any, Any], Any] | None = None


def prepare(evals: Any, tokenizer: Any, config: Any, shared: Settings, seed: int, plain: str = "loss") -> list[EvalSet]:
    """`evals` maps names to data, to dicts of `data` and settings, or to functions.

    `plain` is the kind of a set that shows no sign of another.
    """
    with _naming("evals"):
        evals = named(evals) if evals else {}
    if not isinstance(evals, Mapping):
        raise SteelyardError('evals must map names to data, as in {"val": "val.jsonl"}.')
    sets = []
    for name, given in evals.items():
        # The split that is trained on is no default for evaluation.
        own = data_set(name, given, shared, EvalSetSettings, ("split",) if hasattr(shared, "epochs") else ())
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
            notice(f"{name} has no effect on a set that does not generate. Give it metrics, such as rouge.")


def prompt_rows(data: Any, settings: EvalSetSettings) -> tuple[list[Row | BadRow], dict[str, list[str]]]:
    """Rows to generate for, and the names of their labels."""
    if is_encoded(data):
        return [row_of_example(example, f"row {i}") for i, example in enumerate(data[: settings.max_rows])], {}
    source = open_source(data, settings)
    return list(source.rows(_expected_columns(settings), settings)), label_names_of(source.label_names, settings)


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
            right = np.flatnonzero(index_of(examples)["positive"])
            asked: list[Row | BadRow] = [
                Row(meta_of(examples, i), place_of(examples, i))
                if whole_rows
                else row_of_example(examples[i], place_of(examples, i))
                for i in right[np.unique(index_of(examples)["row"][right], return_index=True)[1]].tolist()
            ]
            names = label_names_of({settings.label_column or "": tally_of(examples).label_names}, settings)
            return _generation_set(name, asked, names, settings, tokenizer, config, seed)
        if (
            settings.eval_kind == "loss"
            or not settings.label_column
            or settings.label_column not in meta_of(examples, 0)
        ):
            return _loss_set(name, examples, settings, tokenizer, seed)
        firsts = np.unique(index_of(examples)["row"], return_index=True)[1].tolist()
        rows: list[Row | BadRow] = [Row(meta_of(examples, i), place_of(examples, i)) for i in firsts]
        source = Source(name, lambda _: rows, {settings.label_column: tally_of(examples).label_names})
        return EvalSet(name, settings, _question_set("classes", source, rows, set(), settings, tokenizer, config, seed))


def _loss_set(
    name: str, examples: Examples, settings: EvalSetSettings, tokenizer: Any, seed: int, *, whole_rows: bool = False
) -> EvalSet:
    index = index_of(examples)
    if settings.eval_sample:
        rows = np.unique(index["row"])
        examples = select(examples, np.isin(index["row"], rows[_sample(len(rows), settings, seed)]))
    weightless = int((index_of(examples)["top_weight"] == 0).sum())
    if weightless == len(examples):
        raise SteelyardError("No row has a weighted token, so there is no loss. Check the weights and max_length.")
    if weightless:
        notice(f"Evaluation set {name} has {counted(weightless, 'row')} with no weight, and so with no loss.")
    _check_group(settings, (meta_of(examples, i) for i in range(len(examples))))
    return EvalSet(
        name, settings, LossSet(examples, tokenizer, details=settings.token_details, with_places=not whole_rows)
    )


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
            return _generation_set(name, *prompt_rows(data, settings), settings, tokenizer, config, seed)
        return _loss_set(name, examples_of(data, tokenizer, config, settings), settings, tokenizer, seed)
    source = open_source(data, settings)
    expected = _expected_columns(settings)
    rows = list(source.rows(expected, settings))
    first = next((row.fields for row in rows if isinstance(row, Row)), {})
    kind, settings = _kind_of(first, settings, inherited, plain)
    if not rows:
        raise SteelyardError(f"There are no rows in {source.name}.")
    if kind in ("loss", "generate") and settings.shots:
        notice(f"shots does not apply to {name}, which is a {'loss' if kind == 'loss' else 'generation'} set.")
    if kind == "generate":
        label_names = label_names_of(source.label_names, settings)
        return _generation_set(name, rows, label_names, settings, tokenizer, config, seed)
    if kind == "loss":
        read_once = replace(source, read=lambda _: rows)
        examples = examples_of(read_once, tokenizer, config, settings, whole_rows=True)
        return _loss_set(name, examples, settings, tokenizer, seed, whole_rows=True)
    return EvalSet(name, settings, _question_set(kind, source, rows, expected, settings, tokenizer, config, seed))


def _kind_of(
    row: Mapping[str, Any], settings: EvalSetSettings, inherited: list[str], plain: str
) -> tuple[str, EvalSetSettings]:
    """A set's kind, by its first row, and the settings that apply to it."""
    fields = Fields(row)
    has_choices = fields.has(*CHOICE_FIELDS) or settings.choices_column is not None
    writes = not has_choices and (generates(settings) or plain == "generate")
    # Templates that were written for the training data pass over a set that has a shape of its own. A row to
    # generate for need have no answer, and `predict` always means its prompt.
    answerless = {"completion": None, "label_column": None} if writes and settings.prompt else {}
    needed = _template_columns(settings.model_copy(update=answerless)) - {plain_name(settings.label_column or "label")}
    fits = all(fields.knows(column.partition(".")[0].partition("[")[0]) for column in needed)
    if (has_choices or fields.has(*SHAPE_FIELDS)) and not fits and not (writes and plain == "generate"):
        settings = settings.model_copy(update=dict.fromkeys(inherited))
    if settings.eval_kind != "auto":
        return settings.eval_kind, settings
    if has_choices or generates(settings):
        return "choices" if has_choices else "generate", settings
    if settings.label_column or settings.labels:
        return "classes", settings
    for column in map(str, row) if plain == "generate" else ():
        if meant := near_miss(column, CHOICE_FIELDS):
            raise SteelyardError(f"The column {column!r} is not {meant!r}. Rename it, or set eval_kind to generate.")
    return plain, settings


def _generation_set(
    name: str,
    rows: list[Row | BadRow],
    label_names: dict[str, list[str]],
    settings: EvalSetSettings,
    tokenizer: Any,
    config: Any,
    seed: int,
) -> EvalSet:
    rows = [rows[index] for index in _sample(len(rows), settings, seed)]
    prompts = PromptEncoder(tokenizer, config, settings, label_names)(rows)
    _check_group(settings, (meta_of(prompts.examples, i) for i in range(len(prompts.examples))))
    lacking = sum(not own for own in prompts.references)
    if lacking == len(prompts.references) and any(isinstance(metric, str) for metric in settings.metrics):
        raise SteelyardError("No row has a reference to judge its output by. Name the column in reference_column.")
    if 0 < lacking < len(prompts.references):
        notice(f"{name} has {counted(lacking, 'row')} with no reference, which the metrics leave out.")
    return EvalSet(name, settings, GenerationSet(prompts, settings))


def _question_set(
    kind: str,
    source: Source,
    rows: list[Row | BadRow],
    expected: set[str],
    settings: EvalSetSettings,
    tokenizer: Any,
    config: Any,
    seed: int,
) -> ChoiceSet:
    reader = (ClassReader if kind == "classes" else QuestionReader)(
        settings, label_names_of(source.label_names, settings)
    )
    if isinstance(reader, ClassReader):
        _settle_labels(reader, rows)
    if settings.shots_data:
        shots = list(islice(open_source(settings.shots_data, settings).read(expected), settings.shots))
    else:
        shots, rows = rows[: settings.shots], rows[settings.shots :]
    if len(shots) < settings.shots or not rows or (settings.shots_data and not shots):
        raise SteelyardError(f"shots is {settings.shots}, which does not fit the rows that there are. Change it.")
    rows = [rows[index] for index in _sample(len(rows), settings, seed)]
    asked, examples = QuestionEncoder(reader, tokenizer, config, settings)(rows, shots)
    _check_group(settings, (row.fields for row in asked))
    if 0 < (unanswered := sum(not row.right for row in asked)) < len(asked):
        notice(f"{source.name} has {counted(unanswered, 'row')} with no answer, which accuracy leaves out.")
    decode = tokenizer.decode if settings.token_details else None
    if isinstance(reader, ClassReader):
        return ClassSet(asked, examples, decode, reader.labels)
    return ChoiceSet(asked, examples, decode)


def _settle_labels(reader: ClassReader, rows: list[Row | BadRow]) -> None:
    if not reader.labels:
        found = set()
        for row in rows:
            try:
                found.add(reader.label_of(row.fields) if isinstance(row, Row) else None)
            except RowError:  # reported with the row's other faults
                continue
        reader.labels = sorted(label for label in found if label is not None)
    if len(set(reader.labels)) < max(len(reader.labels), 2) or not all(map(str.strip, reader.labels)):
        raise SteelyardError(
            f"The classes in the column {reader.column!r} are {shown(reader.labels)}. "
            "Name two or more different ones with labels, or mend label_column."
        )
    for label in reader.labels:
        if longer := next((other for other in reader.labels if other.startswith(f"{label} ")), None):
            notice(f"The label {longer!r} begins with the label {label!r}, so it can never score higher. Rename one.")


def generates(settings: EvalSetSettings) -> bool:
    asks_for_text = settings.metrics or settings.reference_column or settings.answer_pattern
    return settings.eval_kind == "generate" or (settings.eval_kind == "auto" and bool(asks_for_text))


def is_encoded(data: Any) -> bool:
    return isinstance(data, Sequence) and len(data) > 0 and isinstance(data[0], Example)


def _expected_columns(settings: EvalSetSettings) -> set[str]:
    return {*SHAPE_FIELDS, *CHOICE_FIELDS, "query", *_template_columns(settings)}


def _template_columns(settings: EvalSetSettings) -> set[str]:
    return {column for template in templates_of(settings, {}).values() for column in template.columns}


def _sample(count: int, settings: EvalSetSettings, seed: int) -> list[int]:
    return sorted(np.random.RandomState(seed).permutation(count)[: settings.eval_sample].tolist())


def _check_group(settings: EvalSetSettings, rows: Iterator[Mapping[str, Any]]) -> None:
    names: set[str] = set()
    for fields in rows if settings.group_by else ():
        if settings.group_by in fields:
            return
        names.update(map(str, fields))
    if settings.group_by:
        hint = did_you_mean(settings.group_by, names) or " Name a column, or set it for one set alone."
        raise SteelyardError(f"group_by is {settings.group_by!r}, which no row has.{hint}")


@contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if type(error) is not ValueError and not isinstance(error, SteelyardError):
            raise
        raise SteelyardError(f"{what}: {error}") from error.__cause__

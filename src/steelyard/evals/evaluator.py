"""Makes each kind of evaluation set of its rows."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from steelyard.data.choices import QuestionEncoder
from steelyard.data.dataset import Examples, columns_of, meta_of, select
from steelyard.data.prompts import PromptEncoder
from steelyard.data.questions import ClassReader, QuestionReader
from steelyard.data.rows import BadRow, Row, RowError, shown
from steelyard.data.sources import Source, open_shots
from steelyard.data.templates import label_names_of
from steelyard.errors import SteelyardError, counted, did_you_mean
from steelyard.evals.evaluators.choices import ChoiceSet, ClassSet
from steelyard.evals.evaluators.generate import GenerationSet
from steelyard.evals.evaluators.loss import LossSet
from steelyard.evals.results import Evaluator
from steelyard.logging import warn
from steelyard.settings.evaluation import EvalSetSettings


@dataclass(frozen=True)
class EvalSet:
    """One of `evaluator` and `function`, a user's own `function(model, tokenizer)`."""

    name: str
    settings: EvalSetSettings
    evaluator: Evaluator | None = None
    function: Callable[[Any, Any], Any] | None = None


def loss_set(
    name: str, examples: Examples, settings: EvalSetSettings, tokenizer: Any, seed: int, *, whole_rows: bool = False
) -> EvalSet:
    index = columns_of(examples)
    if settings.eval_sample:
        rows = np.unique(index["row"])
        examples = select(examples, np.isin(index["row"], rows[_sample(len(rows), settings, seed)]))
    weightless = int((columns_of(examples)["top_weight"] == 0).sum())
    if weightless == len(examples):
        raise SteelyardError("No row has a weighted token, so there is no loss. Check the weights and max_length.")
    if weightless:
        warn(f"Evaluation set {name} has {counted(weightless, 'row')} with no weight, and so with no loss.")
    _check_group(settings, (meta_of(examples, i) for i in range(len(examples))))
    return EvalSet(
        name, settings, LossSet(examples, tokenizer, details=settings.token_details, with_places=not whole_rows)
    )


def generation_set(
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
        warn(f"{name} has {counted(lacking, 'row')} with no reference, which the metrics leave out.")
    return EvalSet(name, settings, GenerationSet(prompts, settings))


def question_set(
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
        # One more, to stand in for a shot that is itself scored.
        shots = list(islice(open_shots(settings.shots_data, settings).read(expected), min(settings.shots, 2**31) + 1))
    else:
        shots, rows = rows[: settings.shots], rows[settings.shots :]
    if len(shots) < settings.shots or not rows or (settings.shots_data and not settings.shots):
        raise SteelyardError(f"shots is {settings.shots}, which does not fit the rows that there are. Change it.")
    rows = [rows[index] for index in _sample(len(rows), settings, seed)]
    asked, examples = QuestionEncoder(reader, tokenizer, config, settings)(rows, shots)
    _check_group(settings, (row.fields for row in asked))
    if 0 < (unanswered := sum(not row.right for row in asked)) < len(asked):
        warn(f"{source.name} has {counted(unanswered, 'row')} with no answer, which accuracy leaves out.")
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
    known = set(reader.labels)
    for longer in reader.labels:
        starts = (longer[:end] for end, character in enumerate(longer) if character == " ")
        if label := next((start for start in starts if start in known), None):
            warn(f"The label {longer!r} begins with the label {label!r}, so it can never score higher. Rename one.")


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

"""The base class of the modules in `evaluators`, and the data that it is built from."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from steelyard.data.encode import examples_of
from steelyard.data.readers.opening import DataReader
from steelyard.data.reading import Purpose
from steelyard.data.rows.fields import BadRow, Row
from steelyard.data.rows.templates import label_names_of
from steelyard.data.store.table import Examples, columns_of, select
from steelyard.evals.distributions.kl import Divergences
from steelyard.evals.preferences import Preferences
from steelyard.evals.results import Evaluation
from steelyard.evals.runner import Runner
from steelyard.settings.evaluation import EvalSetSettings

Item = TypeVar("Item")


@dataclass(frozen=True)
class EvalData:
    """One evaluation set's data, which an evaluator takes as `examples()` or as `rows()`."""

    name: str
    settings: EvalSetSettings
    tokenizer: Any
    config: Any  # the model's
    seed: int
    reader: DataReader
    expected_columns: Collection[str] = ()  # the names by which a reader finds a table's header
    encoded: Examples | None = None  # set if the data came tokenised
    needs_loss: bool = False  # whether to report the loss besides the evaluator's own metrics
    labels_are_signs: bool = False  # whether labels mark rows as good or bad, as in the run's training data

    @property
    def label_names(self) -> dict[str, list[str]]:
        """For each column of class numbers, the classes' names."""
        return label_names_of(self.reader.label_names, self.settings)

    def examples(self) -> Examples:
        """Tokenises the rows as training would, and keeps `eval_sample` of them."""
        examples = self.encoded
        if examples is None:
            purpose = Purpose(labels_are_signs=self.labels_are_signs, whole_rows=True)
            examples = examples_of(self.reader, self.tokenizer, self.config, self.settings, purpose)
        if not self.settings.eval_sample:
            return examples
        row_of = columns_of(examples)["row"]
        sampled_rows = self.sample(np.unique(row_of).tolist())
        return select(examples, np.isin(row_of, sampled_rows))

    def rows(self) -> list[Row | BadRow]:
        """Returns every row as it was read. Apply `sample` to those that are to be evaluated."""
        return list(self.reader.read(self.expected_columns))

    def sample(self, rows: Sequence[Item]) -> list[Item]:
        """Draws `eval_sample` of the rows by the seed, keeping their order."""
        chosen = np.random.RandomState(self.seed).permutation(len(rows))[: self.settings.eval_sample]
        return [rows[index] for index in sorted(chosen.tolist())]


class Evaluator(ABC):
    """Evaluates a model on one set. It is built once, before the model's weights are loaded, and called many times."""

    # A resumed run must have the same `examples` and `answers`.
    examples: Examples
    answers: Sequence[Any] = ()  # the gold answers or reference texts, as JSON values
    functions: Sequence[Any] = ()  # the user's functions, which a resumed run checks for changes
    generates = False  # whether it follows the generation settings
    supports_few_shot = False
    preferences: Preferences | None = None  # a run fills in its reference scores
    divergences: Divergences | None = None  # a run fills in the samples of its reference model and its teacher

    @abstractmethod
    def __init__(self, data: EvalData) -> None:
        """Checks and tokenises the data."""

    @abstractmethod
    def __call__(self, runner: Runner) -> Evaluation:
        """Evaluates the runner's model."""

"""`Objective`: what a training objective has to define."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import ClassVar, Literal

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from steelyard.batching.targets import Targets
from steelyard.data.groups.joined import JoinedSets
from steelyard.data.store.schema import Skipped
from steelyard.data.store.table import Examples, arrays_of, skipping, with_column
from steelyard.example import ExampleArrays, Floats, Ints
from steelyard.losses.divergence import Divergence
from steelyard.model.head.readouts import Readout
from steelyard.settings.training import ObjectiveSettings

Denominators = Mapping[str, float]
# Runs a model without gradients. Returns for each example the log-probabilities of its weighted tokens.
Score = Callable[[Examples], list[Floats]]
Unit = Literal["token", "answer", "question"]
REFERENCE_LOGPROBS = "reference_logprobs"  # the per-token column with the reference model's log-probabilities


class Objective(ABC):
    """The loss of one optimizer step. An instance is made for each step, and only `loss` has to be written.

    A step's loss is the plain sum of `loss` over its micro-batches and ranks. So `loss` divides by the denominators
    of the whole step, and never by a count of its own micro-batch.

    For a loss on whole answers, start from `AnswerObjective` or `PairObjective` instead.

    The class methods are called before training, with the whole data, in the order in which they are defined here.

    Attributes:
        examples: The step's examples. `Targets.example_index` points into this list. To score tokens that have no
            weight, replace an example in `__init__` by one that has `is_target` set.
    """

    # What the loss has a term for. With whole answers or questions, `batch_size` counts rows.
    unit: ClassVar[Unit] = "token"
    used_settings: ClassVar[tuple[str, ...]] = ("negative_strength", "divide_by")  # any other setting gets a warning
    # The tokens whose weights it does not train. `shared` is the start that a bad answer has in common with a good
    # one, `syntax` is a bad answer's EOS and template syntax, and `context` is everything before the answer.
    skipped: ClassVar[Skipped] = ("shared", "syntax")
    columns: ClassVar[tuple[str, ...]] = ()  # the per-token columns that `prepare` adds, besides `REFERENCE_LOGPROBS`
    metric_names: ClassVar[tuple[str, ...]] = ()  # the keys of `metrics`
    compares_answers: ClassVar[bool] = False  # set to True automatically if the class defines `group_ids`
    uses_teacher: ClassVar[bool] = False  # if True, the whole loss comes from `divergences`
    readout: Readout | None = None  # further outputs of the LM head, which `loss` gets as tensors in `targets.columns`

    def __init_subclass__(cls) -> None:
        cls.compares_answers = cls.compares_answers or "group_ids" in vars(cls)

    @classmethod
    def uses_reference(cls, settings: ObjectiveSettings) -> bool:
        """Tells whether `loss` reads the column `REFERENCE_LOGPROBS`."""
        return False

    @classmethod
    def reweighted(cls, examples: Examples) -> Examples:
        """Returns a set with the weights that this objective trains with."""
        return skipping(examples, cls.skipped)

    @classmethod
    def group_ids(cls, joined: JoinedSets) -> Ints | None:
        """Gives each example a group number, or -1 for no group. A group always stays in one micro-batch."""
        return None

    @classmethod
    def grouped(cls, joined: JoinedSets, settings: ObjectiveSettings, max_answers: int) -> Mapping[str, Examples]:
        """Checks the training sets, and adds the column `group` if there are groups.

        `max_answers` is the most answers that one group may have.
        """
        group_ids = cls.group_ids(joined)
        return joined.sets if group_ids is None else joined.with_groups(group_ids)

    @classmethod
    def prepare(cls, examples: Examples, reference_scores: Score) -> Examples:
        """Adds `columns` to a training set, by `with_column`.

        `reference_scores` scores examples with the reference model, and gives the same values after a resume.
        If a column does not have one value for each token, `__init__` must remove it from the examples again.
        """
        return examples

    def __init__(self, examples: list[ExampleArrays], settings: ObjectiveSettings) -> None:
        self.examples = examples
        self.settings = settings

    def denominators(self) -> dict[str, float]:
        """Returns what `loss` divides by, summed over `examples`. Use the same keys for any examples."""
        return token_denominators(self.examples)

    def measure(self, score: Score) -> dict[str, float]:
        """Returns the denominators that need a forward pass. `score` runs the model as it is before the step."""
        return {}

    @abstractmethod
    def loss(self, targets: Targets, log_odds: Tensor, denominators: Denominators) -> Tensor:
        """Returns a micro-batch's share of the loss. `log_odds` is `[targets]`, and `log p = logsigmoid(log_odds)`."""

    def divergences(self, denominators: Denominators) -> list[Divergence]:
        """Returns the terms on whole distributions that are added to `loss`."""
        return []

    @staticmethod
    def positive_loss(log_odds: Tensor) -> Tensor:
        """Returns the loss of each token that `fused_weights` gives a positive weight."""
        return -F.logsigmoid(log_odds)

    def fused_weights(self, targets: Targets, denominators: Denominators) -> Floats | None:
        """If `loss` equals `terms.token_loss` with some weights, returns those, as `[targets]`. Otherwise returns None.

        The LM head then computes its gradients along with its forward pass, and saves a second pass over the logits.
        """
        return None

    def metrics(self, targets: Targets, log_odds: Floats, denominators: Denominators) -> dict[str, float]:
        """Returns the share of these targets in each metric that is logged with the step. The shares are added up."""
        return {}

    def token_weights(self, targets: Targets) -> Floats:
        """Returns the weights that count in the denominator `weight`, `[targets]`."""
        return targets.weight

    def normalised_weights(self, targets: Targets, denominators: Denominators) -> Floats:
        """Divides `token_weights` by the denominator that `divide_by` names, and applies `negative_strength`."""
        # Dividing on the host, in float64, makes the scale of the weights irrelevant.
        weights = self.token_weights(targets) / denominators[self.settings.divide_by]
        return np.where(weights < 0, self.settings.negative_strength * weights, weights)


def token_denominators(examples: Iterable[ExampleArrays]) -> dict[str, float]:
    """Returns `sum(|w|)` as `weight`, and the number of weighted tokens as `tokens`."""
    weights = [np.abs(example.weights[example.weights != 0]) for example in examples]
    return {"weight": float(sum(values.sum() for values in weights)), "tokens": sum(map(len, weights))}


def with_logprobs(examples: Examples, column: str, logprobs: Iterable[Floats]) -> Examples:
    """Adds a per-token column from the values at each example's weighted tokens."""
    values = []
    for index, at_targets in enumerate(logprobs):
        weights = arrays_of(examples, index).weights
        by_token = np.zeros(len(weights), dtype=np.float32)
        by_token[weights != 0] = at_targets
        values.append(by_token)
    return with_column(examples, column, values)

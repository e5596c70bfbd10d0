"""`Objective`: what a training objective has to define."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar

import numpy as np
from torch import Tensor, nn

from steelyard.batching.targets import Targets
from steelyard.data.dataset import Examples
from steelyard.example import ExampleArrays, Floats, Ints
from steelyard.plugins import OBJECTIVES, load_plugin
from steelyard.settings.training import ObjectiveSettings

Denominators = Mapping[str, float]


class Objective(ABC):
    """The loss of one optimizer step. An instance is made for each step, and only `loss` has to be written.

    A step's loss is the plain sum of `loss` over its micro-batches and ranks. So `loss` divides by the denominators
    of the whole step, and never by a count of its own micro-batch.

    Attributes:
        examples: The step's examples, as `Targets.example_index` counts them. To score tokens that have no weight,
            replace an example in `__init__` by one with `is_target`.
    """

    columns: ClassVar[tuple[str, ...]] = ()  # the per-token columns that `prepare` adds
    metric_names: ClassVar[tuple[str, ...]] = ()  # the keys of `metrics`

    @classmethod
    def prepare(cls, model: nn.Module, examples: Examples) -> Examples:
        """Adds `columns` to a training set, by `with_column`. `model` is as the run began, also on a resume."""
        return examples

    @classmethod
    def group_ids(cls, examples: Iterable[ExampleArrays]) -> Ints | None:
        """Numbers the groups that must share a micro-batch. Returns `[examples]`, with -1 for those in none."""
        return None

    def __init__(self, examples: list[ExampleArrays], settings: ObjectiveSettings) -> None:
        self.examples, self.settings = examples, settings

    def denominators(self) -> dict[str, float]:
        """Returns sums over `examples`, with the same keys for any examples. Those of several ranks are added up."""
        return token_denominators(self.examples)

    @abstractmethod
    def loss(self, targets: Targets, log_odds: Tensor, denominators: Denominators) -> Tensor:
        """Returns a micro-batch's share of the loss. `log_odds` is `[targets]`, and `log p = logsigmoid(log_odds)`."""

    def fused_weights(self, targets: Targets, denominators: Denominators) -> Floats | None:
        """Returns `w`, `[targets]`, where `loss` equals `terms.token_loss(log_odds, w)`, and else None.

        The LM head then computes its gradients along with its forward pass, and saves a second pass over the logits.
        """
        return None

    def metrics(self, targets: Targets, log_odds: Floats, denominators: Denominators) -> dict[str, float]:
        """Returns one rank's share of each value that is logged with the step."""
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


def objective_class(settings: ObjectiveSettings) -> type[Objective]:
    return load_plugin(OBJECTIVES, settings.negatives).OBJECTIVE

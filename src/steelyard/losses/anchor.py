"""`anchor`: holds the trained tokens near the reference model, under any objective.

The estimate of the KL divergence is Schulman's k2, `(log p - log p_ref)^2 / 2`. The more usual k3 suits tokens that
the model has sampled. On tokens from a file its pull levels off for a positive one, and overflows for a negative one.
"""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from steelyard.batching.targets import Targets
from steelyard.example import ExampleArrays, Floats
from steelyard.losses.base import Denominators, token_denominators
from steelyard.losses.terms import host_log_ratios, log_ratios, tensor_like


def denominators(examples: Iterable[ExampleArrays]) -> dict[str, float]:
    return {"anchor_weight": token_denominators(examples)["weight"]}


def kl(targets: Targets, log_odds: Tensor, denominators: Denominators) -> Tensor:
    """Returns a micro-batch's share of the step's weighted mean."""
    return (tensor_like(_factors(targets, denominators), log_odds) * log_ratios(targets, log_odds).square()).sum()


def metrics(targets: Targets, log_odds: Floats, denominators: Denominators) -> dict[str, float]:
    return {"anchor_kl": float(_factors(targets, denominators) @ host_log_ratios(targets, log_odds) ** 2)}


def _factors(targets: Targets, denominators: Denominators) -> Floats:
    return np.abs(targets.weight) / denominators["anchor_weight"] / 2

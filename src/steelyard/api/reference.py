"""Scores evaluation sets with a reference model, so that the KL divergence from it can be reported."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from steelyard.data.tokens.limits import vocabulary_size
from steelyard.distributed.process_group import ALONE, Ranks
from steelyard.errors import SteelyardError
from steelyard.evals.sets import EvalSet
from steelyard.logging import warn
from steelyard.settings.evaluation import EvaluateSettings
from steelyard.settings.fast_paths import switched
from steelyard.settings.model import ModelSettings
from steelyard.training.data.other_models import OtherModel


def score_with_reference_model(
    sets: Sequence[EvalSet],
    config: Any,
    tokenizer: Any,
    settings: EvaluateSettings,
    loading: ModelSettings,
    ranks: Ranks = ALONE,
) -> None:
    """Stores the reference scores in each set.

    Call this before the evaluated model is loaded, so that only one of the two models is in memory at a time.
    """
    if settings.reference_model is None:
        if any("kl" in each.settings.metrics for each in sets):
            raise SteelyardError("metrics: kl is the divergence from another model. Name it in reference_model.")
        return
    scored = [each.evaluator.divergences for each in sets if each.evaluator and each.evaluator.divergences]
    if not scored:
        warn("reference_model has no effect, since no set has a loss. Add kl to metrics.")
    reference_model = OtherModel("reference_model", settings.reference_model, config, tokenizer, loading)
    vocabulary = vocabulary_size(tokenizer, config)
    with switched(settings.fast_paths):
        for divergences in scored:
            reference_model.check(divergences.examples, whole_vocabulary=True)
            draw = partial(divergences.draw, vocabulary=vocabulary)
            divergences.samples["kl"] = reference_model.run(draw, settings, ranks)
    reference_model.release()

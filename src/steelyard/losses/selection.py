"""Finds the objective that the settings name, and checks the other settings against it."""

from typing import TypeVar

from steelyard.data.reading import Purpose
from steelyard.errors import SteelyardError
from steelyard.logging import warn
from steelyard.losses.base import Objective
from steelyard.losses.custom import CustomLoss
from steelyard.plugins import OBJECTIVES, load_plugin
from steelyard.settings.functions import is_function_name, load_function, name_of
from steelyard.settings.training import ObjectiveSettings

Settings = TypeVar("Settings", bound=ObjectiveSettings)


def objective_class(settings: ObjectiveSettings) -> type[Objective]:
    if callable(settings.objective) or is_function_name(settings.objective):
        return CustomLoss
    return load_plugin(OBJECTIVES, _module_name(settings)).OBJECTIVE


def _module_name(settings: ObjectiveSettings) -> str:
    """Names the objective's module. For the default objective, `negatives` chooses it."""
    if settings.objective == "weighted":
        return settings.negatives
    return settings.objective


def with_imported_objective(settings: Settings) -> Settings:
    if objective_class(settings) is not CustomLoss:
        return settings
    return settings.model_copy(update={"objective": load_function(settings.objective, "objective", "targets")})


def purpose_of(settings: ObjectiveSettings) -> Purpose:
    """Returns how the objective needs its rows to be read."""
    objective = objective_class(settings)
    reads_scores = objective.uses_teacher and settings.teacher is None
    return Purpose(labels_are_signs=objective.unit == "answer", reads_scores=reads_scores)


def trains_questions(settings: ObjectiveSettings) -> bool:
    """Tells whether the objective takes rows with choices or classes, which are read as evaluation reads them."""
    return objective_class(settings).unit == "question"


def needs_reference_model(settings: ObjectiveSettings) -> bool:
    return needs_reference_logprobs(settings) or settings.anchor > 0


def needs_reference_logprobs(settings: ObjectiveSettings) -> bool:
    """Tells whether the examples need the column `REFERENCE_LOGPROBS`."""
    return objective_class(settings).uses_reference(settings) or settings.keep_tokens < 1


def needs_teacher(settings: ObjectiveSettings) -> bool:
    return objective_class(settings).uses_teacher and settings.teacher is not None


def check_keep_tokens(settings: ObjectiveSettings) -> None:
    if settings.keep_tokens == 1:
        return
    objective = objective_class(settings)
    if objective.unit != "token" or objective.compares_answers:
        name = _module_name(settings)
        raise SteelyardError(f"keep_tokens chooses single tokens, and {name} compares whole answers. Leave it out.")
    if settings.reference_model is None:
        raise SteelyardError(
            "keep_tokens compares each token's loss with that under a better model. Set reference_model to one, such "
            "as a larger model or one that you have trained on your best rows."
        )


def warn_of_unused_settings(settings: ObjectiveSettings, *, evaluates_kl: bool) -> None:
    followed = {"objective", "anchor", "keep_tokens", *objective_class(settings).used_settings}
    if settings.objective == "weighted":
        followed.add("negatives")
    if needs_reference_model(settings) or evaluates_kl:
        followed.add("reference_model")
    if needs_teacher(settings) or settings.anchor:
        followed.add("top_logprobs")
    elif settings.top_logprobs and objective_class(settings).uses_teacher:
        warn("top_logprobs has no effect without teacher: all of the rows' stored entries are used.")
        followed.add("top_logprobs")
    for name, field in ObjectiveSettings.model_fields.items():
        # A default value gets no warning, since a run's config.yaml lists every setting.
        is_default = getattr(settings, name) == field.default
        if name == "negatives" and settings.negatives == "tokens":  # the default of earlier releases
            is_default = True
        if name not in followed and not is_default:
            warn(f"{name} has no effect with the objective {name_of(settings.objective)}.")

"""Finds the objective that the settings name, and checks the other settings against it."""

from typing import TypeVar

from steelyard.data.reading import Purpose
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
    name = settings.negatives if settings.objective == "weighted" else settings.objective
    return load_plugin(OBJECTIVES, name).OBJECTIVE


def with_imported_objective(settings: Settings) -> Settings:
    if objective_class(settings) is not CustomLoss:
        return settings
    return settings.model_copy(update={"objective": load_function(settings.objective, "objective", "targets")})


def purpose_of(settings: ObjectiveSettings) -> Purpose:
    """Returns how the objective needs its rows to be read."""
    return Purpose(labels_are_signs=objective_class(settings).unit == "answer")


def trains_questions(settings: ObjectiveSettings) -> bool:
    """Tells whether the objective takes rows with choices or classes, which are read as evaluation reads them."""
    return objective_class(settings).unit == "question"


def needs_reference(settings: ObjectiveSettings) -> bool:
    return objective_class(settings).uses_reference(settings) or settings.anchor > 0


def warn_of_unused_settings(settings: ObjectiveSettings) -> None:
    followed = {"objective", "anchor", *objective_class(settings).used_settings}
    if settings.objective == "weighted":
        followed.add("negatives")
    if needs_reference(settings):
        followed.add("reference_model")
    for name, field in ObjectiveSettings.model_fields.items():
        # A default says nothing, since a run's config.yaml has them all.
        is_default = getattr(settings, name) == field.default or (name, settings.negatives) == ("negatives", "tokens")
        if name not in followed and not is_default:
            warn(f"{name} has no effect with the objective {name_of(settings.objective)}.")

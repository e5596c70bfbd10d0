"""What a model in memory knows of the run that it was trained by, or loaded from."""

from dataclasses import dataclass, field
from typing import Any

from steelyard.model import introspect

_ATTRIBUTE = "steelyard_origin"  # on the transformers model, where `deepcopy` keeps it


@dataclass(frozen=True)
class Origin:
    """The last run of a model.

    Attributes:
        config: The run's settings, as `RunFolder.config` has them.
        brings_settings: Whether calls use those settings as defaults. They do if the model came from the run's folder.
        start_weights: The fingerprint of the weights that the run began with.
    """

    config: dict[str, Any] = field(default_factory=dict)
    brings_settings: bool = False
    start_weights: int | None = None


def origin_of(model: Any) -> Origin:
    origin: Origin = vars(introspect.transformer_of(model)).get(_ATTRIBUTE, Origin())
    return origin


def set_origin(model: Any, origin: Origin) -> None:
    vars(introspect.transformer_of(model))[_ATTRIBUTE] = origin

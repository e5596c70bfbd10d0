"""Settings that choose one of a run's models."""

from steelyard.settings.base import Settings, Whole


class RunChoice(Settings):
    """Which of a run's models to take. By default, that of its last step."""

    best: bool = False
    """Use the run's best model instead of its final model."""
    step: Whole | None = None
    """Use the model from the run's checkpoint at this step."""

"""Settings that choose one of a run's models."""

from steelyard.settings.base import Settings, Whole


class RunChoice(Settings):
    """Which of a run's models to take. By default, that of its last step."""

    best: bool = False
    """Take the run's best model, instead of that of its last step."""
    step: Whole | None = None
    """Take the run's model after this step, from a checkpoint."""

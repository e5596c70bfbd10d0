"""What a run prints before its first step."""

from typing import Any

from steelyard.progress import show
from steelyard.report.summary import summary_text
from steelyard.settings.training import TrainSettings
from steelyard.training.data.train_data import TrainData
from steelyard.training.model_checks import describe_trained
from steelyard.training.runtime import describe_runtime


def announce_data(data: TrainData, settings: TrainSettings) -> None:
    """Describes the data, before the model is loaded."""
    if settings.progress:
        summary = summary_text(data.summaries)
        show(f"The start of the stream:\n{summary}" if settings.stream else summary)


def announce_training(model: Any, runtime: dict[str, Any], settings: TrainSettings, total_steps: int) -> None:
    """Describes the training that is about to begin. `settings` must be resolved."""
    if settings.progress:
        show(describe_trained(model))
        show(describe_runtime(runtime))

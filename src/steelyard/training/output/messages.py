"""What a run prints before its first step, and after its last."""

from typing import Any

from steelyard.distributed.process_group import Ranks
from steelyard.errors import counted
from steelyard.logging import warn
from steelyard.progress import show
from steelyard.report.summary import summary_text
from steelyard.report.verdict import FEW_STEPS
from steelyard.settings.training import TrainSettings
from steelyard.training.data.train_data import TrainData
from steelyard.training.output.result import ClosingSummary, TrainResult
from steelyard.training.output.runtime import describe_runtime


def announce_data(data: TrainData, settings: TrainSettings) -> None:
    """Describes the data, before the model is loaded."""
    if settings.progress:
        summary = summary_text(data.summaries)
        show(f"The start of the stream:\n{summary}" if settings.stream else summary)


def announce_training(model: Any, runtime: dict[str, Any], settings: TrainSettings, total_steps: int) -> None:
    """Describes the training that is about to begin. `settings` must be resolved."""
    steps = counted(total_steps, "step")
    if settings.progress:
        show(f"Training {runtime['trained']}.")
        show(f"{steps} with batch_size {settings.batch_size:,} and lr {settings.lr:g}, {describe_runtime(runtime)}.")
    if total_steps < FEW_STEPS and not settings.max_steps:  # whoever sets max_steps knows how many there are
        warn(f"This run has only {steps}, which may be too few to learn much. Raise epochs, or lower batch_size.")


def announce_result(result: TrainResult, settings: TrainSettings) -> TrainResult:
    """Tells a caller in Python how the run ended, and returns `result`. The command prints that instead."""
    if not Ranks.present().is_main:
        return result
    summary = ClosingSummary(result, with_divergence=False)
    if summary.verdict.divergence:
        warn(summary.verdict.problems()[0])
    if settings.progress:
        summary.announce()
    return result

"""What the bridge takes from the trainer that it lives in: its tokenizer, its precision and its model."""

from pathlib import Path
from typing import Any

from steelyard.devices import HALF_DTYPES
from steelyard.distributed.process_group import Ranks
from steelyard.errors import SteelyardError
from steelyard.evals.sets import EvalSet, run_and_write, warn_if_no_metrics
from steelyard.model import introspect
from steelyard.settings.evaluation import ComputeSettings


def tokenizer_of(trainer: Any) -> Any:
    given = trainer.processing_class
    if given is None:
        raise SteelyardError("The trainer has no tokenizer. Give it one as processing_class.")
    return given if hasattr(given, "eos_token_id") else getattr(given, "tokenizer", given)


def precision_of(trainer: Any) -> str:
    """The trainer's mixed precision, or `auto`, which runs the model as it is."""
    accelerator = trainer.accelerator
    mixed = accelerator.native_amp and accelerator.mixed_precision in HALF_DTYPES
    return str(accelerator.mixed_precision) if mixed else "auto"


def evaluated(trainer: Any, eval_set: EvalSet, settings: ComputeSettings, path: Path | None = None) -> dict[str, float]:
    """A set's numbers as `NAME/METRIC`, the same in every process. Trackers take no tables, so those are left out."""
    if callable(getattr(trainer.optimizer, "eval", None)):
        trainer.optimizer.eval()  # a schedule-free optimizer keeps other weights for evaluation
    if settings.precision == "auto":
        settings = settings.model_copy(update={"precision": precision_of(trainer)})
    ranks = Ranks.present()
    with introspect.own_forward(trainer.model):
        outcome = run_and_write(trainer.model, tokenizer_of(trainer), eval_set, settings, path, ranks)
    warn_if_no_metrics(outcome, eval_set.name)
    # The processes must agree on the best model and on when to stop, which a user's own evaluator might not.
    return ranks.broadcast({name: value for name, value in outcome.metrics.items() if isinstance(value, int | float)})

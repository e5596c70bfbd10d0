"""Evaluates a set inside a Trainer, for both `WeightedTrainer` and `EvalCallback`."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import TrainerCallback

from steelyard.distributed.process_group import Ranks
from steelyard.evals.names import seconds_metric
from steelyard.evals.result_files import RowsFile
from steelyard.evals.running import EvalResult, run_and_write, warn_if_no_metrics
from steelyard.evals.sets import EvalSet
from steelyard.hf import integration
from steelyard.hf.precision import precision_of
from steelyard.model import patches
from steelyard.settings.evaluation import ComputeSettings


class StartEvaluation(TrainerCallback):
    """Makes a trainer that has an `eval_strategy` evaluate at step 0 too, unless `eval_delay` is set."""

    def __init__(self) -> None:
        self.is_pending = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end(args)  # an earlier run may have failed at step 0
        # A hyperparameter search would take the result for a trial's first report.
        is_wanted = args.eval_strategy != "no" and not args.eval_delay and not state.is_hyper_param_search
        if is_wanted and state.global_step == 0 and not args.eval_on_start:
            self.is_pending = True
            args.eval_on_start = True  # the Trainer reads it right after this event

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end(args)

    def _end(self, args: Any) -> None:
        if self.is_pending:
            self.is_pending = False
            args.eval_on_start = False


def evaluate(trainer: Any, eval_set: EvalSet, settings: ComputeSettings, file: RowsFile | None = None) -> EvalResult:
    """Evaluates a set. Its metrics are the same on every rank, and only numbers, since trackers take no tables."""
    if callable(getattr(trainer.optimizer, "eval", None)):
        trainer.optimizer.eval()  # a schedule-free optimizer keeps other weights for evaluation
    if settings.precision == "auto":
        settings = settings.model_copy(update={"precision": precision_of(trainer)})
    ranks = Ranks.present()
    with patches.without_accelerate_autocast(trainer.model):
        result = run_and_write(trainer.model, integration.tokenizer_of(trainer), eval_set, settings, file, ranks)
    # The ranks must agree on the best model and on early stopping, and a user's function may differ between them.
    numbers = {name: value for name, value in result.metrics.items() if isinstance(value, int | float)}
    return result._replace(metrics=ranks.broadcast(numbers))


def timed_metrics(
    trainer: Any, eval_set: EvalSet, settings: ComputeSettings, file: RowsFile | None = None
) -> dict[str, float]:
    """Returns a set's metrics as `NAME/METRIC`, with its time."""
    start = time.perf_counter()
    result = evaluate(trainer, eval_set, settings, file)
    warn_if_no_metrics(result, eval_set.name)
    return result.metrics | {seconds_metric(eval_set.name): time.perf_counter() - start}


def prefix_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """Finds `metric_key_prefix` among the arguments of `evaluate` that follow the dataset."""
    if len(args) > 1:
        return args[1]
    return kwargs.get("metric_key_prefix", "eval")

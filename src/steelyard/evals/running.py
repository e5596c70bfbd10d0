"""Evaluates a model on one prepared set, and writes its rows."""

from typing import Any, NamedTuple

from steelyard.distributed.process_group import ALONE, Ranks
from steelyard.evals.result_files import RowsFile, rows_so_far
from steelyard.evals.results import Evaluation, Sink, as_metrics
from steelyard.evals.runner import Runner, evaluation_mode
from steelyard.evals.sets import EvalSet
from steelyard.logging import about_set, warn_once
from steelyard.settings.evaluation import ComputeSettings
from steelyard.settings.fast_paths import switched


class EvalResult(NamedTuple):
    metrics: dict[str, Any]  # as NAME/METRIC
    evaluation: Evaluation | None  # None for a user's function


def run_set(
    model: Any,
    tokenizer: Any,
    eval_set: EvalSet,
    settings: ComputeSettings,
    sink: Sink | None = None,
    ranks: Ranks = ALONE,
) -> EvalResult:
    """Evaluates a model on one set, leaving no trace on the model or the random states."""
    name = eval_set.name
    evaluation = None
    with about_set(f"Evaluation set {name}"), evaluation_mode(model), switched(settings.fast_paths):
        if eval_set.evaluator is None:
            assert eval_set.function is not None
            metrics = as_metrics(eval_set.function(model, tokenizer), f"The evaluator {name}", "score")
            ranks.barrier()
        else:
            evaluation = eval_set.evaluator(Runner(model, tokenizer, name, settings, sink, ranks))
            metrics = evaluation.metrics(eval_set.settings.group_by)
    return EvalResult({f"{name}/{metric}": value for metric, value in metrics.items()}, evaluation)


def run_and_write(
    model: Any,
    tokenizer: Any,
    eval_set: EvalSet,
    settings: ComputeSettings,
    file: RowsFile | None,
    ranks: Ranks = ALONE,
) -> EvalResult:
    """Calls `run_set`, and on the main rank writes the rows with their results to `file`."""
    if file is None or not ranks.is_main:
        return run_set(model, tokenizer, eval_set, settings, ranks=ranks)
    with rows_so_far(file.path) as sink:
        result = run_set(model, tokenizer, eval_set, settings, sink, ranks)
        if result.evaluation:
            file.write(result.evaluation.rows())
    return result


def warn_if_no_metrics(result: EvalResult, name: str) -> None:
    if result.evaluation is not None and not result.metrics:
        warn_once(
            f"No row of {name} has an answer, so it has scores for each row but no metrics. "
            "If a column holds the answers, name it in answer_column or label_column."
        )

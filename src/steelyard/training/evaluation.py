"""Evaluates during training, each set on its own schedule."""

import math
import time
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from steelyard.distributed.process_group import Ranks
from steelyard.evals.excerpts import keeping_excerpts
from steelyard.evals.names import seconds_metric
from steelyard.evals.result_files import rows_so_far
from steelyard.evals.running import EvalResult, run_set, warn_if_no_metrics
from steelyard.evals.schedule import is_due
from steelyard.evals.sets import EvalSet
from steelyard.logging import warn
from steelyard.progress import show
from steelyard.report.metrics import metrics_line
from steelyard.report.rows import column_text
from steelyard.settings.training import TrainSettings
from steelyard.training.data.train_data import TrainData


class EvalSchedule:
    """Decides which evaluation sets are due after a step, and evaluates them."""

    def __init__(self, data: TrainData, settings: TrainSettings, out: Path | None, ranks: Ranks) -> None:
        self.sets = data.eval_sets
        self.step_provider = data.step_provider
        self.ranks = ranks
        self._holdout_shares = data.holdout_shares
        # A token needs far less memory without gradients, so training's micro-batch size would be too small here.
        self.settings = settings.for_scoring()
        self.out = out if ranks.is_main else None
        self._last_step: dict[str, int] = {}
        self._unchecked_columns = settings.report_columns

    def due(self, step: int, *, everything: bool) -> list[EvalSet]:
        """Lists the sets that `eval_every` asks for, or all with `everything`. No set runs twice for one step."""
        ends_epoch = self.step_provider.ends_epoch(step)
        pending = [eval_set for eval_set in self.sets if self._last_step.get(eval_set.name) != step]
        return [eval_set for eval_set in pending if is_due(eval_set, step, ends_epoch=ends_epoch, is_last=everything)]

    def run(self, model: Any, tokenizer: Any, step: int, *, everything: bool) -> dict[str, EvalResult]:
        """Evaluates the sets that are due, and adds the time that each one took to its metrics."""
        results = {}
        for eval_set in self.due(step, everything=everything):
            name = eval_set.name
            start = time.perf_counter()
            # A user's function may call `predict`, whose rows are not for the report.
            excerpts = keeping_excerpts() if self.out and eval_set.evaluator else nullcontext()
            with excerpts, rows_so_far(self.out and self.out / f"{name}.jsonl") as sink:
                result = run_set(model, tokenizer, eval_set, self.settings, sink, self.ranks)
            results[name] = result
            warn_if_no_metrics(result, name)
            result.metrics[seconds_metric(name)] = time.perf_counter() - start
            self._last_step[name] = step
        if self._holdout_shares and self._holdout_shares.keys() <= results.keys():
            combined = EvalResult(_combined(results, self._holdout_shares), None)
            # The combined result goes before its parts, which makes it the default for choosing the best model.
            first_part = list(results).index(next(iter(self._holdout_shares)))
            earlier_results = dict(list(results.items())[:first_part])
            results = earlier_results | {"holdout": combined} | results
        if step == 0:
            self._warn_of_missing_columns(results)
        if self.settings.progress and (step == 0 or not everything):  # the closing summary has the last results
            metrics = {name: value for result in results.values() for name, value in result.metrics.items()}
            if line := metrics_line(metrics, self.settings.best_metric):
                show(f"step {step:,}: {line}")
        return results

    def _warn_of_missing_columns(self, results: Mapping[str, EvalResult]) -> None:
        evaluations = [result.evaluation for result in results.values() if result.evaluation]
        for name in self._unchecked_columns:
            if all(column_text(row, name) is None for evaluation in evaluations for row in evaluation.rows()):
                warn(f"report_columns has {name!r}, which no evaluated row has. Name a column of an evaluation set.")
        self._unchecked_columns = []


def _combined(results: Mapping[str, EvalResult], shares: Mapping[str, float]) -> dict[str, Any]:
    """Averages the metrics that all holdouts have. Each holdout counts by its training set's share."""
    parts = []
    for name in shares:
        parts.append({key.partition("/")[2]: value for key, value in results[name].metrics.items()})
    shared_metrics = [metric for metric in parts[0] if all(metric in part for part in parts)]
    combined: dict[str, Any] = {}
    for metric in shared_metrics:
        values = [part[metric] for part in parts]
        if metric in ("seconds", "rows"):
            combined[metric] = sum(values)
        elif metric == "partial":
            combined[metric] = any(values)
        elif isinstance(values[0], float):
            terms = [share * value for share, value in zip(shares.values(), values, strict=True)]
            combined[metric] = math.hypot(*terms) if "_stderr" in metric else sum(terms)
    return {f"holdout/{metric}": value for metric, value in combined.items()}

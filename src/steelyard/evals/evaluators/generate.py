"""Generates a text for each row, and compares it with the row's references."""

from collections.abc import Iterator
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from steelyard.data.dataset import meta_of
from steelyard.data.prompts import PromptEncoder
from steelyard.errors import SteelyardError, counted
from steelyard.evals.evaluator import EvalData, Evaluator
from steelyard.evals.results import Evaluation, RowResult, as_metrics, with_results
from steelyard.evals.runner import Runner
from steelyard.evals.text.metrics import text_metric
from steelyard.example import Floats
from steelyard.generation.search import Output
from steelyard.logging import warn

_OUTPUT_STATS = 3  # a row's first statistics: 1, the output's length, and whether it hit max_new_tokens


class GenerationEvaluator(Evaluator):
    generates = True

    def __init__(self, data: EvalData) -> None:
        settings = self._settings = data.settings
        encoder = PromptEncoder(data.tokenizer, data.config, settings, data.label_names)
        self.examples, self.answers = encoder(data.sample(data.rows()))  # each row's answer is a list of references
        missing = sum(not references for references in self.answers)
        if missing == len(self.answers) and any(isinstance(metric, str) for metric in settings.metrics):
            raise SteelyardError("No row has a reference to judge its output by. Name the column in reference_column.")
        if 0 < missing < len(self.answers):
            warn(f"{data.name} has {counted(missing, 'row')} with no reference, which the metrics leave out.")

        wanted = settings.metrics or ["exact_match" if settings.answer_pattern else "rouge"]
        if settings.answer_pattern and "exact_match" not in wanted:
            raise SteelyardError("answer_pattern is for exact_match. Add that to metrics.")
        self._functions = [metric for metric in wanted if callable(metric)]
        names = dict.fromkeys(metric for metric in wanted if not callable(metric))
        metrics = [text_metric(name, self.answers, settings.answer_pattern) for name in names]
        borders = list(accumulate((metric.size for metric in metrics), initial=_OUTPUT_STATS))
        self._columns = {metric: slice(*span) for metric, span in zip(metrics, pairwise(borders), strict=True)}
        self._width = borders[-1]

    def __call__(self, runner: Runner) -> Evaluation:
        stats_of = cache(self._stats)  # a row is written as it finishes, and again at the end

        def row_result(index: int, output: Output) -> RowResult:
            row = meta_of(self.examples, index)
            results = {"prediction": output.text, "output_tokens": output.length, "hit_cap": output.hit_cap}
            if self.answers[index]:
                for metric, columns in self._columns.items():
                    results |= metric.row_results(stats_of(index, output)[columns])
                if "references" not in row:
                    results["references"] = self.answers[index]
            return row, results

        def row_results() -> Iterator[RowResult]:
            return (row_result(index, output) for index, output in outputs.items())

        outputs = runner.generate(self.examples, self._settings, lambda *done: with_results(*row_result(*done)))
        stats = np.array([stats_of(index, output) for index, output in outputs.items()]).reshape(-1, self._width)
        extra_metrics = self._user_metrics(outputs)
        if self._settings.time_budget:
            extra_metrics |= {"partial": len(outputs) < len(self.examples), "rows": len(outputs)}
        return Evaluation(stats, self._metrics, row_results, extra_metrics)

    def _stats(self, index: int, output: Output) -> Floats:
        stats: list[float] = [1, output.length, output.hit_cap]
        for metric in self._columns:
            stats += metric.stats(output.text, self.answers[index])
        return np.array(stats, dtype=np.float64)

    def _metrics(self, sums: Floats) -> dict[str, float]:
        rows, tokens, capped = sums[:_OUTPUT_STATS].tolist()
        if not rows:
            return {}
        metrics: dict[str, float] = {}
        for metric, columns in self._columns.items():
            metrics |= metric.metrics(sums[columns])
        return metrics | {"output_tokens": tokens / rows, "hit_cap": capped / rows}

    def _user_metrics(self, outputs: dict[int, Output]) -> dict[str, Any]:
        """Calls the user's functions, with a string as each row's reference, or lists if any row has several."""
        most_references = max(map(len, self.answers), default=0)
        judged = [index for index in outputs if self.answers[index] or not most_references]
        if not judged:
            return {}
        metrics: dict[str, Any] = {}
        for number, function in enumerate(self._functions, start=1):
            predictions = [outputs[index].text.strip() for index in judged]
            references = [list(self.answers[index]) for index in judged]
            if most_references == 1:
                references = [texts[0] for texts in references]
            name = getattr(function, "__name__", "score").replace("<lambda>", "score")
            unique_name = f"{name}_{number}" if name in metrics else name
            metrics |= as_metrics(function(predictions, references), f"The metric {name}", unique_name)
        return metrics


EVALUATOR = GenerationEvaluator

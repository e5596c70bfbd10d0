"""Sets whose rows are judged by the text that a model writes for them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from steelyard.batching.targets import Floats
from steelyard.data.dataset import meta_of
from steelyard.data.prompts import Prompts
from steelyard.errors import SteelyardError
from steelyard.evals.results import Evaluation, Runner, as_numbers, with_results
from steelyard.evals.text.metrics import text_metric
from steelyard.generation.search import Output
from steelyard.settings.evaluation import EvalSetSettings

_OWN_TERMS = 3  # 1, the output's length, and whether it hit the cap


class GenerationSet:
    def __init__(self, prompts: Prompts, settings: EvalSetSettings) -> None:
        self.examples, self.references, self.settings = *prompts, settings
        self.answers: Sequence[Any] = self.references
        self._referenced = [own for own in self.references if own]
        wanted = settings.metrics or ["exact_match" if settings.answer_pattern else "rouge"]
        if settings.answer_pattern and "exact_match" not in wanted:
            raise SteelyardError("answer_pattern is for exact_match. Add that to metrics.")
        self._functions = [metric for metric in wanted if callable(metric)]
        names = dict.fromkeys(metric for metric in wanted if not callable(metric))
        self._metrics = [text_metric(name, self.references, settings.answer_pattern) for name in names]
        borders = accumulate((metric.size for metric in self._metrics), initial=_OWN_TERMS)
        self._columns = [slice(*pair) for pair in pairwise(borders)]

    def __call__(self, runner: Runner) -> Evaluation:
        known: dict[int, Floats] = {}

        def terms_of(index: int, output: Output) -> Floats:
            if index not in known:
                known[index] = self._terms(output, self.references[index])
            return known[index]

        def result_of(index: int, output: Output) -> tuple[Mapping[str, Any], dict[str, Any]]:
            own = {"prediction": output.text, "output_tokens": output.length, "hit_cap": output.hit_cap}
            for metric, columns in zip(self._metrics, self._columns, strict=True):
                own |= metric.row_results(terms_of(index, output)[columns]) if self.references[index] else {}
            fields = meta_of(self.examples, index)
            return fields, own | (
                {"references": self.references[index]} if self.references[index] and "references" not in fields else {}
            )

        outputs = runner.outputs(self.examples, self.settings, lambda *row: with_results(*result_of(*row)))
        outputs = dict(sorted(outputs.items()))

        def results() -> Iterator[tuple[Mapping[str, Any], dict[str, Any]]]:
            return (result_of(*row) for row in outputs.items())

        width = _OWN_TERMS + sum(metric.size for metric in self._metrics)
        terms = np.array([terms_of(*row) for row in outputs.items()]).reshape(-1, width)
        whole = self._of_functions(outputs)
        if self.settings.time_budget:
            whole |= {"partial": len(outputs) < len(self.examples), "rows": len(outputs)}
        return Evaluation(terms, self._metrics_of, results, whole)

    def _terms(self, output: Output, references: list[str]) -> Floats:
        terms: list[float] = [1, output.length, output.hit_cap]
        for metric in self._metrics:
            terms += metric.terms(output.text, references) if references else [0] * metric.size
        return np.array(terms, dtype=np.float64)

    def _metrics_of(self, sums: Floats) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for metric, columns in zip(self._metrics, self._columns, strict=True):
            metrics |= metric.metrics(sums[columns])
        rows, tokens, capped = sums[:_OWN_TERMS].tolist()
        return metrics | {"output_tokens": tokens / rows, "hit_cap": capped / rows} if rows else {}

    def _of_functions(self, outputs: dict[int, Output]) -> dict[str, Any]:
        """A user's metric gets a string for each row, or lists if any row has several references."""
        judged = [index for index in outputs if self.references[index] or not self._referenced]
        single = self._referenced and all(len(own) == 1 for own in self._referenced)
        metrics: dict[str, Any] = {}
        for number, function in enumerate(self._functions if judged else ()):
            name = getattr(function, "__name__", "score").replace("<lambda>", "score")
            references = [self.references[i][0] if single else list(self.references[i]) for i in judged]
            result = function([outputs[index].text.strip() for index in judged], references)
            metrics |= as_numbers(result, f"The metric {name}", f"{name}_{number + 1}" if name in metrics else name)
        return metrics

"""Generates a text for each row, and compares it with the row's reference texts. A chat's output is parsed first."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from steelyard.data.chat.output.parsing import Reply
from steelyard.data.prompts import PromptEncoder, Prompts
from steelyard.data.store.table import arrays_of, meta_of
from steelyard.errors import SteelyardError, counted
from steelyard.evals.evaluator import EvalData, Evaluator
from steelyard.evals.excerpts import EXCERPT, Excerpt, decoded, keeps_excerpts, reply_text
from steelyard.evals.results import Evaluation, RowResult, as_metrics, with_results
from steelyard.evals.runner import Runner
from steelyard.evals.text.metrics import text_metric
from steelyard.example import Floats
from steelyard.generation.options import writing_turns
from steelyard.generation.search import Output
from steelyard.logging import warn
from steelyard.settings.evaluation import METRICS
from steelyard.settings.functions import load_function

_OUTPUT_STATS = 3  # a row's first statistics: 1, the output's length, and whether it hit max_new_tokens


class GenerationEvaluator(Evaluator):
    generates = True

    def __init__(self, data: EvalData) -> None:
        settings = data.settings
        self._settings = settings
        self.examples, self._reference_texts, self._turns = self._encoded(data)
        self._calls = [turn.calls if turn else [] for turn in self._turns]
        wanted = self._wanted_metrics(data.name)
        self.answers = self._reference_texts
        if "tool_calls" in settings.metrics:
            self.answers = [
                [texts, repr(calls)] for texts, calls in zip(self._reference_texts, self._calls, strict=True)
            ]
        custom = [metric for metric in wanted if metric not in METRICS]
        self.functions = [load_function(metric, "metrics", "predictions", "references") for metric in custom]
        names = dict.fromkeys(metric for metric in wanted if metric in METRICS)
        self._scorers = {name: text_metric(name, self._reference_texts, settings.answer_pattern) for name in names}
        self._columns: dict[str, slice] = {}  # where each metric's statistics are among those of a row
        self._num_stats = _OUTPUT_STATS
        for name, metric in self._scorers.items():
            self._columns[name] = slice(self._num_stats, self._num_stats + metric.size)
            self._num_stats += metric.size
        self._previous: dict[int, Output] = {}  # each row's last output

    def _encoded(self, data: EvalData) -> Prompts:
        encoder = PromptEncoder(
            data.tokenizer, data.config, data.settings, data.label_names, labels_are_signs=data.labels_are_signs
        )
        return encoder(data.sample(data.rows()))

    def _wanted_metrics(self, set_name: str) -> list[Any]:
        """Chooses the metrics, and checks that the rows have reference texts for them."""
        settings = self._settings
        wanted = settings.text_metrics
        if not wanted:
            wanted = ["exact_match" if settings.answer_pattern else "rouge"]
            if any(self._calls):
                wanted.append("tool_calls")
        if settings.answer_pattern and "exact_match" not in wanted:
            raise SteelyardError("answer_pattern is for exact_match. Add that to metrics.")
        compares_texts = any(metric in METRICS and metric != "tool_calls" for metric in settings.metrics)
        if compares_texts and not any(self._reference_texts):
            if any(self._calls):
                raise SteelyardError("The replies are tool calls, with no text to compare. Set metrics to tool_calls.")
            raise SteelyardError("No row has a reference text for its output. Name the column in reference_column.")
        missing = 0
        for texts, calls in zip(self._reference_texts, self._calls, strict=True):
            is_judged = texts or (calls and "tool_calls" in wanted)
            if not is_judged:
                missing += 1
        if 0 < missing < len(self._reference_texts):
            warn(f"{set_name} has {counted(missing, 'row')} with no reference text, which the metrics leave out.")
        return wanted

    def __call__(self, runner: Runner) -> Evaluation:
        reply_of = cache(self._reply)  # a row is written as it finishes, and again at the end
        stats_of = cache(lambda index, output: self._stats(index, output, reply_of(index, output)))
        with_excerpts = keeps_excerpts()

        def row_result(index: int, output: Output) -> RowResult:
            row = meta_of(self.examples, index)
            reply = reply_of(index, output)
            turn = self._turns[index]
            results: dict[str, Any] = {"prediction": reply.content}
            if turn:
                results |= {"reasoning": reply.reasoning, "tool_calls": reply.tool_calls}
            results |= {"output_tokens": output.length, "hit_cap": output.hit_cap}
            for name, metric in self._scorers.items():
                results |= metric.row_results(stats_of(index, output)[self._columns[name]])
            if self._reference_texts[index] and "references" not in row:
                results["references"] = self._reference_texts[index]
            if turn and "tool_calls" in self._scorers:
                results |= {"turn": turn.index, "reference_tool_calls": turn.calls}
            if with_excerpts:
                results[EXCERPT] = self._excerpt(index, reply, runner.tokenizer)
            return row, results

        def row_results() -> Iterator[RowResult]:
            return (row_result(index, output) for index, output in outputs.items())

        def as_row(index: int, output: Output) -> dict[str, Any]:
            return with_results(*row_result(index, output))

        with writing_turns(self._turns):
            outputs = runner.generate(self.examples, self._settings, as_row, previous=self._previous)
        self._previous |= outputs
        stats = np.array([stats_of(index, output) for index, output in outputs.items()]).reshape(-1, self._num_stats)
        contents = {index: reply_of(index, output).content for index, output in outputs.items()}
        extra_metrics = self._user_metrics(self.functions, contents)
        if self._settings.time_budget:
            extra_metrics |= {"partial": len(outputs) < len(self.examples), "rows": len(outputs)}
        return Evaluation(stats, self._metrics, row_results, extra_metrics, example_indices=list(outputs))

    def _reply(self, index: int, output: Output) -> Reply:
        turn = self._turns[index]
        parsed = turn.parse(output.raw) if turn else None
        return parsed or Reply(output.text)

    def _excerpt(self, index: int, reply: Reply, tokenizer: Any) -> Excerpt:
        prompt = arrays_of(self.examples, index)
        tokens = prompt.source.tokens if prompt.source else prompt.tokens
        return {
            "prompt": decoded(tokens, tokenizer),
            "answer": reply_text(self._reference_texts[index], self._calls[index]),
            "output": reply_text([reply.content], reply.tool_calls),
        }

    def _stats(self, index: int, output: Output, reply: Reply) -> Floats:
        stats: list[float] = [1, output.length, output.hit_cap]
        for name, metric in self._scorers.items():
            if name == "tool_calls":
                stats += metric.stats(reply.tool_calls, self._calls[index])
            else:
                stats += metric.stats(reply.content, self._reference_texts[index])
        return np.array(stats, dtype=np.float64)

    def _metrics(self, sums: Floats) -> dict[str, float]:
        rows, tokens, capped = sums[:_OUTPUT_STATS].tolist()
        if not rows:
            return {}
        metrics: dict[str, float] = {}
        for name, metric in self._scorers.items():
            metrics |= metric.metrics(sums[self._columns[name]])
        return metrics | {"output_tokens": tokens / rows, "hit_cap": capped / rows}

    def _user_metrics(self, functions: Sequence[Any], contents: dict[int, str]) -> dict[str, Any]:
        """Calls the user's functions. Each row's reference text is a string, or a list if any row has several."""
        most_references = max(map(len, self._reference_texts), default=0)
        indices = [index for index in contents if self._reference_texts[index] or not most_references]
        if not indices:
            return {}
        metrics: dict[str, Any] = {}
        for number, function in enumerate(functions, start=1):
            predictions = [contents[index].strip() for index in indices]
            reference_texts: list[Any] = [list(self._reference_texts[index]) for index in indices]
            if most_references == 1:
                reference_texts = [texts[0] for texts in reference_texts]
            name = getattr(function, "__name__", "score").replace("<lambda>", "score")
            unique_name = f"{name}_{number}" if name in metrics else name
            metrics |= as_metrics(function(predictions, reference_texts), f"The metric {name}", unique_name)
        return metrics


EVALUATOR = GenerationEvaluator

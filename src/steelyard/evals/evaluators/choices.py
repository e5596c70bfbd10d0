"""Multiple choice: the choice with the highest log-likelihood is the prediction."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from steelyard.data.choices import EncodedQuestion, QuestionEncoder
from steelyard.data.formats.questions import QuestionReader
from steelyard.data.readers.opening import open_few_shot
from steelyard.data.store.table import arrays_of
from steelyard.errors import SteelyardError, counted
from steelyard.evals.evaluator import EvalData, Evaluator
from steelyard.evals.excerpts import EXCERPT, Excerpt, choice_excerpt, keeps_excerpts
from steelyard.evals.results import Evaluation, RowResult, mean_and_stderr
from steelyard.evals.runner import Runner
from steelyard.example import ExampleArrays, Floats
from steelyard.logging import warn


class ChoiceEvaluator(Evaluator):
    supports_few_shot = True

    def __init__(self, data: EvalData) -> None:
        settings = data.settings
        rows = data.rows()
        reader = self._reader(data)
        if settings.shots_data:
            # One extra row is read, to replace a few-shot row while that row is itself being scored.
            available = open_few_shot(settings.shots_data, settings).read(data.expected_columns)
            few_shot = list(islice(available, min(settings.shots, 2**31) + 1))
        else:
            few_shot = rows[: settings.shots]
            rows = rows[settings.shots :]
        if settings.shots_data and not settings.shots:
            raise SteelyardError("shots_data has no effect while shots is 0. Set shots.")
        if len(few_shot) < settings.shots or not rows:
            raise SteelyardError(
                f"shots is {settings.shots}, which needs that many few-shot rows, and at least one row to score. "
                "Lower shots, or add rows."
            )
        encoder = QuestionEncoder(reader, data.tokenizer, data.config, settings)
        self.questions, self.examples = encoder(data.sample(rows), few_shot)
        self.answers = [list(map(int, question.gold)) for question in self.questions]
        self._with_details = settings.token_details
        unanswered = self.answers.count([])
        if 0 < unanswered < len(self.answers):
            warn(f"{data.reader.name} has {counted(unanswered, 'row')} with no answer, which accuracy leaves out.")

    def __call__(self, runner: Runner) -> Evaluation:
        totals = np.zeros(len(self.examples))
        details = {}
        for index, scores in runner.score(self.examples):
            totals[index] = scores.logprobs.sum()
            if self._with_details:
                tokens, weights, *_ = arrays_of(self.examples, index)
                details[index] = scores.details(tokens[weights != 0], runner.tokenizer)
        scored = [(each, totals[each.first : each.first + len(each.lengths)]) for each in self.questions]
        with_excerpts = keeps_excerpts()

        def row_results() -> Iterator[RowResult]:
            for question, logliks in scored:
                results = self._results(question, logliks)
                if details:
                    results["token_details"] = [details[question.first + i] for i in range(len(logliks))]
                if with_excerpts:
                    results[EXCERPT] = self._excerpt(question, int(logliks.argmax()), runner.tokenizer)
                yield question.fields, results

        stats = np.array([self._stats(question, logliks) for question, logliks in scored])
        firsts = [question.first for question in self.questions]
        return Evaluation(stats, self._metrics, row_results, self._extra_metrics(scored), example_indices=firsts)

    def _reader(self, data: EvalData) -> QuestionReader:
        return QuestionReader(data.settings, data.label_names)

    def _results(self, question: EncodedQuestion, logliks: Floats) -> dict[str, Any]:
        results = {
            "choice_logliks": logliks.tolist(),
            "prediction": int(logliks.argmax()),
            "probabilities": np.exp(logliks - np.logaddexp.reduce(logliks)).tolist(),
        }
        if question.gold:
            results["correct"] = argmax_shares(logliks)[question.gold].sum()
        return results

    def _excerpt(self, question: EncodedQuestion, chosen: int, tokenizer: Any) -> Excerpt:
        def example(choice: int) -> ExampleArrays:
            return arrays_of(self.examples, question.first + choice)

        # The first and the last choice show where the query ends, even if the chosen one is the right one.
        others = [example(0), example(len(question.lengths) - 1)]
        return choice_excerpt(example(chosen), list(map(example, question.gold)), others, tokenizer)

    def _stats(self, question: EncodedQuestion, logliks: Floats) -> list[float]:
        acc = float(argmax_shares(logliks)[question.gold].sum())
        acc_norm = float(argmax_shares(logliks / question.lengths)[question.gold].sum())
        return [bool(question.gold), acc, acc**2, acc_norm, acc_norm**2]

    def _metrics(self, sums: Floats) -> dict[str, float]:
        count, acc, acc_squares, acc_norm, acc_norm_squares = sums
        metrics = mean_and_stderr("acc", count, acc, acc_squares)
        return metrics | mean_and_stderr("acc_norm", count, acc_norm, acc_norm_squares)

    def _extra_metrics(self, scored: list[tuple[EncodedQuestion, Floats]]) -> dict[str, Any]:
        return {}


def argmax_shares(values: Floats) -> Floats:
    """Splits one point among the choices that tie for first place, so their order never matters. NaN wins nothing."""
    top = values == values.max()
    return top / max(top.sum(), 1)


EVALUATOR = ChoiceEvaluator

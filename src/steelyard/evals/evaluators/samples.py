"""Samples and grades answers to each row, for the mean reward, pass@k, and the rates of text to avoid."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from steelyard.data.prompts import Prompts
from steelyard.data.store.table import meta_of
from steelyard.evals.evaluator import EvalData
from steelyard.evals.evaluators.generate import GenerationEvaluator
from steelyard.evals.excerpts import EXCERPT, keeps_excerpts
from steelyard.evals.results import Evaluation, RowResult, mean_and_stderr, with_results
from steelyard.evals.runner import Runner
from steelyard.evals.sampling.grading import Grade
from steelyard.evals.sampling.sampler import Answer, Sampler
from steelyard.example import Floats
from steelyard.settings.evaluation import SampleSettings


class SampleEvaluator(GenerationEvaluator):
    """A row's statistics are means over its samples, so a standard error treats each prompt as one observation."""

    def __init__(self, data: EvalData) -> None:
        super().__init__(data)
        self._samples = data.settings.samples or 1
        self._text_functions = list(self.functions)
        if self._sampler.grader.function:
            self.functions = [*self.functions, self._sampler.grader.function]
        self._rate_names = _rate_names(data.settings)

    def _encoded(self, data: EvalData) -> Prompts:
        self._sampler = Sampler(data, data.sample(data.rows()))
        return self._sampler.prompts

    def _wanted_metrics(self, set_name: str) -> list[Any]:
        has_text_metrics = self._settings.text_metrics or self._settings.answer_pattern
        if self._settings.has_grader and not has_text_metrics:
            return []
        return super()._wanted_metrics(set_name)

    def __call__(self, runner: Runner) -> Evaluation:
        def ungraded(index: int, answer: Answer) -> dict[str, Any]:
            return with_results(meta_of(self.examples, index), {"prediction": answer.reply.content})

        answers = self._sampler.draw(runner, ungraded)
        all_grades = runner.ranks.on_main(lambda: list(self._sampler.grades(answers)))
        grades = dict(zip(answers, all_grades, strict=True))
        rates = {index: self._rates(of_prompt) for index, of_prompt in grades.items()}
        stats = np.zeros((len(answers), self._num_stats + 2 * len(self._rate_names)))
        for row, (index, of_prompt) in zip(stats, answers.items(), strict=True):
            of_text = np.mean([self._stats(index, answer.output, answer.reply) for answer in of_prompt], axis=0)
            values = np.array(list(rates[index].values()))
            row[:] = np.concatenate([of_text, values, values**2])
        with_excerpts = keeps_excerpts()

        def row_results() -> Iterator[RowResult]:
            for row, (index, of_prompt) in zip(stats, answers.items(), strict=True):
                samples = list(map(_described, of_prompt, grades[index]))
                results: dict[str, Any] = {"prediction": samples[0]["text"], "hit_cap": samples[0]["hit_cap"]}
                for name, metric in self._scorers.items():
                    results |= metric.row_results(row[self._columns[name]])
                results |= rates[index] | {"samples": samples}
                if with_excerpts:
                    worst = of_prompt[_worst_index(grades[index])]
                    results[EXCERPT] = self._excerpt(index, worst.reply, runner.tokenizer)
                yield meta_of(self.examples, index), results

        extra_metrics = self._mean_user_metrics(answers)
        if self._settings.time_budget:
            extra_metrics |= {"partial": len(answers) < len(self.examples), "rows": len(answers)}
        return Evaluation(stats, self._all_metrics, row_results, extra_metrics, example_indices=list(answers))

    def _rates(self, grades: list[Grade]) -> dict[str, float]:
        """Returns a prompt's value of each of `_rate_names`."""
        values = {
            f"pass@{self._samples}": [any(grade.passes for grade in grades)],
            "pass@1": [grade.passes for grade in grades],
            "reward": [grade.reward for grade in grades],
            "avoid_rate": [any(grade.matches) for grade in grades],
            "repeat_rate": [grade.has_loop for grade in grades],
        }
        for number, pattern in enumerate(self._settings.avoid):
            values[f"avoid_rate/pattern={pattern}"] = [grade.matches[number] for grade in grades]
        return {name: float(np.mean(np.array(values[name]))) for name in self._rate_names}

    def _all_metrics(self, sums: Floats) -> dict[str, float]:
        totals, squares = sums[self._num_stats :].reshape(2, -1)
        metrics: dict[str, float] = {}
        for name, total, square in zip(self._rate_names, totals, squares, strict=True):
            if "/" not in name:
                metrics |= mean_and_stderr(name, sums[0], total, square)
            elif sums[0]:
                metrics[name] = float(total / sums[0])
        return metrics | self._metrics(sums)

    def _mean_user_metrics(self, answers: dict[int, list[Answer]]) -> dict[str, Any]:
        """Calls the user's metrics on all first samples, on all second ones and so on, and averages the results."""
        results = []
        for number in range(self._samples):
            contents = {index: of_prompt[number].reply.content for index, of_prompt in answers.items()}
            results.append(self._user_metrics(self._text_functions, contents))
        return {name: float(np.mean([each[name] for each in results if name in each])) for name in results[0]}


def _rate_names(settings: SampleSettings) -> list[str]:
    """Lists the metrics that come from the grades."""
    names = []
    if settings.has_grader:
        names.append("pass@1")
        if (settings.samples or 1) > 1:
            names.append(f"pass@{settings.samples}")
    if settings.reward is not None:
        names.append("reward")
    if settings.avoid:
        names.append("avoid_rate")
    if len(settings.avoid) > 1:
        names += [f"avoid_rate/pattern={pattern}" for pattern in dict.fromkeys(settings.avoid)]
    if settings.avoid_repeats:
        names.append("repeat_rate")
    return names


def _worst_index(grades: list[Grade]) -> int:
    return min(range(len(grades)), key=lambda index: (grades[index].passes, grades[index].reward))


def _described(answer: Answer, grade: Grade) -> dict[str, Any]:
    return {
        "text": answer.reply.content,
        "reward": grade.reward,
        "passes": grade.passes,
        "hit_cap": answer.output.hit_cap,
    }


EVALUATOR = SampleEvaluator

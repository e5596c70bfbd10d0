"""`evaluate` and `score_choices`."""

from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from steelyard.errors import SteelyardError
from steelyard.evals.preparing import EvalSet, prepare
from steelyard.evals.protocol import Evaluation
from steelyard.evals.scoring import scores, without_trace
from steelyard.json_lines import json_line
from steelyard.model import anatomy
from steelyard.notices import notice_once
from steelyard.progress import progress_bar
from steelyard.settings.base import parse
from steelyard.settings.groups import ComputeSettings, EvaluateSettings


class Outcome(NamedTuple):
    metrics: dict[str, Any]  # as NAME/METRIC
    evaluation: Evaluation | None  # None for a user's function


def evaluate(model: Any, tokenizer: Any, evals: Mapping[str, Any], **settings: Any) -> dict[str, Any]:
    """Metrics as `{"NAME/METRIC": value}`. The model, its mode and the random state are left as they were.

    Args:
        evals: For each name: data as `encode` takes it, or a dict of `data` and that set's own settings, or a
            function `(model, tokenizer)` that returns a number or a dict of numbers.
        **settings: Those on data and evaluation in docs/settings.md, for all sets. With `out`, each set's rows
            and results are written to `out/NAME.results.jsonl`.
    """
    checked = parse(EvaluateSettings, settings)
    metrics: dict[str, Any] = {}
    for eval_set in prepare(evals, tokenizer, anatomy.transformer_of(model).config, checked, checked.seed):
        outcome = run_set(model, tokenizer, eval_set, checked)
        if checked.out:
            write_rows(outcome, Path(checked.out) / f"{eval_set.name}.results.jsonl")
        metrics |= outcome.metrics
        remark_on_no_metrics(outcome, eval_set.name)
    return metrics


def score_choices(model: Any, tokenizer: Any, rows: Any, **settings: Any) -> list[list[float]]:
    """For each row of `{"query", "choices"}`, the log-likelihood of each choice.

    A choice follows its query after one space, with no EOS and no chat template; `separator` and `chat` change
    that. `rows` and `settings` are what `evaluate` takes for one set.
    """
    if isinstance(rows, list) and not rows:
        return []
    checked = parse(EvaluateSettings, {"progress": False, "eval_kind": "choices"} | settings)
    config = anatomy.transformer_of(model).config
    (eval_set,) = prepare({"choices": {"data": rows}}, tokenizer, config, checked, checked.seed)
    outcome = run_set(model, tokenizer, eval_set, checked)
    if checked.out:
        write_rows(outcome, Path(checked.out) / "choices.results.jsonl")
    assert outcome.evaluation is not None
    return [results["choice_logliks"] for _, results in outcome.evaluation.results()]


def run_set(model: Any, tokenizer: Any, eval_set: EvalSet, settings: ComputeSettings) -> Outcome:
    name, evaluator, evaluation = eval_set.name, eval_set.evaluator, None
    with without_trace(model):
        if evaluator is None:
            assert eval_set.function is not None
            metrics = _numbers(eval_set.function(model, tokenizer), name)
        else:
            with progress_bar(len(evaluator.examples), name, "example", shown=settings.progress, leave=False) as bar:
                evaluation = evaluator(lambda examples: scores(model, examples, settings, bar.update))
            metrics = evaluation.metrics(eval_set.settings.group_by)
    return Outcome({f"{name}/{metric}": value for metric, value in metrics.items()}, evaluation)


def remark_on_no_metrics(outcome: Outcome, name: str) -> None:
    if outcome.evaluation is not None and not outcome.metrics:
        notice_once(
            f"No row of {name} has an answer, so it has scores for each row but no metrics. "
            "If a column holds the answers, name it in answer_column or label_column."
        )


def write_rows(outcome: Outcome, path: Path) -> None:
    if outcome.evaluation is None:
        return
    partial = path.with_name(f"{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w", encoding="utf-8") as file:
            file.writelines(map(json_line, outcome.evaluation.rows()))
        partial.replace(path)
    except OSError as error:
        raise SteelyardError(
            f"out: cannot write {path} ({error.strerror}). Check its space and permissions."
        ) from error


def _numbers(result: Any, name: str) -> dict[str, float]:
    values = dict(result) if isinstance(result, Mapping) else {"score": result}
    for metric, value in values.items():
        if not isinstance(value, Real) and getattr(value, "shape", None) != ():
            raise SteelyardError(
                f"The evaluator {name} gave {value!r} as {metric}. Return a number, or a dict of them."
            )
    return {metric: float(value) for metric, value in values.items()}

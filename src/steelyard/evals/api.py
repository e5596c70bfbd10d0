"""`evaluate`, `score_choices` and `generate`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from steelyard.data.prompts import PromptEncoder
from steelyard.distributed.process_group import ALONE, Ranks
from steelyard.errors import SteelyardError
from steelyard.evals.evaluator import EvalSet
from steelyard.evals.files import Sink, rows_so_far, write_rows
from steelyard.evals.results import Evaluation, as_numbers
from steelyard.evals.runner import ModelRunner
from steelyard.evals.scoring import evaluation_mode
from steelyard.evals.sets import prepare, prompt_rows, remark_on_unused_generation
from steelyard.logging import run_scope, warn_once
from steelyard.model import introspect
from steelyard.settings.base import parse
from steelyard.settings.evaluation import ComputeSettings, EvalSetSettings, EvaluateSettings, GenerateCall


class EvalResult(NamedTuple):
    metrics: dict[str, Any]  # as NAME/METRIC
    evaluation: Evaluation | None  # None for a user's function


@run_scope()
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
    sets = prepare(evals, tokenizer, introspect.transformer_of(model).config, checked, checked.seed)
    remark_on_unused_generation(sets, checked)
    for eval_set in sets:
        outcome = run_and_write(model, tokenizer, eval_set, checked, results_path(checked.out, eval_set.name))
        metrics |= outcome.metrics
        remark_on_no_metrics(outcome, eval_set.name)
    return metrics


@run_scope()
def score_choices(model: Any, tokenizer: Any, rows: Any, **settings: Any) -> list[list[float]]:
    """For each row of `{"query", "choices"}`, the log-likelihood of each choice.

    A choice follows its query after one space, with no EOS and no chat template; `separator` and `chat` change
    that. `rows` and `settings` are what `evaluate` takes for one set.
    """
    if isinstance(rows, list) and not rows:
        return []
    checked = parse(EvaluateSettings, {"progress": False, "eval_kind": "choices"} | settings)
    config = introspect.transformer_of(model).config
    (eval_set,) = prepare({"choices": {"data": rows}}, tokenizer, config, checked, checked.seed)
    outcome = run_and_write(model, tokenizer, eval_set, checked, results_path(checked.out, "choices"))
    assert outcome.evaluation is not None
    return [results["choice_logliks"] for _, results in outcome.evaluation.results()]


@run_scope()
def generate(model: Any, tokenizer: Any, prompts: Any, **settings: Any) -> list[str]:
    """The text that the model writes after each prompt, in order, without the prompt and without special tokens.

    Args:
        prompts: A list of strings, chats (lists of messages), rows (dicts) or examples; or a `Dataset` of rows.
        **settings: Those on generation and data in docs/settings.md, such as `max_new_tokens` and `num_beams`.
            Without `seed`, sampling draws on torch's random state.
    """
    if isinstance(prompts, str):
        raise SteelyardError("prompts is one string. Pass a list: [prompt].")
    checked = parse(GenerateCall, settings)
    if checked.skip_bad_rows or checked.long_rows == "drop":
        raise SteelyardError("generate gives an output for every prompt, so it can neither skip nor drop a row.")
    # A table's column is as good as a list; the table itself is read as rows.
    if (
        isinstance(prompts, Iterable)
        and not isinstance(prompts, Mapping)
        and not hasattr(prompts, "columns")
        and not hasattr(prompts, "column_names")
    ):
        prompts = [{"prompt": item} if isinstance(item, str | list | tuple) else item for item in prompts]
        if not prompts:
            return []
    own = EvalSetSettings(**checked.model_dump(include=set(EvalSetSettings.model_fields)))
    transformer = introspect.transformer_of(model)
    rows, label_names = prompt_rows(prompts, own)
    examples = PromptEncoder(tokenizer, transformer.config, own, label_names)(rows).examples
    samples = getattr(transformer.generation_config, "do_sample", False) if own.do_sample is None else own.do_sample
    if samples and "seed" not in settings:
        checked = checked.model_copy(update={"seed": int(torch.randint(2**32, ()))})
    with evaluation_mode(model):
        outputs = ModelRunner(model, tokenizer, "generate", checked).outputs(examples, own, lambda *_: {})
    return [outputs[index].text for index in range(len(examples))]


def run_set(
    model: Any,
    tokenizer: Any,
    eval_set: EvalSet,
    settings: ComputeSettings,
    sink: Sink | None = None,
    ranks: Ranks = ALONE,
) -> EvalResult:
    """With several `ranks`, each takes a share of the rows, and all get the whole outcome."""
    name, evaluator, evaluation = eval_set.name, eval_set.evaluator, None
    with evaluation_mode(model):
        if evaluator is None:
            assert eval_set.function is not None
            metrics = as_numbers(eval_set.function(model, tokenizer), f"The evaluator {name}", "score")
        else:
            evaluation = evaluator(ModelRunner(model, tokenizer, name, settings, sink, ranks))
            metrics = evaluation.metrics(eval_set.settings.group_by)
    return EvalResult({f"{name}/{metric}": value for metric, value in metrics.items()}, evaluation)


def run_and_write(
    model: Any, tokenizer: Any, eval_set: EvalSet, settings: ComputeSettings, path: Path | None, ranks: Ranks = ALONE
) -> EvalResult:
    path = path if ranks.is_main else None
    with rows_so_far(path) as sink:
        outcome = run_set(model, tokenizer, eval_set, settings, sink, ranks)
        if path and outcome.evaluation:
            write_rows(outcome.evaluation.rows(), path)
    return outcome


def results_path(out: str | None, name: str) -> Path | None:
    return Path(out).expanduser() / f"{name}.results.jsonl" if out else None


def remark_on_no_metrics(outcome: EvalResult, name: str) -> None:
    if outcome.evaluation is not None and not outcome.metrics:
        warn_once(
            f"No row of {name} has an answer, so it has scores for each row but no metrics. "
            "If a column holds the answers, name it in answer_column or label_column."
        )

"""The public functions `evaluate`, `predict`, `score_choices` and `generate`."""

from collections.abc import Mapping
from typing import Any

import torch

from steelyard.api.arguments import ModelArguments, as_prompt_rows, has_sampling, with_prompt_rows
from steelyard.api.reference import score_with_reference_model
from steelyard.api.run_sets import holdout_to_predict, sets_of_run
from steelyard.data.chat.replies import ChatTurn
from steelyard.data.prompts import PromptEncoder
from steelyard.errors import SteelyardError
from steelyard.evals.predictions import as_rows, prediction_set
from steelyard.evals.result_files import new_rows_file, results_file
from steelyard.evals.runner import Runner, evaluation_mode
from steelyard.evals.running import run_and_write, warn_if_no_metrics
from steelyard.evals.sets import prepare_eval_sets, read_eval_data, warn_of_unused_generation
from steelyard.generation.options import writing_turns
from steelyard.generation.search import Output
from steelyard.logging import run_scope
from steelyard.model import introspect
from steelyard.settings.evaluation import EvalSetSettings, EvaluateSettings, GenerateCall
from steelyard.settings.fast_paths import switched


@run_scope()
def evaluate(model: Any, tokenizer: Any, evals: Mapping[str, Any] | None, **settings: Any) -> dict[str, Any]:
    """Evaluates a model on named sets.

    The model, its mode and the random state are left as they were.

    Args:
        model: A model, its name, or a run's folder. A run's settings become the defaults. With a name or a folder,
            `best`, `step`, `quantize` and `trust_remote_code` apply as in `load`.
        tokenizer: The model's tokenizer. It may be None if the model is given by name.
        evals: A dict from names to sets. Each set is data as `encode` takes it, a dict with `data` and that set's own
            settings, or a function `(model, tokenizer)` that returns a number or a dict of numbers. With a run's
            folder, None evaluates the run's own sets.
        **settings: The data and evaluation settings in docs/reference/settings.md. They apply to all sets. With `out`,
            each set's rows and results are written to `out/NAME.results.jsonl`. With `reference_model`, each set that
            has a loss also gives `NAME/kl`.

    Returns:
        `{"NAME/METRIC": value}`, with the metrics of docs/reference/evaluation.md. Each value is a number, with two
        exceptions. `NAME/confusion` holds counts as `[true][predicted]`, and `NAME/partial` says whether
        `time_budget` ran out.
    """
    call = ModelArguments(model, tokenizer, settings)
    parsed = call.parse(EvaluateSettings, evals, predicts=False)
    if has_sampling(dict(parsed), evals):
        evals = with_prompt_rows(evals)
    if evals is None and call.saved and call.saved.run:
        inputs = call.inputs(call.saved.run.config.get("evals")) + call.inputs(call.saved.run.config.get("data"))
        sets = sets_of_run(call.saved.run, parsed, call.tokenizer, call.config)
    else:
        inputs = call.inputs(evals)
        sets = prepare_eval_sets(evals, call.tokenizer, call.config, parsed)
    warn_of_unused_generation(sets, parsed, call.inherited)
    files = [results_file(parsed.out, eval_set.name, inputs) for eval_set in sets]
    score_with_reference_model(sets, call.config, call.tokenizer, parsed, call.loading)

    metrics: dict[str, Any] = {}
    for eval_set, file in zip(sets, files, strict=True):
        result = run_and_write(call.model, call.tokenizer, eval_set, parsed, file)
        warn_if_no_metrics(result, eval_set.name)
        metrics |= result.metrics
    return metrics


@run_scope()
def predict(model: Any, tokenizer: Any, rows: Any, **settings: Any) -> list[dict[str, Any]]:
    """Predicts a choice, a class or a text for each row.

    Args:
        model: A model, a name or a run's folder, as in `evaluate`.
        rows: Data as `encode` takes it. A list of strings is a list of prompts. With a run's folder, None predicts
            for the run's holdout.
        **settings: The settings of `evaluate`. `out` names a new file, to which the rows are also written.

    Returns:
        A dict for each row, with the row's columns and `prediction`. That is the index of a choice, a class, or the
        generated text. Choices and classes add `choice_logliks` and `probabilities`, and `correct` if the row has an
        answer. Generated text adds `output_tokens` and `hit_cap` (whether it was cut off before it ended), and
        `references` with their metrics if the row has reference texts. A chat's reply also adds `reasoning` and
        `tool_calls`. If a column has the same name as a result, it gets the prefix `input_`. With
        `eval_kind="loss"`, each row gets its `loss` instead.
    """
    call = ModelArguments(model, tokenizer, settings)
    rows = as_rows(rows)
    parsed = call.parse(EvaluateSettings, rows, predicts=True)
    file = new_rows_file(parsed.out, call.inputs(rows))
    if isinstance(rows, list) and not rows:
        return []
    if rows is None and call.saved and call.saved.run:
        eval_set = holdout_to_predict(call.saved.run, parsed, call.tokenizer, call.config)
    else:
        eval_set = prediction_set(rows, call.tokenizer, call.config, parsed, call.inherited)
    score_with_reference_model([eval_set], call.config, call.tokenizer, parsed, call.loading)
    evaluation = run_and_write(call.model, call.tokenizer, eval_set, parsed, file).evaluation
    assert evaluation is not None
    return list(evaluation.rows())


@run_scope()
def score_choices(model: Any, tokenizer: Any, rows: Any, **settings: Any) -> list[list[float]]:
    """Returns the log-likelihood of each choice, in nats, as `result[row][choice]`.

    Args:
        rows: Rows of `{"query": text, "choices": [text, ...]}`, or other multiple-choice data that `evaluate` takes.
        **settings: The settings of `evaluate`. By default, a choice follows its query after one space, with no EOS
            and no chat template. `separator` and `chat` change that.
    """
    if isinstance(rows, list) and not rows:
        return []
    call = ModelArguments(model, tokenizer, {"progress": False, "eval_kind": "choices"} | settings)
    parsed = call.parse(EvaluateSettings, rows, predicts=False)
    file = results_file(parsed.out, "choices", call.inputs(rows))
    (eval_set,) = prepare_eval_sets({"choices": {"data": rows}}, call.tokenizer, call.config, parsed)
    score_with_reference_model([eval_set], call.config, call.tokenizer, parsed, call.loading)
    evaluation = run_and_write(call.model, call.tokenizer, eval_set, parsed, file).evaluation
    assert evaluation is not None
    return [results["choice_logliks"] for _, results in evaluation.row_results()]


@run_scope()
def generate(model: Any, tokenizer: Any, prompts: Any, **settings: Any) -> list[str]:
    """Returns a generated text for each prompt, in order, without the prompt and without special tokens.

    Some chat templates, such as that of gpt-oss, mark reasoning with special tokens. The text is then only the reply's
    content. If such a reply calls tools, it is returned exactly as generated, including the special tokens.

    Args:
        model: A model, a name or a run's folder, as in `evaluate`.
        prompts: A list of strings, chats (lists of messages), rows (dicts) or examples; or a `Dataset` of rows.
        **settings: The generation and data settings in docs/reference/settings.md, such as `max_new_tokens` and
            `num_beams`. Without `seed`, sampling uses torch's random state.
    """
    if isinstance(prompts, str):
        raise SteelyardError("prompts is one string. Pass a list: [prompt].")
    prompts = as_prompt_rows(prompts)
    call = ModelArguments(model, tokenizer, settings)
    parsed = call.parse(GenerateCall, prompts, predicts=True)
    if parsed.skip_bad_rows or parsed.long_rows == "drop":
        raise SteelyardError("generate gives an output for every prompt, so it can neither skip nor drop a row.")
    if isinstance(prompts, list) and not prompts:
        return []

    tokenizer = call.tokenizer
    config = call.config
    set_settings = EvalSetSettings(**parsed.model_dump(include=set(EvalSetSettings.model_fields)))
    data = read_eval_data("generate", prompts, set_settings, tokenizer, config, parsed.seed)
    encoder = PromptEncoder(tokenizer, config, set_settings, data.label_names)
    examples, _, turns = encoder(data.rows())

    model = call.model
    do_sample = parsed.do_sample
    if do_sample is None:
        do_sample = getattr(introspect.transformer_of(model).generation_config, "do_sample", False)
    if do_sample and parsed.temperature != 0 and "seed" not in settings:
        parsed = parsed.model_copy(update={"seed": int(torch.randint(2**32, ()))})
    with evaluation_mode(model), switched(parsed.fast_paths), writing_turns(turns):
        outputs = Runner(model, tokenizer, "generate", parsed).generate(examples, set_settings)
    return [_reply_text(output, turns[index]) for index, output in outputs.items()]


def _reply_text(output: Output, turn: ChatTurn | None) -> str:
    """Returns the text without special tokens, unless they are needed to separate the parts of the reply."""
    if not turn or not turn.parser.needs_special_tokens:
        return output.text
    reply = turn.parse(output.raw)
    if reply is None:
        return output.text
    return output.raw if reply.tool_calls else reply.content

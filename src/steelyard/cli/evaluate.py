"""`steelyard eval` and `steelyard predict`."""

import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steelyard.api.arguments import without_unfitting_templates
from steelyard.api.reference import score_with_reference_model
from steelyard.api.run_sets import holdout_to_predict, sets_of_run
from steelyard.cli.options import EvalCommand, PredictCommand
from steelyard.data.readers.inputs import input_paths
from steelyard.distributed.process_group import Ranks, launched_ranks
from steelyard.evals.predictions import prediction_set
from steelyard.evals.result_files import RowsFile, new_rows_file, results_file
from steelyard.evals.results import Difference, Sink, paired_differences
from steelyard.evals.running import EvalResult, run_and_write, run_set, warn_if_no_metrics
from steelyard.evals.sets import EvalSet, prepare_eval_sets, warn_of_unused_generation
from steelyard.fileio import json_line
from steelyard.logging import warn
from steelyard.progress import show
from steelyard.report.terminal import make_console, metrics_tables
from steelyard.runs.folder import RunFolder
from steelyard.runs.saved_models import SavedModel
from steelyard.settings.model import ModelSettings
from steelyard.settings.training import seconds


@dataclass
class _EvaluatedModel:
    """One of the models that `steelyard eval` was given, before its weights are loaded."""

    name: str
    saved: SavedModel
    config: Any
    tokenizer: Any
    sets: list[EvalSet]


def evaluate(command: EvalCommand) -> None:
    ranks = launched_ranks(seconds(command.rank_timeout))
    models = _prepare_models(command)
    warn_of_unused_generation(models[0].sets, command, _inherited(command))
    comparing = len(models) > 1
    if comparing and models[0].tokenizer.get_vocab() != models[1].tokenizer.get_vocab():
        warn("The two models have different tokenizers, so bits_per_byte is the only loss metric to compare them by.")

    inputs = _inputs(command, command.evals or command.data)
    files = []
    for number, model in enumerate(models, start=1):
        suffix = f".{number}" if comparing else ""
        files.append([results_file(command.out, eval_set.name + suffix, inputs) for eval_set in model.sets])
    ranks.barrier()  # every rank must have checked the folder before the main rank writes to it

    results = [_evaluate_model(model, own, command, ranks) for model, own in zip(models, files, strict=True)]
    if ranks.is_main:
        _print_results(results, command)


def _prepare_models(command: EvalCommand) -> list[_EvaluatedModel]:
    """Loads each model's config and tokenizer, and encodes the evaluation sets for it."""
    loading = _model_settings(command)
    run = RunFolder(command.run) if command.run else None
    evals = command.evals or command.data
    saved_models = [SavedModel(name) for name in command.model]
    models = []
    for name, saved in zip(command.model, saved_models, strict=True):
        config, tokenizer = saved.config_and_tokenizer(loading)
        models.append(_EvaluatedModel(name, saved, config, tokenizer, sets=[]))
    for model in models:
        if run and not evals:
            model.sets = sets_of_run(run, command, model.tokenizer, model.config)
        else:
            model.sets = prepare_eval_sets(evals, model.tokenizer, model.config, command)
    # A run's holdout is left out for a model with another tokenizer. It must then be left out for both models.
    common = {eval_set.name for eval_set in models[0].sets} & {eval_set.name for eval_set in models[-1].sets}
    for model in models:
        model.sets = [eval_set for eval_set in model.sets if eval_set.name in common]
    return models


def _evaluate_model(
    model: _EvaluatedModel, files: list[RowsFile | None], command: EvalCommand, ranks: Ranks
) -> dict[str, EvalResult]:
    """Evaluates each set. The weights are freed when this returns, before the next model is loaded."""
    loading = _model_settings(command)
    score_with_reference_model(model.sets, model.config, model.tokenizer, command, loading, ranks)
    loaded = model.saved.weights(loading, to_evaluate=True)
    results = {}
    for eval_set, file in zip(model.sets, files, strict=True):
        start = time.perf_counter()
        result = run_and_write(loaded, model.tokenizer, eval_set, command, file, ranks)
        results[eval_set.name] = result
        if command.progress and ranks.is_main:
            show(f"{model.name} on {eval_set.name}: {time.perf_counter() - start:.1f} s")
        warn_if_no_metrics(result, eval_set.name)
    return results


def _print_results(results: list[dict[str, EvalResult]], command: EvalCommand) -> None:
    metrics = []
    for model_results in results:
        model_metrics: dict[str, Any] = {}
        for result in model_results.values():
            model_metrics |= result.metrics
        metrics.append(model_metrics)
    comparing = len(results) > 1
    differences = _differences(results[0], results[1], command.seed) if comparing else {}
    if not command.as_json:
        make_console().print(*metrics_tables(command.model, metrics, differences))
    elif comparing:
        as_dicts = {name: difference._asdict() for name, difference in differences.items()}
        sys.stdout.write(json_line({"models": command.model, "metrics": metrics, "differences": as_dicts}))
    else:
        sys.stdout.write(json_line(metrics[0]))


def predict(command: PredictCommand) -> None:
    saved = SavedModel(command.model)
    config, tokenizer = saved.config_and_tokenizer(_model_settings(command))
    ranks = launched_ranks(seconds(command.rank_timeout))
    file = new_rows_file(command.out, _inputs(command, command.data))
    if command.data is None:
        eval_set = holdout_to_predict(RunFolder(str(command.run)), command, tokenizer, config)
    else:
        inherited = {name: getattr(command, name) for name in _inherited(command)}
        fitting = without_unfitting_templates(inherited, command.data, dict(command))
        dropped = inherited.keys() - fitting.keys()
        command = command.model_copy(update=dict.fromkeys(dropped, None))
        eval_set = prediction_set(command.data, tokenizer, config, command, inherited.keys() - {"eval_kind"})
    score_with_reference_model([eval_set], config, tokenizer, command, _model_settings(command), ranks)
    model = saved.weights(_model_settings(command), to_evaluate=True)
    if file or not ranks.is_main:
        run_and_write(model, tokenizer, eval_set, command, file, ranks)
    elif eval_set.generates:
        waiting: dict[int, Mapping[str, Any]] = {}
        try:
            run_set(model, tokenizer, eval_set, command, _in_order(waiting), ranks)
        finally:  # if time ran out or something failed, some rows may still be waiting for an earlier one
            sys.stdout.writelines(json_line(waiting[number]) for number in sorted(waiting))
    else:
        evaluation = run_set(model, tokenizer, eval_set, command, ranks=ranks).evaluation
        assert evaluation is not None
        sys.stdout.writelines(map(json_line, evaluation.rows()))


def _in_order(waiting: dict[int, Mapping[str, Any]]) -> Sink:
    """Makes a sink that writes each row to stdout as soon as all earlier rows are written."""
    written = 0

    def add(number: int, row: Mapping[str, Any]) -> None:
        nonlocal written
        waiting[number] = row
        while written in waiting:
            print(json_line(waiting.pop(written)), end="", flush=True)
            written += 1

    return add


def _inherited(command: EvalCommand | PredictCommand) -> list[str]:
    """Lists the settings that have the same value as in the run. They need no warning where they have no effect."""
    run_config = RunFolder(command.run).config if command.run else {}
    return [name for name, value in command if name in run_config and run_config[name] == value]


def _inputs(command: EvalCommand | PredictCommand, data: Any) -> list[Path]:
    run_config = RunFolder(command.run).config if command.run and not data else {}
    return input_paths(data, run_config.get("data"), run_config.get("evals"), command.shots_data, command.chat_template)


def _model_settings(command: EvalCommand | PredictCommand) -> ModelSettings:
    return ModelSettings(
        precision=command.precision, quantize=command.quantize, trust_remote_code=command.trust_remote_code
    )


def _differences(first: dict[str, EvalResult], second: dict[str, EvalResult], seed: int) -> dict[str, Difference]:
    differences: dict[str, Difference] = {}
    for name in first:
        old = first[name].evaluation
        new = second[name].evaluation
        assert old is not None
        assert new is not None
        if old.extra_metrics.get("partial") or new.extra_metrics.get("partial"):
            continue  # the two models may have generated for different rows
        differences |= {f"{name}/{metric}": value for metric, value in paired_differences(old, new, seed).items()}
    return differences

"""`steelyard eval` and `steelyard predict`."""

import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steelyard.api.arguments import without_unfitting_templates
from steelyard.api.reference import score_with_reference
from steelyard.api.run_sets import holdout_to_predict, sets_of_run
from steelyard.cli.options import EvalCommand, PredictCommand
from steelyard.data.readers.inputs import input_paths
from steelyard.distributed.process_group import launched_ranks
from steelyard.evals.predictions import prediction_set
from steelyard.evals.result_files import new_rows_file, results_file
from steelyard.evals.results import Difference, Sink, paired_differences
from steelyard.evals.running import EvalResult, run_and_write, run_set, warn_if_no_metrics
from steelyard.evals.sets import prepare_eval_sets, warn_of_unused_generation
from steelyard.fileio import json_line
from steelyard.logging import warn
from steelyard.progress import show
from steelyard.report.terminal import make_console, metrics_tables
from steelyard.runs.folder import RunFolder
from steelyard.runs.saved_models import SavedModel
from steelyard.settings.model import ModelSettings
from steelyard.settings.training import seconds


def evaluate(command: EvalCommand) -> None:
    ranks = launched_ranks(seconds(command.rank_timeout))
    loading = _model_settings(command)
    run = RunFolder(command.run) if command.run else None
    evals = command.evals or command.data
    saved = [SavedModel(name) for name in command.model]
    configs, tokenizers = zip(*(each.config_and_tokenizer(loading) for each in saved), strict=True)
    sets = []
    for tokenizer, config in zip(tokenizers, configs, strict=True):
        if run and not evals:
            sets.append(sets_of_run(run, command, tokenizer, config))
        else:
            sets.append(prepare_eval_sets(evals, tokenizer, config, command))
    # A run's holdout is left out for a model with another tokenizer, and must then be left out for both.
    common = {eval_set.name for eval_set in sets[0]} & {eval_set.name for eval_set in sets[-1]}
    sets = [[eval_set for eval_set in each if eval_set.name in common] for each in sets]
    warn_of_unused_generation(sets[0], command, _inherited(command))
    comparing = len(command.model) > 1
    if comparing and tokenizers[0].get_vocab() != tokenizers[1].get_vocab():
        warn("The two models have different tokenizers: of a loss set's metrics, only bits_per_byte compares.")

    inputs = _inputs(command, evals)
    files = {}
    for number, each in enumerate(sets):
        for eval_set in each:
            file_name = f"{eval_set.name}.{number + 1}" if comparing else eval_set.name
            files[number, eval_set.name] = results_file(command.out, file_name, inputs)
    ranks.barrier()  # every rank has looked at the folder before the main one writes to it

    results: list[dict[str, EvalResult]] = [{} for _ in command.model]
    metrics: list[dict[str, Any]] = [{} for _ in command.model]
    for number, name in enumerate(command.model):
        score_with_reference(sets[number], configs[number], tokenizers[number], command, loading, ranks)
        model = saved[number].weights(loading, to_evaluate=True)
        for eval_set in sets[number]:
            start = time.perf_counter()
            result = run_and_write(model, tokenizers[number], eval_set, command, files[number, eval_set.name], ranks)
            results[number][eval_set.name] = result
            metrics[number] |= result.metrics
            if command.progress and ranks.is_main:
                show(f"{name} on {eval_set.name}: {time.perf_counter() - start:.1f} s")
            warn_if_no_metrics(result, eval_set.name)
        del model  # before the next one is loaded
    if not ranks.is_main:
        return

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
        command = command.model_copy(update=dict.fromkeys(inherited.keys() - fitting.keys()))
        eval_set = prediction_set(command.data, tokenizer, config, command, inherited.keys() - {"eval_kind"})
    score_with_reference([eval_set], config, tokenizer, command, _model_settings(command), ranks)
    model = saved.weights(_model_settings(command), to_evaluate=True)
    if file or not ranks.is_main:
        run_and_write(model, tokenizer, eval_set, command, file, ranks)
    elif eval_set.generates:
        waiting: dict[int, Mapping[str, Any]] = {}
        try:
            run_set(model, tokenizer, eval_set, command, _in_order(waiting), ranks)
        finally:  # rows that are still behind a gap, when time ran out or something failed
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
    """Names the settings that are as the run has them, and so need no warning where they do not apply."""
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
        old, new = first[name].evaluation, second[name].evaluation
        assert old is not None
        assert new is not None
        if old.extra_metrics.get("partial") or new.extra_metrics.get("partial"):
            continue  # they have not generated for the same rows
        differences |= {f"{name}/{metric}": value for metric, value in paired_differences(old, new, seed).items()}
    return differences

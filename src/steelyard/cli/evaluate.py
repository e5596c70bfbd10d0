"""`steelyard eval` and `steelyard predict`."""

import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steelyard.cli.options import EvalCommand, PredictCommand
from steelyard.cli.run_sets import holdouts_of_run, sets_of_run
from steelyard.distributed.process_group import launched_ranks
from steelyard.errors import SteelyardError
from steelyard.evals.predictions import prediction_set
from steelyard.evals.results import Difference, Sink, paired_differences, results_path
from steelyard.evals.running import EvalResult, run_and_write, run_set, warn_if_no_metrics
from steelyard.evals.sets import prepare_eval_sets, warn_of_unused_generation
from steelyard.fileio import json_line
from steelyard.logging import warn
from steelyard.model.loading.weights import load_config_and_tokenizer, load_weights
from steelyard.progress import show
from steelyard.report.terminal import make_console, metrics_tables
from steelyard.settings.model import ModelSettings


def evaluate(command: EvalCommand, run_config: dict[str, Any]) -> None:
    ranks, loading, evals = launched_ranks(), _model_settings(command), command.evals or command.data
    configs, tokenizers = zip(*(load_config_and_tokenizer(name, loading) for name in command.model), strict=True)
    sets = [
        prepare_eval_sets(evals, *model, command) if evals else sets_of_run(command, run_config, *model)
        for model in zip(tokenizers, configs, strict=True)
    ]
    # A run's holdout is left out for a model with another tokenizer, and must then be left out for both.
    common = {eval_set.name for eval_set in sets[0]} & {eval_set.name for eval_set in sets[-1]}
    sets = [[eval_set for eval_set in each if eval_set.name in common] for each in sets]
    warn_of_unused_generation(sets[0], command, _inherited(command, run_config))
    comparing = len(command.model) > 1
    if comparing and tokenizers[0].get_vocab() != tokenizers[1].get_vocab():
        warn("The two models have different tokenizers: of a loss set's metrics, only bits_per_byte compares.")

    results: list[dict[str, EvalResult]] = [{} for _ in command.model]
    metrics: list[dict[str, Any]] = [{} for _ in command.model]
    for number, name in enumerate(command.model):
        model = load_weights(name, loading, to_evaluate=True)
        for eval_set in sets[number]:
            start = time.perf_counter()
            path = results_path(command.out, f"{eval_set.name}.{number + 1}" if comparing else eval_set.name)
            result = run_and_write(model, tokenizers[number], eval_set, command, path, ranks)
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


def predict(command: PredictCommand, run_config: dict[str, Any]) -> None:
    config, tokenizer = load_config_and_tokenizer(command.model, _model_settings(command))
    ranks = launched_ranks()
    if command.data is not None:
        eval_set = prediction_set(command.data, tokenizer, config, command, _inherited(command, run_config))
    else:
        eval_set, *others = holdouts_of_run(command, run_config, tokenizer, config)
        if others:
            raise SteelyardError("The run has a holdout for each of its sets. Name the rows with --data.")
    model = load_weights(command.model, _model_settings(command), to_evaluate=True)
    if command.out or not ranks.is_main:
        run_and_write(model, tokenizer, eval_set, command, Path(command.out or "").expanduser(), ranks)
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


def _inherited(command: EvalCommand | PredictCommand, run_config: dict[str, Any]) -> list[str]:
    """Names the settings that are as the run has them, and so need no warning where they do not apply."""
    return [name for name, value in run_config.items() if getattr(command, name, None) == value]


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

"""`steelyard eval` and `steelyard predict`."""

import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steelyard.cli.options import EvalCommand, PredictCommand
from steelyard.distributed.process_group import launched_ranks
from steelyard.evals.api import EvalResult, remark_on_no_metrics, results_path, run_and_write, run_set
from steelyard.evals.auto_kind import generates
from steelyard.evals.comparing import Difference, paired_differences
from steelyard.evals.evaluators.generate import GenerationSet
from steelyard.evals.files import Sink
from steelyard.evals.sets import prepare, remark_on_unused_generation
from steelyard.fileio import json_line
from steelyard.logging import warn
from steelyard.model.loading import load_description, load_weights
from steelyard.progress import show
from steelyard.report.terminal import make_console, metrics_tables
from steelyard.settings.model import ModelSettings


def evaluate(command: EvalCommand) -> None:
    ranks, loading, evals = launched_ranks(), _loading(command), command.evals or command.data
    described = [load_description(name, loading) for name in command.model]
    prepared = [prepare(evals, tokenizer, config, command, command.seed) for config, tokenizer in described]
    remark_on_unused_generation(prepared[0], command)
    if len(described) > 1 and described[0][1].get_vocab() != described[1][1].get_vocab():
        warn("The two models have different tokenizers: of a loss set's metrics, only bits_per_byte compares.")
    outcomes: list[dict[str, EvalResult]] = []
    for number, (name, (_, tokenizer), sets) in enumerate(zip(command.model, described, prepared, strict=True)):
        model = load_weights(name, loading, to_evaluate=True)
        outcomes.append({})
        for eval_set in sets:
            start = time.perf_counter()
            path = results_path(command.out, eval_set.name + (f".{number + 1}" if len(command.model) > 1 else ""))
            outcome = outcomes[-1][eval_set.name] = run_and_write(model, tokenizer, eval_set, command, path, ranks)
            if command.progress and ranks.is_main:
                show(f"{name} on {eval_set.name}: {time.perf_counter() - start:.1f} s")
            remark_on_no_metrics(outcome, eval_set.name)
        del model  # before the next one is loaded
    if not ranks.is_main:
        return

    metrics = [{key: value for outcome in own.values() for key, value in outcome.metrics.items()} for own in outcomes]
    differences = _differences(outcomes[0], outcomes[1], command.seed) if len(outcomes) > 1 else {}
    if not command.as_json:
        make_console().print(*metrics_tables(command.model, metrics, differences))
    elif len(metrics) == 1:
        sys.stdout.write(json_line(metrics[0]))
    else:
        seq2seq = {key: difference._asdict() for key, difference in differences.items()}
        sys.stdout.write(json_line({"models": command.model, "metrics": metrics, "differences": seq2seq}))


def predict(command: PredictCommand) -> None:
    config, tokenizer = load_description(command.model, _loading(command))
    ranks = launched_ranks()
    classes = (command.label_column or command.labels or command.label_names) and not generates(command)
    kind = {"eval_kind": "classes" if classes else "auto"} if command.eval_kind in ("auto", "loss") else {}
    (eval_set,) = prepare(
        {"data": {"data": command.data, **kind}}, tokenizer, config, command, command.seed, "generate"
    )
    remark_on_unused_generation([eval_set], command)
    model = load_weights(command.model, _loading(command), to_evaluate=True)
    if command.out or not ranks.is_main:
        run_and_write(model, tokenizer, eval_set, command, Path(command.out or "").expanduser(), ranks)
    elif isinstance(eval_set.evaluator, GenerationSet):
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
    """Writes each row to stdout as soon as all before it are there."""
    written = 0

    def add(number: int, row: Mapping[str, Any]) -> None:
        nonlocal written
        waiting[number] = row
        while written in waiting:
            print(json_line(waiting.pop(written)), end="", flush=True)
            written += 1

    return add


def _loading(command: EvalCommand | PredictCommand) -> ModelSettings:
    return ModelSettings(
        precision=command.precision, quantize=command.quantize, trust_remote_code=command.trust_remote_code
    )


def _differences(first: dict[str, EvalResult], second: dict[str, EvalResult], seed: int) -> dict[str, Difference]:
    differences: dict[str, Difference] = {}
    for name, outcome in first.items():
        one, other = outcome.evaluation, second[name].evaluation
        assert one is not None
        assert other is not None
        if one.tables.get("partial") or other.tables.get("partial"):
            continue  # they have not written the same rows
        differences |= {f"{name}/{key}": value for key, value in paired_differences(one, other, seed).items()}
    return differences

"""`steelyard eval` and `steelyard predict`."""

import sys
import time
from pathlib import Path

from steelyard.cli.options import EvalCommand, PredictCommand
from steelyard.evals.comparing import Difference, paired_differences
from steelyard.evals.preparing import prepare
from steelyard.evals.running import Outcome, remark_on_no_metrics, run_set, write_rows
from steelyard.json_lines import json_line
from steelyard.model.loading import load_description, load_weights
from steelyard.notices import notice
from steelyard.progress import show
from steelyard.report.terminal import make_console, metrics_tables
from steelyard.settings.groups import ModelSettings


def evaluate(command: EvalCommand) -> None:
    loading, evals = _loading(command), command.evals or command.data
    described = [load_description(name, loading) for name in command.model]
    prepared = [prepare(evals, tokenizer, config, command, command.seed) for config, tokenizer in described]
    if len(described) > 1 and described[0][1].get_vocab() != described[1][1].get_vocab():
        notice("The two models have different tokenizers: of a loss set's metrics, only bits_per_byte compares.")
    outcomes: list[dict[str, Outcome]] = []
    for number, (name, (_, tokenizer), sets) in enumerate(zip(command.model, described, prepared, strict=True)):
        model = load_weights(name, loading, to_evaluate=True)
        outcomes.append({})
        for eval_set in sets:
            start = time.perf_counter()
            outcome = outcomes[-1][eval_set.name] = run_set(model, tokenizer, eval_set, command)
            if command.progress:
                show(f"{name} on {eval_set.name}: {time.perf_counter() - start:.1f} s")
            remark_on_no_metrics(outcome, eval_set.name)
            if command.out:
                which = f".{number + 1}" if len(command.model) > 1 else ""
                write_rows(outcome, Path(command.out) / f"{eval_set.name}{which}.results.jsonl")
        del model  # before the next one is loaded

    metrics = [{key: value for outcome in own.values() for key, value in outcome.metrics.items()} for own in outcomes]
    differences = _differences(outcomes[0], outcomes[1], command.seed) if len(outcomes) > 1 else {}
    if not command.as_json:
        make_console().print(*metrics_tables(command.model, metrics, differences))
    elif len(metrics) == 1:
        sys.stdout.write(json_line(metrics[0]))
    else:
        paired = {key: difference._asdict() for key, difference in differences.items()}
        sys.stdout.write(json_line({"models": command.model, "metrics": metrics, "differences": paired}))


def predict(command: PredictCommand) -> None:
    config, tokenizer = load_description(command.model, _loading(command))
    classes = command.label_column or command.labels or command.label_names
    kind = {"eval_kind": "classes" if classes else "choices"} if command.eval_kind in ("auto", "loss") else {}
    (eval_set,) = prepare({"data": {"data": command.data, **kind}}, tokenizer, config, command, command.seed)
    outcome = run_set(load_weights(command.model, _loading(command), to_evaluate=True), tokenizer, eval_set, command)
    assert outcome.evaluation is not None
    if command.out:
        write_rows(outcome, Path(command.out))
    else:
        sys.stdout.writelines(map(json_line, outcome.evaluation.rows()))


def _loading(command: EvalCommand | PredictCommand) -> ModelSettings:
    return ModelSettings(precision=command.precision, trust_remote_code=command.trust_remote_code)


def _differences(first: dict[str, Outcome], second: dict[str, Outcome], seed: int) -> dict[str, Difference]:
    differences: dict[str, Difference] = {}
    for name, outcome in first.items():
        one, other = outcome.evaluation, second[name].evaluation
        assert one is not None
        assert other is not None
        differences |= {f"{name}/{key}": value for key, value in paired_differences(one, other, seed).items()}
    return differences

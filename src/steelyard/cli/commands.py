"""One function for each command. Each checks its settings before it imports torch, so that mistakes show quickly."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from steelyard.cli.flags import read_settings, read_settings_and_file
from steelyard.cli.options import (
    ChatCommand,
    EvalCommand,
    ExportCommand,
    InspectCommand,
    PlanCommand,
    PredictCommand,
    SampleCommand,
    ScoreCommand,
    SweepCommand,
    TrainCommand,
)
from steelyard.cli.paths import check_function_files, check_paths, check_sets_of_run
from steelyard.cli.process import prepare_process
from steelyard.cli.trials import trials_of
from steelyard.errors import SteelyardError
from steelyard.runs.folder import RunFolder, model_path
from steelyard.runs.inherited import warn_of_unused_run


def run_train(arguments: Sequence[str], summary: str) -> None:
    command, file = read_settings_and_file(TrainCommand, arguments, "train", summary)
    if command.out is None:
        raise SteelyardError("out is missing. Name the run's folder, as in --out runs/a.")
    prepare_process()
    check_paths(command)
    check_function_files(command)
    from steelyard.api.training import run_by_name
    from steelyard.distributed.process_group import Ranks
    from steelyard.training.run import RunInputs

    inputs = RunInputs(command.model, command.data, command.evals, settings_file=file)
    run, load = run_by_name(inputs, None, command.given_settings())
    result = run.train(load())
    if Ranks.present().is_main:
        print(result)


def run_sweep(arguments: Sequence[str], summary: str) -> None:
    command, file = read_settings_and_file(SweepCommand, arguments, "sweep", summary)
    trials = trials_of(command)
    prepare_process()
    for trial in trials:
        check_paths(trial.command)
        check_function_files(trial.command)

    from steelyard.cli.sweep import sweep

    sweep(Path(str(command.out)).expanduser(), trials, file)


def run_chat(arguments: Sequence[str], summary: str) -> None:
    command = read_settings(ChatCommand, arguments, "chat", summary)
    prepare_process()
    check_paths(command)

    from steelyard.cli.chat import chat

    chat(command)


def run_plan(arguments: Sequence[str], summary: str) -> None:
    command = read_settings(PlanCommand, arguments, "plan", summary)
    prepare_process()
    check_paths(command)
    from steelyard.cli.plan import plan

    plan(command)


def run_inspect(arguments: Sequence[str], summary: str) -> None:
    command = read_settings(InspectCommand, arguments, "inspect", summary)
    prepare_process()
    check_paths(command)
    from steelyard.cli.inspect import inspect

    inspect(command)


def run_eval(arguments: Sequence[str], summary: str) -> None:
    command = read_settings(EvalCommand, arguments, "eval", summary)
    if command.evals and command.data is not None:
        raise SteelyardError("Give the sets either with --eval or with --data.")
    prepare_process()
    check_paths(command)
    if not command.evals and command.data is None:
        if not command.run:
            raise SteelyardError("There is nothing to evaluate. Add a set, as in --eval val=val.jsonl.")
        check_sets_of_run(RunFolder(command.run).config)
    if not command.run:
        warn_of_unused_run(command.model[-1], command.chat)
    from steelyard.cli.evaluate import evaluate

    evaluate(command)


def run_predict(arguments: Sequence[str], summary: str) -> None:
    command = read_settings(PredictCommand, arguments, "predict", summary)
    if command.out and os.path.lexists(Path(command.out).expanduser()):
        raise SteelyardError(f"out: {command.out} exists. Name a new file.")
    if command.data is None and not command.run:
        raise SteelyardError("data is missing. Name the rows, as in --data rows.jsonl.")
    prepare_process()
    check_paths(command)
    if not command.run:
        warn_of_unused_run(command.model, command.chat)
    from steelyard.cli.evaluate import predict

    predict(command)


def run_sample(arguments: Sequence[str], summary: str) -> None:
    command = read_settings(SampleCommand, arguments, "sample", summary)
    prepare_process()
    check_paths(command)

    from steelyard.cli.sample import sample

    sample(command)


def run_score(arguments: Sequence[str], summary: str) -> None:
    command = read_settings(ScoreCommand, arguments, "score", summary)
    prepare_process()
    check_paths(command)

    from steelyard.cli.score import score

    score(command)


def run_report(arguments: Sequence[str], summary: str) -> None:
    parser = argparse.ArgumentParser(prog="steelyard report", description=summary)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, or a Trainer's")
    parser.add_argument("--out", type=Path, help="by default RUN/report.html, or for several runs comparison.html")
    parser.add_argument("--columns", help="columns of the evaluated rows to quote too, separated by commas")
    command = parser.parse_args(arguments)
    from steelyard.cli.report import report

    report(command)


def run_export(arguments: Sequence[str], summary: str) -> None:
    command = read_settings(ExportCommand, arguments, "export", summary)
    out = Path(command.out).expanduser().resolve()
    is_taken = out.exists() and (not out.is_dir() or any(out.iterdir()))
    if out == Path.cwd().resolve() or is_taken:
        raise SteelyardError(f"out: {command.out} exists. Name a new folder.")
    name = model_path(command.model, best=command.best, step=command.step)
    prepare_process()
    check_paths(command)
    from steelyard.cli.export import export_model

    export_model(command, name, out)

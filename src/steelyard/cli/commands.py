"""One function for each command. It parses the settings first and imports torch after, so that mistakes show fast."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from steelyard.cli.flags import read_settings
from steelyard.cli.options import EvalCommand, ExportCommand, InspectCommand, PlanCommand, PredictCommand, TrainCommand
from steelyard.cli.paths import check_function_files, check_paths, check_sets_of_run
from steelyard.cli.process import prepare_process
from steelyard.cli.run_folder import config_of_run, model_of_run, warn_of_unused_run
from steelyard.errors import SteelyardError
from steelyard.fileio import new_file_path
from steelyard.settings.base import part_of
from steelyard.settings.training import TrainSettings


def run_train(arguments: Sequence[str], summary: str) -> None:
    command = read_settings(TrainCommand, arguments, "train", summary)
    if command.out is None:
        raise SteelyardError("out is missing. Name the run's folder, as in --out runs/a.")
    prepare_process(command)
    check_paths(command)
    check_function_files(command)
    from steelyard.api.training import train_by_name
    from steelyard.distributed.process_group import Ranks

    result = train_by_name(command.model, None, command.data, command.evals, part_of(command, TrainSettings))
    if Ranks.present().is_main:
        print(result)


def run_plan(arguments: Sequence[str], summary: str) -> None:
    command = read_settings(PlanCommand, arguments, "plan", summary)
    prepare_process(None)
    check_paths(command)
    from steelyard.cli.plan import plan

    plan(command)


def run_inspect(arguments: Sequence[str], summary: str) -> None:
    command = read_settings(InspectCommand, arguments, "inspect", summary)
    prepare_process(command)
    check_paths(command)
    from steelyard.cli.inspect import inspect

    inspect(command)


def run_eval(arguments: Sequence[str], summary: str) -> None:
    command = read_settings(EvalCommand, arguments, "eval", summary)
    if command.evals and command.data is not None:
        raise SteelyardError("Give the sets either with --eval or with --data.")
    prepare_process(command)
    check_paths(command)
    run_config = config_of_run(command.run) if command.run else {}
    if not command.evals and command.data is None:
        if not command.run:
            raise SteelyardError("There is nothing to evaluate. Add a set, as in --eval val=val.jsonl.")
        check_sets_of_run(run_config)
    warn_of_unused_run(command.model[-1], command)
    from steelyard.cli.evaluate import evaluate

    evaluate(command, run_config)


def run_predict(arguments: Sequence[str], summary: str) -> None:
    command = read_settings(PredictCommand, arguments, "predict", summary)
    new_file_path(command.out)
    if command.data is None and not command.run:
        raise SteelyardError("data is missing. Name the rows, as in --data rows.jsonl.")
    prepare_process(command)
    check_paths(command)
    warn_of_unused_run(command.model, command)
    from steelyard.cli.evaluate import predict

    predict(command, config_of_run(command.run) if command.run else {})


def run_report(arguments: Sequence[str], summary: str) -> None:
    parser = argparse.ArgumentParser(prog="steelyard report", description=summary)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder")
    parser.add_argument("--out", type=Path, help="by default RUN/report.html, or for several runs comparison.html")
    command = parser.parse_args(arguments)
    from steelyard.cli.report import report

    report(command)


def run_export(arguments: Sequence[str], summary: str) -> None:
    command = read_settings(ExportCommand, arguments, "export", summary)
    out = Path(command.out).expanduser().resolve()
    if out == Path.cwd().resolve() or (out.exists() and (not out.is_dir() or any(out.iterdir()))):
        raise SteelyardError(f"out: {command.out} exists. Name a new folder.")
    name = model_of_run(command.model, best=command.best)
    prepare_process(command)
    check_paths(command)
    from steelyard.cli.export import export_model

    export_model(command, name, out)

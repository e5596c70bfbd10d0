"""`steelyard report`."""

import argparse
from pathlib import Path

from steelyard.errors import SteelyardError, first_line
from steelyard.fileio import write_atomic
from steelyard.report.page import is_report, page
from steelyard.report.runs import read_run


def report(command: argparse.Namespace) -> None:
    names_differ = len({path.resolve().name for path in command.runs}) == len(command.runs)
    runs = [read_run(path, None if names_differ else str(path)) for path in command.runs]
    default_out = command.runs[0] / "report.html" if len(runs) == 1 else Path("comparison.html")
    out = command.out or default_out
    if out.suffix not in (".html", ".htm"):
        raise SteelyardError(f"out: {out} is no page. Give a name that ends in .html.")
    if out.is_symlink() or (out.exists() and not is_report(out)):
        raise SteelyardError(f"out: {out} exists, and is no report of Steelyard's. Name another file.")
    try:
        text = page(runs)
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise SteelyardError(
            f"A value in metrics.jsonl, overview.json or evals of {', '.join(map(str, command.runs))} is not as "
            f"Steelyard wrote it ({type(error).__name__}: {first_line(error)}). Restore that file, or remove it."
        ) from error
    write_atomic(out, text)
    print(out)

"""`steelyard report`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from steelyard.errors import SteelyardError, did_you_mean, first_line
from steelyard.fileio import read_lines
from steelyard.report.page import page
from steelyard.report.rows import column_text
from steelyard.report.runs import RunFiles, read_run
from steelyard.runs.report_file import check_report_path, write_report
from steelyard.settings.base import split_commas


def report(command: argparse.Namespace) -> None:
    runs = [read_run(path, name) for path, name in zip(command.runs, _names(command.runs), strict=True)]
    default_out = command.runs[0] / "report.html" if len(runs) == 1 else Path("comparison.html")
    out = command.out or default_out
    if out.suffix not in (".html", ".htm"):
        raise SteelyardError(f"out: {out} is not an HTML file. Give a name that ends in .html.")
    check_report_path(out)
    columns = split_commas(command.columns)
    for name in columns or ():
        _check_column(name, runs)
    try:
        text = page(runs, columns=columns)
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise SteelyardError(
            f"A value in metrics.jsonl, overview.json or evals of {', '.join(map(str, command.runs))} is not as "
            f"Steelyard wrote it ({type(error).__name__}: {first_line(error)}). Restore that file, or remove it."
        ) from error
    write_report(out, text)
    print(out)


def _names(paths: Sequence[Path]) -> Sequence[str | None]:
    """Names each run by the shortest end of its path that tells the runs apart. A single run keeps its own name."""
    if len(paths) == 1:
        return [None]
    all_parts = [path.resolve().parts[1:] for path in paths]
    depth = 1
    while len({parts[-depth:] for parts in all_parts}) < len(set(all_parts)):
        depth += 1
    return ["/".join(parts[-depth:]) for parts in all_parts]


def _check_column(name: str, runs: Sequence[RunFiles]) -> None:
    known: dict[str, None] = {}
    for run in runs:
        for files in run.sets:
            for row in read_lines(files.last):
                if column_text(row, name) is not None:
                    return
                known |= dict.fromkeys(row)
    hint = did_you_mean(name, known) or " Name a column of an evaluation set."
    raise SteelyardError(f"columns: no evaluated row has {name!r}.{hint}")

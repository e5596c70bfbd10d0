"""`steelyard sample`."""

import sys

from steelyard.api.arguments import ModelArguments
from steelyard.api.sampling import sample_rows
from steelyard.cli.options import SampleCommand, given_except
from steelyard.distributed.process_group import launched_ranks
from steelyard.evals.sampling.grading import GradingFailed
from steelyard.fileio import json_line
from steelyard.progress import show


def sample(command: SampleCommand) -> None:
    settings = given_except(command, "model", "data")
    ranks = launched_ranks()
    try:
        rows = sample_rows(ModelArguments(command.model, None, settings), command.data, ranks)
    except GradingFailed as error:
        if not command.out:
            sys.stdout.writelines(map(json_line, error.rows))
            error.place = "the output"
        raise
    if not command.out:
        sys.stdout.writelines(map(json_line, rows))
    if command.progress and ranks.is_main:
        good_rows = [row for row in rows if not row["negative"]]
        show(f"{len(good_rows):,} of {len(rows):,} samples are good.")

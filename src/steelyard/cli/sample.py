"""`steelyard sample`."""

import sys

from steelyard.api.arguments import ModelArguments
from steelyard.api.sampling import sample_rows
from steelyard.cli.options import SampleCommand
from steelyard.distributed.process_group import launched_ranks
from steelyard.evals.sampling.grading import GradingFailed
from steelyard.fileio import json_line
from steelyard.progress import show


def sample(command: SampleCommand) -> None:
    settings = {name: getattr(command, name) for name in command.model_fields_set - {"model", "data"}}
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
        show(f"{sum(not row['negative'] for row in rows):,} of {len(rows):,} samples are good.")

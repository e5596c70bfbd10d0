"""`steelyard score`."""

import sys

from steelyard.api.arguments import ModelArguments
from steelyard.api.scoring import scored_rows
from steelyard.cli.options import ScoreCommand, given_except
from steelyard.distributed.process_group import launched_ranks
from steelyard.errors import counted
from steelyard.fileio import json_line
from steelyard.progress import show


def score(command: ScoreCommand) -> None:
    settings = given_except(command, "model", "data")
    ranks = launched_ranks()
    count = 0
    for row in scored_rows(ModelArguments(command.model, None, settings), command.data, ranks):
        count += 1
        if ranks.is_main and not command.out:
            sys.stdout.write(json_line(row))
    if command.out and command.progress and ranks.is_main:
        show(f"Wrote {counted(count, 'scored row')} to {command.out}.")

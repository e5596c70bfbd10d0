"""`steelyard inspect`: prints the view of the data, or every example as JSON."""

import sys
from typing import Any

from steelyard.api.arguments import prompting_of
from steelyard.cli.options import InspectCommand
from steelyard.data.store.table import place_of
from steelyard.errors import SteelyardError
from steelyard.example import SOURCE_INPUTS
from steelyard.fileio import json_line
from steelyard.model.loading.lora import add_tokens, config_with_tokens
from steelyard.planning.inspection import read_data, view
from steelyard.report.terminal import make_console
from steelyard.runs.saved_models import SavedModel


def inspect(command: InspectCommand) -> None:
    saved = SavedModel(command.model, best=command.best, step=command.step)
    command = command.model_copy(update=prompting_of(saved.origin, command.data, command.given_settings()))
    config, tokenizer = saved.config_and_tokenizer(command)
    config = config_with_tokens(config, add_tokens(tokenizer, command.add_tokens))
    if command.as_json:
        _write_examples(command, tokenizer, config)
        return
    console = make_console()
    for part in view(command.data, command.evals, tokenizer, config, command):
        console.print(part)


def _write_examples(command: InspectCommand, tokenizer: Any, config: Any) -> None:
    if command.data is None:
        raise SteelyardError("--json writes the examples of --data. Add --data FILE.")
    # Every row is written, including those that a run would hold out.
    sets, eval_sets = read_data(command.data, command.evals, tokenizer, config, command, with_holdout=False)
    encoded = {name: each.examples for name, each in sets.items()}
    if not encoded:
        encoded = {each.name: each.evaluator.examples for each in eval_sets if each.evaluator}
    for name, examples in encoded.items():
        for position, example in enumerate(examples):
            line = {"tokens": example.tokens, "weights": example.weights, "meta": example.meta}
            for key in ("source", *SOURCE_INPUTS):
                if getattr(example, key):
                    line[key] = getattr(example, key)
            line["place"] = place_of(examples, position)
            if len(encoded) > 1:
                line["set"] = name
            sys.stdout.write(json_line(line))

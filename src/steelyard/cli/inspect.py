"""`steelyard inspect`: shows the tokens and weights that training would see."""

import sys

import numpy as np

from steelyard.batching.micro_batches import Packing, micro_batches
from steelyard.batching.targets import shift
from steelyard.cli.options import InspectCommand
from steelyard.data.dataset import Examples, columns_of, place_of
from steelyard.example import SOURCE_INPUTS
from steelyard.fileio import json_line
from steelyard.model.loading import load_description
from steelyard.model.lora import add_tokens, config_with_tokens
from steelyard.report.summary import long_form
from steelyard.report.terminal import batch_table, coloured, heading, make_console, shift_table, table
from steelyard.training.train_data import TrainData, encode_sets

_MICRO_BATCH_TOKENS = 1024


def inspect(command: InspectCommand) -> None:
    config, tokenizer = load_description(command.model, command)
    config = config_with_tokens(config, add_tokens(tokenizer, command.add_tokens))
    encoded = encode_sets(command.data, tokenizer, config, command)
    if command.as_json:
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
        return

    console, decode = make_console(), tokenizer.decode
    for examples in encoded.values():
        for position in _worth_showing(examples, command.show):
            console.print(heading(place_of(examples, position)), coloured(examples[position], decode), sep="\n")
        first = int((columns_of(examples)["top_weight"] > 0).argmax())
        if command.show:
            console.print(heading(f"What predicts what in {place_of(examples, first)}"))
            console.print(shift_table(examples[first], decode))
    train_data = TrainData(command.data, command.evals, tokenizer, config, command, encoded)
    rows = [shift(example, index) for index, example in enumerate(train_data.steps.step(1).examples)]
    batch = next(micro_batches(rows, Packing(), command.micro_batch_tokens or _MICRO_BATCH_TOKENS))
    if batch.tree:
        console.print(heading("The prefix tree of the first micro-batch"), batch_table(batch, decode))
    for name, summary in train_data.summaries.items():
        console.print(heading(f"Summary of {name}"), table((), long_form(summary).items()))


def _worth_showing(examples: Examples, count: int) -> list[int]:
    """Picks the first examples, and makes sure that the first negative one is among them."""
    chosen = list(range(min(count, len(examples))))
    negative = np.flatnonzero(columns_of(examples)["negative"])
    if count > 1 and len(negative) and negative[0] not in chosen:
        chosen[-1] = int(negative[0])
    return chosen

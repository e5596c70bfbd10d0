"""What each command does."""

from collections.abc import Sequence

from steelyard.cli.flags import read_settings
from steelyard.cli.process import prepare_process
from steelyard.errors import SteelyardError
from steelyard.settings import PathText, TrainSettings, part_of


class TrainCommand(TrainSettings):
    """What to train."""

    model: PathText
    """A hub name, or the folder of a model or an adapter."""
    data: PathText
    """The training data."""


def run_train(arguments: Sequence[str], summary: str) -> None:
    command = read_settings(TrainCommand, arguments, "train", summary)
    if command.out is None:
        raise SteelyardError("out is missing. Name the run's folder, as in --out runs/a.")
    prepare_process()
    from steelyard.model.loading import load_description, load_weights
    from steelyard.training.run import Run

    config, tokenizer = load_description(command.model, command)
    run = Run(command.model, config, tokenizer, command.data, part_of(command, TrainSettings))
    result = run.train(load_weights(command.model, command))
    last = result.history[-1]
    print(
        f"Trained {last['step']:,} steps in {last['elapsed']:,.0f} s; the last loss was {last['loss']:.4f}."
    )
    print(f"The {'model and the metrics are' if command.save_model else 'metrics are'} in {result.out}.")

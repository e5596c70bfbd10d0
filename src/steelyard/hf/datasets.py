"""Encodes whatever a weighted trainer is given as a dataset, with that trainer's settings."""

from typing import Any

from torch.utils.data import IterableDataset

from steelyard.data.readers.mixture import named_sets
from steelyard.errors import SteelyardError
from steelyard.hf import feeding, integration
from steelyard.hf.streaming import StreamedBatches
from steelyard.losses.selection import trains_questions
from steelyard.model import introspect


def train_items(trainer: Any, data: Any) -> Any:
    """Returns `TrainItems`, `StreamedBatches` for a stream, or None for no data."""
    settings = trainer.steelyard_settings
    is_encoded = isinstance(data, feeding.TrainItems | StreamedBatches)
    if is_encoded and data.objective != settings.objective:
        raise SteelyardError("train_dataset is encoded for another trainer's objective. Give this one the rows.")
    if data is None or is_encoded:
        return data
    tokenizer = integration.tokenizer_of(trainer)
    config = introspect.data_config(trainer.model)
    if isinstance(data, IterableDataset) and trainer.args.max_steps > 0 and not settings.max_rows:
        return StreamedBatches(data, tokenizer, config, settings, trainer.steelyard_formatting, trainer.args)
    sets = named_sets(feeding.as_data(data))
    formatted = {name: trainer.steelyard_formatting(given, settings) for name, given in sets.items()}
    return feeding.TrainItems(formatted, tokenizer, config, settings)


def eval_items(trainer: Any, data: Any) -> Any:
    """Returns `EvalItems`, or None for no data."""
    if data is None or isinstance(data, feeding.EvalItems):
        return data
    if isinstance(data, StreamedBatches):
        raise SteelyardError("A stream that is trained on has no end. Evaluate a part of it, as in data.take(500).")
    settings = trainer.steelyard_settings
    if trains_questions(settings):
        # Every class of the training set is a choice, even one that never occurs in this set.
        labels = getattr(trainer.train_dataset, "labels", settings.labels)
        settings = settings.model_copy(update={"labels": labels})
    data = trainer.steelyard_formatting(feeding.as_data(data), settings)
    return feeding.EvalItems(data, integration.tokenizer_of(trainer), introspect.data_config(trainer.model), settings)


def eval_dataset(trainer: Any, given: Any) -> Any:
    """Encodes the argument `eval_dataset`, which is one set or a dict of sets."""
    if isinstance(given, dict):
        return {name: eval_items(trainer, data) for name, data in given.items()}
    return eval_items(trainer, given)

"""The public function `train`."""

import os
from collections.abc import Mapping
from typing import Any

from steelyard.api.arguments import prompting_of, refuse_run_choice, saved_model
from steelyard.api.run_sets import recorded_sets
from steelyard.logging import run_scope
from steelyard.model import introspect
from steelyard.runs.folder import is_in_folder
from steelyard.runs.origin import origin_of
from steelyard.settings.base import parse
from steelyard.settings.training import TrainSettings
from steelyard.training.result import TrainResult
from steelyard.training.run import Run, RunInputs


@run_scope()
def train(
    model: Any, tokenizer: Any, data: Any, *, evals: Mapping[str, Any] | None = None, **settings: Any
) -> TrainResult:
    """Fine-tunes `model` in place.

    With `lora`, the adapter's layers are put into `model` itself. A later call goes on training them, and
    `model.save_pretrained` saves the adapter.

    Args:
        model: A model; or its name, to load it as the command does: after the data is checked, and under FSDP only
            each rank's shard. A run's folder stands for its model and its templates, as in `load`.
        tokenizer: The model's tokenizer. It may be None if the model is given by name.
        data: Whatever `encode` takes, or examples, or a dict of several such sets by name.
        evals: Sets to evaluate while training, as `evaluate` takes them.
        **settings: Those in docs/settings.md, such as `out`, `epochs`, `batch_size` and `lr`.
            Without `out`, nothing is written.

    Returns:
        A `TrainResult`, with the trained model and the metrics of every step and evaluation.
    """
    return train_with(model, tokenizer, data, evals, settings)


def train_with(
    model: Any,
    tokenizer: Any,
    data: Any,
    evals: Mapping[str, Any] | None,
    given: Mapping[str, Any],
    settings_file: str | None = None,
) -> TrainResult:
    """Does the work of `train`. `settings_file` is one more input, which the run must not replace."""
    given = dict(given)
    if not isinstance(model, str | os.PathLike):
        refuse_run_choice(given)
        config = introspect.data_config(model)
        settings = parse(TrainSettings, prompting_of(origin_of(model), data, given) | given)
        inputs = RunInputs(config.name_or_path, data, evals, settings_file=settings_file)
        return Run(inputs, config, tokenizer, settings).train(model)

    saved = saved_model(model, given)
    if saved.run and given.get("resume") and is_in_folder(saved.name, given.get("out")):
        recorded = saved.run.config
        given = {name: value for name, value in recorded.items() if name in TrainSettings.model_fields} | given
        data = recorded.get("data") if data is None else data
        evals = recorded_sets(recorded) if evals is None else evals
    settings = parse(TrainSettings, prompting_of(saved.origin, data, given) | given)
    config, own_tokenizer = saved.config_and_tokenizer(settings)
    inputs = RunInputs(saved.name, data, evals, saved.base, settings_file)
    run = Run(inputs, config, own_tokenizer if tokenizer is None else tokenizer, settings)
    return run.train(saved.weights(settings, mesh=run.mesh))

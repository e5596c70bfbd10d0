"""The public function `train`."""

import os
from collections.abc import Mapping
from typing import Any

from steelyard.logging import run_scope
from steelyard.model import introspect
from steelyard.model.loading.adapters import adapter_base
from steelyard.model.loading.weights import load_config_and_tokenizer, load_weights, resolve_model_path
from steelyard.settings.base import parse
from steelyard.settings.training import TrainSettings
from steelyard.training.result import TrainResult
from steelyard.training.run import Run


@run_scope()
def train(
    model: Any, tokenizer: Any, data: Any, *, evals: Mapping[str, Any] | None = None, **settings: Any
) -> TrainResult:
    """Fine-tunes `model` in place.

    With `lora`, the adapter's layers are put into `model` itself. A later call goes on training them, and
    `model.save_pretrained` saves the adapter.

    Args:
        model: A model; or its name, to load it as the command does: after the data is checked, and under FSDP only
            each rank's shard.
        tokenizer: The model's tokenizer. It may be None if the model is given by name.
        data: Whatever `encode` takes, or examples, or a dict of several such sets by name.
        evals: Sets to evaluate while training, as `evaluate` takes them.
        **settings: Those in docs/settings.md, such as `out`, `epochs`, `batch_size` and `lr`.
            Without `out`, nothing is written.

    Returns:
        A `TrainResult`, with the trained model and the metrics of every step and evaluation.
    """
    parsed = parse(TrainSettings, settings)
    if isinstance(model, str | os.PathLike):
        return train_by_name(os.fspath(model), tokenizer, data, evals, parsed)
    config = introspect.data_config(model)
    return Run(config.name_or_path, config, tokenizer, data, evals, parsed).train(model)


def train_by_name(name: str, tokenizer: Any, data: Any, evals: Any, settings: TrainSettings) -> TrainResult:
    config, loaded_tokenizer = load_config_and_tokenizer(name, settings)
    base = adapter_base(resolve_model_path(name))
    run = Run(name, config, loaded_tokenizer if tokenizer is None else tokenizer, data, evals, settings, base)
    return run.train(load_weights(name, settings, mesh=run.mesh))
